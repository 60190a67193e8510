//! How a machine becomes a controller, and what a controller keeps on its disk.

pub mod genesis;
pub mod home;
mod restore_report;
