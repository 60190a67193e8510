//! Webhooks, and how far each has got in the audit trail.
//!
//! The audit trail is already replicated and ordered, so a webhook needs no queue and stores only its position.

use gpucloud_api::v1::webhook::Topic as WebhookTopic;
use gpucloud_common::Rejection;
use gpucloud_common::ids::{TenantId, WebhookId};

use crate::convert::{non_empty, non_zero};
use crate::proto::RecordDelivery;
use crate::table::impl_object;
use crate::{Applied, State, Topic};

const MAX_PER_TENANT: usize = 10;

/// A URL that is called for events of the audit trail.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Webhook {
    pub id: WebhookId,
    pub name: String,
    pub tenant_id: TenantId,
    /// The URL is encrypted, because it often contains a secret.
    pub sealed_url: Vec<u8>,
    /// The part of the URL that is safe to show.
    pub origin: String,
    pub topics: Vec<WebhookTopic>,
    /// Whether the webhook gets the events of all tenants.
    pub whole_cloud: bool,
    pub create_time_ms: i64,
    /// The last event that needs no further delivery, as the end of that event's key.
    pub position: Vec<u8>,
    /// When an event last arrived.
    pub delivery_time_ms: Option<i64>,
    /// Why the latest delivery failed.
    pub error: Option<String>,
}

impl_object!(Webhook, WebhookId, "webhook", "webhook list", |webhook| (&webhook.name, &webhook.tenant_id));

impl State {
    pub(crate) fn create_webhook(&mut self, webhook: Webhook) -> Applied {
        self.access.tenants.require(&webhook.tenant_id)?;
        self.audit.webhooks.check_name(&webhook)?;
        if self.audit.webhooks.in_scope(&webhook.tenant_id, "").count() >= MAX_PER_TENANT {
            return Err(Rejection::exhausted(format!(
                "a tenant can have at most {MAX_PER_TENANT} webhooks; delete one first"
            )));
        }
        let id = webhook.id.to_string();
        self.audit.webhooks.put(Webhook { create_time_ms: self.now_ms, position: self.audit_position(), ..webhook });
        self.changes.push(Topic::Webhooks);
        Ok(id)
    }

    pub(crate) fn delete_webhook(&mut self, id: &str) -> Applied {
        self.audit.webhooks.require(id)?;
        self.audit.webhooks.remove(&id.into());
        self.changes.push(Topic::Webhooks);
        Ok(id.to_owned())
    }

    pub(crate) fn delete_webhooks_of(&mut self, tenant_id: &str) {
        if self.audit.webhooks.in_scope(tenant_id, "").next().is_some() {
            self.audit.webhooks.remove_scope(tenant_id);
            self.changes.push(Topic::Webhooks);
        }
    }

    pub(crate) fn record_delivery(&mut self, delivery: RecordDelivery) -> Applied {
        let mut webhook = self.audit.webhooks.require(&delivery.webhook_id)?.clone();
        webhook.position = delivery.position;
        webhook.error = non_empty(delivery.error);
        if delivery.has_arrived {
            webhook.delivery_time_ms = non_zero(self.now_ms);
        }
        self.audit.webhooks.put(webhook);
        Ok(delivery.webhook_id)
    }
}
