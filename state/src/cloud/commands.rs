//! Routes the commands for the cloud as a whole, and describes them for the audit trail.

use std::ops::ControlFlow;

use crate::proto::AuditEvent;
use crate::proto::command::Action;
use crate::{Applied, State};

impl State {
    /// Applies a command of this part, and returns any other command unchanged.
    pub(crate) fn apply_to_cloud(&mut self, action: Action) -> ControlFlow<Applied, Action> {
        ControlFlow::Break(match action {
            Action::CreateCloud(found) => self.create_cloud(found),
            Action::Configure(settings) => self.configure(settings),
            Action::RaiseProtocol(version) => self.raise_protocol(version),
            Action::Restore(restore) => self.restore(restore),
            Action::ConfirmRestore(_) => self.confirm_restore(),
            other => return ControlFlow::Continue(other),
        })
    }

    /// Returns the audit event for a command of this part. Routine commands have none.
    pub(crate) fn describe_in_cloud(&self, action: &Action, _tenant_id: &str) -> Option<AuditEvent> {
        Some(match action {
            Action::ConfirmRestore(_) => AuditEvent::on_cloud("cloud.confirm-restore"),
            Action::Configure(_) => AuditEvent::on_cloud("cloud.configure"),
            Action::Restore(_) if self.cloud.epoch > 0 => AuditEvent::on_cloud("cloud.restore"),
            _ => return None,
        })
    }
}
