//! How a machine becomes a controller, and what a controller keeps on its disk.

pub mod bootstrap;
pub mod files;
mod restore_report;
