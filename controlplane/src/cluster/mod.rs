//! A controller among others: how it comes to be one, what it keeps on disk, and how it reaches the rest.

pub mod genesis;
pub mod home;
pub mod peers;
mod restore_report;
