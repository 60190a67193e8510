//! The commands of this part of the state, and their lines in the audit trail.

use std::ops::ControlFlow;

use crate::store::Happening;
use crate::store::command::Action;
use crate::{Applied, State};

impl State {
    /// Applies a command of this part, and passes any other on.
    pub(crate) fn apply_to_cloud(&mut self, action: Action) -> ControlFlow<Applied, Action> {
        ControlFlow::Break(match action {
            Action::Found(found) => self.found(found),
            Action::Configure(settings) => self.configure(settings),
            Action::RaiseProtocol(version) => self.raise_protocol(version),
            Action::Restore(restore) => self.restore(restore),
            Action::ConfirmRestore(_) => self.confirm_restore(),
            other => return ControlFlow::Continue(other),
        })
    }

    /// The audit event of a command of this part. The cloud's routine has none.
    pub(crate) fn describe_in_cloud(&self, action: &Action, _tenant_id: &str) -> Option<Happening> {
        Some(match action {
            Action::ConfirmRestore(_) => Happening::of_the_cloud("cloud.confirm-restore"),
            Action::Configure(_) => Happening::of_the_cloud("cloud.configure"),
            Action::Restore(_) if self.cloud.epoch > 0 => Happening::of_the_cloud("cloud.restore"),
            _ => return None,
        })
    }
}
