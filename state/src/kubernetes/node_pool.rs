//! Node pools: what their VMs are made from, and how many there are to be.

use gpucloud_api::v1::{Scaling, UpdateNodePoolRequest};
use gpucloud_common::Rejection;
use gpucloud_common::ids::NodePoolId;

use crate::store::{NodePool, ScalePool};
use crate::table::object;
use crate::{Applied, Owned, State};

const MAX_PER_CLUSTER: usize = 16;
const DEFAULT_SCALE_DOWN_DELAY_S: u32 = 600;
/// The pod network of a cluster has 256 ranges.
pub(crate) const MAX_NODES: u32 = 250;

object!(NodePool, NodePoolId, "node pool", "node-pool list", |it| (&it.name, &it.cluster_id));

impl NodePool {
    pub fn scaling(&self) -> Scaling {
        self.scaling.unwrap_or_default()
    }

    /// With the fields that `change` sets.
    fn rescaled(self, change: Option<Scaling>) -> Result<Self, Rejection> {
        let (old, change) = (self.scaling(), change.unwrap_or_default());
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
        Ok(Self { scaling: Some(scaling), size: self.size.clamp(min, max), ..self })
    }
}

impl State {
    /// It is its cluster's owner's.
    pub fn owned_pool<'a>(&'a self, pool: &'a NodePool) -> Option<Owned<'a>> {
        let cluster = self.kubernetes.clusters.get(&(&pool.cluster_id).into())?;
        Some(Owned { kind: "node-pool", id: &pool.id, name: &pool.name, ..cluster.owned() })
    }

    pub(crate) fn create_node_pool(&mut self, pool: NodePool) -> Applied {
        self.kubernetes.clusters.require(&pool.cluster_id)?.check_stays()?;
        self.kubernetes.node_pools.check_name(&pool)?;
        if self.kubernetes.node_pools.in_scope(&pool.cluster_id, "").count() >= MAX_PER_CLUSTER {
            return Err(Rejection::exhausted(format!("a cluster can have at most {MAX_PER_CLUSTER} node pools")));
        }
        let (id, scaling) = (pool.id.clone(), pool.scaling);
        self.kubernetes
            .node_pools
            .put(NodePool { create_time_ms: self.now_ms, scaling: None, ..pool }.rescaled(scaling)?);
        Ok(id)
    }

    pub(crate) fn update_node_pool(&mut self, update: UpdateNodePoolRequest) -> Applied {
        self.kubernetes
            .node_pools
            .put(self.kubernetes.node_pools.require(&update.node_pool)?.clone().rescaled(update.scaling)?);
        Ok(update.node_pool)
    }

    pub(crate) fn delete_node_pool(&mut self, id: &str) -> Applied {
        let cluster = self.kubernetes.clusters.require(&self.kubernetes.node_pools.require(id)?.cluster_id)?;
        let nodes: Vec<_> =
            self.workers_of(cluster).filter(|vm| vm.node().pool_id == id).map(|vm| vm.id.clone()).collect();
        self.kubernetes.node_pools.remove(&id.into());
        nodes.iter().try_for_each(|node| self.delete_vm(node).map(drop)).map(|()| id.to_owned())
    }

    pub(crate) fn scale_pool(&mut self, ScalePool { id, old_size, size, vm_id }: ScalePool) -> Applied {
        let (pool, scaling) = self.kubernetes.node_pools.require(&id).map(|pool| (pool.clone(), pool.scaling()))?;
        if pool.size != old_size || !scaling.autoscale() || !(scaling.min()..=scaling.max()).contains(&size) {
            return Err(Rejection::stale("the pool has changed"));
        }
        self.kubernetes.node_pools.put(NodePool { size, ..pool });
        self.delete_vm(&vm_id).ok();
        Ok(id)
    }
}
