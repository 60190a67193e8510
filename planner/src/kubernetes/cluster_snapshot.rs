//! A copy of one cluster's records, which a round of its reconciler works from.
//!
//! A round waits for the cluster's API server, and must not hold the state's lock meanwhile.

use std::collections::HashSet;

use gpucloud_api::link::Dial;
use gpucloud_common::ids::{ClusterId, VmId};
use gpucloud_state::{Cluster, NodePool, State, Vm};

use super::address::dial_to_api_server;

#[derive(Default)]
pub struct ClusterSnapshot {
    pub cluster: Cluster,
    pub dial: Dial,
    pub control_plane: Option<Vm>,
    pub node_pools: Vec<NodePool>,
    pub workers: Vec<Vm>,
    /// The ids of the workers whose hosts are unreachable.
    pub(super) unreachable_workers: HashSet<VmId>,
}

impl ClusterSnapshot {
    /// Returns `None` once the cluster is gone.
    pub fn read(state: &State, id: &ClusterId) -> Option<Self> {
        let cluster = state.kubernetes.clusters.get(id)?;
        let is_unreachable = |vm: &&Vm| state.host_of(vm).is_some_and(|host| host.unreachable);
        Some(Self {
            cluster: cluster.clone(),
            dial: dial_to_api_server(state, cluster),
            control_plane: state.compute.vms.control_plane_of(cluster).cloned(),
            node_pools: state.kubernetes.node_pools.in_scope(&cluster.id, "").cloned().collect(),
            workers: state.compute.vms.workers_of(cluster).cloned().collect(),
            unreachable_workers: state
                .compute
                .vms
                .workers_of(cluster)
                .filter(is_unreachable)
                .map(|vm| vm.id.clone())
                .collect(),
        })
    }

    /// Whether the worker's host is unreachable.
    pub fn is_unreachable(&self, worker: &Vm) -> bool {
        self.unreachable_workers.contains(&worker.id)
    }

    /// Returns the workers that count towards the size of `pool`, which are those that are not leaving.
    pub fn members_of<'a>(&'a self, pool: &'a NodePool) -> impl Iterator<Item = &'a Vm> {
        self.workers.iter().filter(|vm| vm.node_pool_id() == Some(&pool.id) && !vm.is_leaving())
    }

    /// Returns the template for the control plane's VM, if the cluster needs such a VM and has none.
    pub fn missing_control_plane(&self) -> Option<&Vm> {
        if self.control_plane.is_some() || self.cluster.deleting {
            return None;
        }
        self.cluster.control_plane.as_ref()
    }
}
