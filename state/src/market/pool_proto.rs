//! Converts [`Pool`] from and to its stored message.

use crate::convert::{convert_all, non_empty, or_empty};
use crate::{Pool, proto};

impl From<proto::Pool> for Pool {
    fn from(message: proto::Pool) -> Self {
        Self {
            id: message.id.into(),
            name: message.name,
            provider_id: non_empty(message.tenant_id),
            create_time_ms: message.create_time_ms,
            public: message.public,
            shared_tenant_ids: convert_all(message.shared_tenant_ids),
            barred_tenant_ids: convert_all(message.barred_tenant_ids),
            tariff_micros: message.tariff_micros,
            hardware_cost_micros: message.hardware_cost_micros,
        }
    }
}

impl From<Pool> for proto::Pool {
    fn from(pool: Pool) -> Self {
        Self {
            id: pool.id.into(),
            name: pool.name,
            tenant_id: or_empty(pool.provider_id),
            create_time_ms: pool.create_time_ms,
            public: pool.public,
            shared_tenant_ids: convert_all(pool.shared_tenant_ids),
            barred_tenant_ids: convert_all(pool.barred_tenant_ids),
            tariff_micros: pool.tariff_micros,
            hardware_cost_micros: pool.hardware_cost_micros,
        }
    }
}
