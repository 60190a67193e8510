//! Converts [`Host`] from and to its stored message.

use crate::convert::{convert_all, non_empty, non_zero, or_empty};
use crate::{Host, Orphan, proto};

impl From<proto::Host> for Host {
    fn from(message: proto::Host) -> Self {
        Self {
            id: message.id.into(),
            pool_name: message.pool,
            inventory: message.inventory.unwrap_or_default(),
            public_key: message.public_key,
            join_time_ms: message.join_time_ms,
            number: non_zero(message.number),
            unreachable: message.unreachable,
            unreconciled: message.unreconciled,
            cordoned: message.cordoned,
            draining: message.draining,
            stuck_ids: message.stuck_ids,
            gpu_orders: message.gpu_orders,
            orphans: convert_all(message.orphans),
            labels: message.labels,
            power_settings: message.power,
            reliability: message.reliability,
            only_tenant_id: non_empty(message.only_tenant_id),
        }
    }
}

impl From<Host> for proto::Host {
    fn from(host: Host) -> Self {
        Self {
            id: host.id.into(),
            pool: host.pool_name,
            inventory: Some(host.inventory),
            public_key: host.public_key,
            join_time_ms: host.join_time_ms,
            number: host.number.unwrap_or(0),
            unreachable: host.unreachable,
            unreconciled: host.unreconciled,
            cordoned: host.cordoned,
            draining: host.draining,
            stuck_ids: host.stuck_ids,
            gpu_orders: host.gpu_orders,
            orphans: convert_all(host.orphans),
            labels: host.labels,
            power: host.power_settings,
            reliability: host.reliability,
            only_tenant_id: or_empty(host.only_tenant_id),
        }
    }
}

impl From<proto::Orphan> for Orphan {
    fn from(message: proto::Orphan) -> Self {
        Self {
            order: message.order.unwrap_or_default(),
            active: message.active,
            deleting: message.deleting,
            store: message.store,
        }
    }
}

impl From<Orphan> for proto::Orphan {
    fn from(orphan: Orphan) -> Self {
        Self { order: Some(orphan.order), active: orphan.active, deleting: orphan.deleting, store: orphan.store }
    }
}
