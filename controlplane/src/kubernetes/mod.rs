//! Calls to tenants' Kubernetes clusters.
//!
//! A tenant controls its cluster, so everything that a cluster says is bounded and treated as that tenant's input. The
//! reconciler that makes most of these calls is in `reconcilers/clusters`.

pub mod authority;
pub mod client;
pub mod dial;
pub mod kubeconfig;
pub mod tunnel;
pub mod users;
