//! The audit trail, and the webhooks that follow it.

pub(crate) mod changes;
pub(crate) mod commands;
pub(crate) mod events;
pub(crate) mod webhook;
mod webhook_proto;

use crate::proto::{AuditEvent, HistoryRow};
use crate::{Table, Webhook};

#[derive(Default)]
pub struct Audit {
    pub webhooks: Table<Webhook>,
    /// The events of the current command.
    pub(crate) pending_events: Vec<AuditEvent>,
    /// The audit events and ledger entries that the controller has yet to write to disk.
    pub(crate) history: Vec<HistoryRow>,
}
