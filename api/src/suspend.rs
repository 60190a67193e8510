//! Tells a user whether a VM can be suspended.

use crate::v1::Vm;
use crate::v1::vm::State;

impl Vm {
    /// Returns "yes", or "no" with the reason. It is empty for a VM that does not run.
    pub fn describe_can_suspend(&self) -> String {
        match self.state() {
            State::Running if self.suspend_obstacle.is_empty() => "yes".to_owned(),
            State::Running => format!("no: {}", self.suspend_obstacle),
            _ => String::new(),
        }
    }
}
