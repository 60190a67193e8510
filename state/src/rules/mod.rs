//! The rules that span several parts of the state: capacity, quotas, and warnings before a deletion.

pub(crate) mod capacity;
pub(crate) mod deletion;
pub(crate) mod quota;
pub(crate) mod usage;
