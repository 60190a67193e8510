//! Converts [`Webhook`] from and to its stored message.

use crate::convert::{convert_all, enum_or_default, non_empty, non_zero, or_empty};
use crate::{Webhook, proto};

impl From<proto::Webhook> for Webhook {
    fn from(message: proto::Webhook) -> Self {
        Self {
            id: message.id.into(),
            name: message.name,
            tenant_id: message.tenant_id.into(),
            sealed_url: message.sealed_url,
            origin: message.origin,
            topics: message.topics.into_iter().map(enum_or_default).collect(),
            whole_cloud: message.whole_cloud,
            create_time_ms: message.create_time_ms,
            position: message.position,
            delivery_time_ms: non_zero(message.delivery_time_ms),
            error: non_empty(message.error),
        }
    }
}

impl From<Webhook> for proto::Webhook {
    fn from(webhook: Webhook) -> Self {
        Self {
            id: webhook.id.into(),
            name: webhook.name,
            tenant_id: webhook.tenant_id.into(),
            sealed_url: webhook.sealed_url,
            origin: webhook.origin,
            topics: convert_all(webhook.topics),
            whole_cloud: webhook.whole_cloud,
            create_time_ms: webhook.create_time_ms,
            position: webhook.position,
            delivery_time_ms: webhook.delivery_time_ms.unwrap_or(0),
            error: or_empty(webhook.error),
        }
    }
}
