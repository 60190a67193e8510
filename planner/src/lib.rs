//! The cloud's policy: placement, the queue, drains, scaling, billing and expiry.
//!
//! Every function here reads the state and returns commands. The crate is synchronous and does no I/O, and the time is
//! always an argument. The leader's reconcilers call it and commit what it returns. Policy stays out of the state's
//! `apply`, so two releases with different policies cannot make the controllers' copies diverge.

pub mod billing;
#[cfg(test)]
mod books_tests;
pub mod contact;
pub mod drain;
pub mod expiry;
pub mod hours;
pub mod images;
pub mod kubernetes;
pub mod listing;
pub mod placement;
#[cfg(test)]
mod tests;
