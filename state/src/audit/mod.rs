//! The audit trail, and the webhooks that follow it.

pub(crate) mod changes;
pub(crate) mod commands;
pub(crate) mod events;
pub(crate) mod webhook;

use crate::Table;
use crate::store::{Happening, HistoryRow, Webhook};

#[derive(Default)]
pub struct Audit {
    pub webhooks: Table<Webhook>,
    /// The events of the command being applied.
    pub(crate) happenings: Vec<Happening>,
    /// The rows of history that the replica has yet to collect.
    pub(crate) journal: Vec<HistoryRow>,
}
