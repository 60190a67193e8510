//! Handlers for volumes, shares, and the network file systems on which shares can live.

mod filesystem;
mod share;
pub mod store;
pub mod volume;
