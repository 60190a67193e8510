//! GPU models, and the ways in which people ask for them.

mod catalogue;
mod request;

pub use catalogue::{Catalogue, ModelEntry, UNKNOWN_MODEL};
pub use request::{MAX_GPUS_PER_VM, parse_counted, parse_request};
