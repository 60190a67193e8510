//! Node pools: what their VMs are made from, and how many there should be. The leader creates and deletes the VMs.

use gpucloud_api::v1::{NodeSettings, Scaling, UpdateNodePoolRequest};
use gpucloud_common::Rejection;
use gpucloud_common::ids::{ClusterId, NodePoolId, VmId};

use crate::proto::ScalePool;
use crate::table::impl_object;
use crate::{Applied, Kubernetes, Object, Owned, State, Vm, VmSpec};

const MAX_PER_CLUSTER: usize = 16;
const DEFAULT_SCALE_DOWN_DELAY_S: u32 = 600;
/// The pod network of a cluster has 256 ranges.
pub(crate) const MAX_NODES: u32 = 250;

/// A group of identical nodes in a cluster.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct NodePool {
    pub id: NodePoolId,
    pub name: String,
    pub cluster_id: ClusterId,
    pub create_time_ms: i64,
    pub spec: VmSpec,
    pub settings: Option<NodeSettings>,
    /// All fields are set once the node pool is stored.
    pub scaling: Scaling,
    /// How many nodes there should be.
    pub size: u32,
}

impl_object!(NodePool, NodePoolId, "node pool", "node-pool list", |pool| (&pool.name, &pool.cluster_id));

impl NodePool {
    /// Returns the node pool with the fields that `change` sets, and with defaults for those that are still unset.
    fn with_scaling(self, change: Scaling) -> Result<Self, Rejection> {
        let old = self.scaling;
        let min = change.min.unwrap_or(old.min());
        let max = change.max.or(old.max).unwrap_or(min.max(1));
        if min > max || max > MAX_NODES {
            return Err(Rejection::invalid(format!(
                "--min is {min} and --max {max}, but --max must be from --min to {MAX_NODES}"
            )));
        }
        let scaling = Scaling {
            min: Some(min),
            max: Some(max),
            autoscale: change.autoscale.or(old.autoscale).or(Some(true)),
            scale_down_delay_s: change
                .scale_down_delay_s
                .or(old.scale_down_delay_s)
                .or(Some(DEFAULT_SCALE_DOWN_DELAY_S)),
        };
        Ok(Self { scaling, size: self.size.clamp(min, max), ..self })
    }
}

impl Kubernetes {
    /// A node pool belongs to its cluster's owner.
    pub fn owned_pool<'a>(&'a self, pool: &'a NodePool) -> Option<Owned<'a>> {
        let cluster = self.clusters.get(&pool.cluster_id)?;
        Some(Owned { kind: "node-pool", id: &pool.id, name: &pool.name, ..cluster.owned() })
    }
}

impl State {
    pub(crate) fn create_node_pool(&mut self, pool: NodePool) -> Applied {
        self.kubernetes.clusters.require(&pool.cluster_id)?.check_not_deleting()?;
        self.kubernetes.node_pools.check_name(&pool)?;
        if self.kubernetes.node_pools.in_scope(&pool.cluster_id, "").count() >= MAX_PER_CLUSTER {
            return Err(Rejection::exhausted(format!(
                "a cluster can have at most {MAX_PER_CLUSTER} node pools; delete one first"
            )));
        }
        let id = pool.id.to_string();
        let pool = NodePool { create_time_ms: self.now_ms, ..pool }.with_scaling(Scaling::default())?;
        self.kubernetes.node_pools.put(pool);
        Ok(id)
    }

    pub(crate) fn update_node_pool(&mut self, update: UpdateNodePoolRequest) -> Applied {
        let pool = self.kubernetes.node_pools.require(&update.node_pool)?.clone();
        self.kubernetes.node_pools.put(pool.with_scaling(update.scaling.unwrap_or_default())?);
        Ok(update.node_pool)
    }

    pub(crate) fn delete_node_pool(&mut self, id: &str) -> Applied {
        let pool = self.kubernetes.node_pools.require(id)?;
        let workers = self.compute.vms.workers_of(self.kubernetes.clusters.require(&pool.cluster_id)?);
        let vm_ids: Vec<VmId> = workers.filter(|vm| vm.node_pool_id() == Some(&pool.id)).map(Vm::id).collect();
        self.kubernetes.node_pools.remove(&id.into());
        for vm_id in vm_ids {
            self.delete_vm(&vm_id)?;
        }
        Ok(id.to_owned())
    }

    pub(crate) fn scale_pool(&mut self, ScalePool { id, old_size, size, vm_id }: ScalePool) -> Applied {
        let pool = self.kubernetes.node_pools.require(&id)?.clone();
        let scaling = pool.scaling;
        if pool.size != old_size || !scaling.autoscale() || !(scaling.min()..=scaling.max()).contains(&size) {
            return Err(Rejection::stale("the node pool has changed since the autoscaler looked at it"));
        }
        self.kubernetes.node_pools.put(NodePool { size, ..pool });
        self.delete_vm(&vm_id).ok();
        Ok(id)
    }
}
