//! Tenants' Kubernetes clusters, with their node pools and their nodes.

pub(crate) mod cluster;
pub(crate) mod commands;
pub(crate) mod node;
pub(crate) mod node_pool;

use crate::Table;
use crate::store::{Cluster, NodePool};

#[derive(Default)]
pub struct Kubernetes {
    pub clusters: Table<Cluster>,
    pub node_pools: Table<NodePool>,
}
