//! Webhooks, and how far each has got in the audit trail.

use gpucloud_common::Rejection;
use gpucloud_common::ids::WebhookId;

use crate::store::{NoteDelivery, Webhook};
use crate::table::object;
use crate::{Applied, State, Topic};

const MAX_PER_TENANT: usize = 10;

object!(Webhook, WebhookId, "webhook", "webhook list", |it| (&it.name, &it.tenant_id));

impl State {
    pub(crate) fn create_webhook(&mut self, webhook: Webhook) -> Applied {
        self.access.tenants.require(&webhook.tenant_id)?;
        self.audit.webhooks.check_name(&webhook)?;
        if self.audit.webhooks.in_scope(&webhook.tenant_id, "").count() >= MAX_PER_TENANT {
            return Err(Rejection::exhausted(format!("a tenant can have at most {MAX_PER_TENANT} webhooks")));
        }
        let id = webhook.id.clone();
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
        for id in Vec::from_iter(self.audit.webhooks.in_scope(tenant_id, "").map(|it| it.id.clone())) {
            self.delete_webhook(&id).ok();
        }
    }

    pub(crate) fn note_delivery(
        &mut self,
        NoteDelivery { webhook_id, position, has_arrived, error }: NoteDelivery,
    ) -> Applied {
        let old = self.audit.webhooks.require(&webhook_id)?.clone();
        let delivery_time_ms = if has_arrived { self.now_ms } else { old.delivery_time_ms };
        self.audit.webhooks.put(Webhook { position, error, delivery_time_ms, ..old });
        Ok(webhook_id)
    }
}
