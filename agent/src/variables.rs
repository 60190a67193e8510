//! The secrets and the other secret variables that a host hands to the agent.

use serde::{Deserialize, Serialize};

/// The file in the handover archive that holds the [`Variables`], if the VM has any. Only root can read it.
pub const FILE: &str = "variables.json";

#[derive(Default, Serialize, Deserialize)]
pub struct Variables {
    /// Each variable is written as NAME=VALUE. A later variable overrides an earlier one.
    pub all: Vec<String>,
    /// The texts that must not appear in a job's log.
    pub masked: Vec<String>,
    /// The names of the VM's secrets that have been deleted.
    pub missing_secrets: Vec<String>,
}
