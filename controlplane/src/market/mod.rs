//! What the leader works out about offers and the books. No command's effect depends on it.

pub mod journal;
pub mod listing;
pub mod schedule;
