//! The commands of this part of the state, and their lines in the audit trail.

use std::ops::ControlFlow;

use super::events::{about, happening};
use crate::store::Happening;
use crate::store::command::Action;
use crate::{Applied, State};

impl State {
    /// Applies a command of this part, and passes any other on.
    pub(crate) fn apply_to_audit(&mut self, action: Action) -> ControlFlow<Applied, Action> {
        ControlFlow::Break(match action {
            Action::Witness(_) => Ok(String::new()),
            Action::CreateWebhook(webhook) => self.create_webhook(webhook),
            Action::DeleteWebhook(id) => self.delete_webhook(&id),
            Action::NoteDelivery(note) => self.note_delivery(note),
            Action::AnnounceDeletion(id) => self.announce_deletion(&id),
            other => return ControlFlow::Continue(other),
        })
    }

    /// The audit event of a command of this part. The cloud's routine has none.
    pub(crate) fn describe_in_audit(&self, action: &Action, tenant_id: &str) -> Option<Happening> {
        Some(match action {
            Action::CreateWebhook(new) => {
                happening("webhook.create", &new.tenant_id, &new.id, &new.name).because(&new.origin)
            }
            Action::DeleteWebhook(id) => about(&self.audit.webhooks, "webhook.delete", tenant_id, id),
            Action::Witness(happening) => happening.clone(),
            _ => return None,
        })
    }
}
