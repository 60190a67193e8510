//! Speaking to tenants' Kubernetes clusters. All that a cluster says is the tenant's input.

pub mod authority;
pub mod client;
pub mod kubeconfig;
pub mod members;
pub mod route;
pub mod tunnel;
