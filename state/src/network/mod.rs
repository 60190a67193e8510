//! Tenants' private networks, and published ports. Both follow from the VMs, and have no table or command of their own.

pub(crate) mod ports;
pub(crate) mod private;
