//! What the leader knows of the hosts beyond the replicated state: their links, their health and their GPUs' use.

pub mod links;
pub mod traces;
