//! Decisions about tenants' Kubernetes clusters: what a node would offer, and how many nodes the pending pods need.

pub mod address;
pub mod demand;
pub mod objects;
pub mod shape;
pub mod version;
