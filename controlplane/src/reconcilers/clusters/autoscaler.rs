//! Shows the planner's autoscaler a cluster's pods and nodes, and commits the pool sizes that it chooses.

use gpucloud_planner::kubernetes::ClusterSnapshot;
use gpucloud_planner::kubernetes::autoscaler::{Autoscaler, ScalingInput, available_workers, has_autoscaled_pool};
use gpucloud_planner::kubernetes::node_shape::predict_shapes;

use super::nodes::JoinedNodes;
use super::{ClusterReconciler, commit_in_order, paths};
use crate::kubernetes::client::{KubeClient, KubeError, KubeResult};
use crate::leader::Leader;

impl ClusterReconciler {
    pub(super) async fn autoscale(
        &mut self,
        leader: &Leader,
        kube: &mut KubeClient,
        snapshot: &ClusterSnapshot,
        joined: &JoinedNodes,
    ) -> KubeResult {
        if !has_autoscaled_pool(snapshot) {
            self.autoscaler = Autoscaler::default();
            return Ok(());
        }
        let mut input = ScalingInput::new(kube.list(&paths::unbound_pods()).await?);
        for vm in available_workers(snapshot) {
            let node = joined.get(&vm.id);
            let pods = if node.is_some() { kube.list(&paths::active_pods_on(&vm.name)).await? } else { Vec::new() };
            input.add_node(vm, node, &pods, &self.observed.nodes, || leader.read(|state| predict_shapes(state, vm)));
        }
        leader.read(|state| input.add_pools(state, snapshot, self.observed.has_network_add_on));

        // The tenant's pods decide how long the planning takes, so it must not block the leader's other tasks.
        let mut autoscaler = std::mem::take(&mut self.autoscaler);
        let uptime_ms = leader.uptime_ms();
        let planning = tokio::task::spawn_blocking(move || (autoscaler.plan(input, uptime_ms), autoscaler));
        let (plan, autoscaler) = planning.await.map_err(KubeError::no_answer)?;
        self.autoscaler = autoscaler;

        self.observed.pool_problems.extend(plan.pool_problems);
        commit_in_order(leader, plan.actions).await;
        Ok(())
    }
}
