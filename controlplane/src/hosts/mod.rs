//! What the leader knows of the hosts beyond the replicated state: their links, their health and their GPUs' use.
//!
//! All of this changes too often for the log, so it is kept in memory and lasts for one term.

pub mod gpu_use;
pub mod links;
