//! What the leader works out about offers and the books. No command's effect depends on it.

mod hours;
pub mod journal;
pub mod listing;
