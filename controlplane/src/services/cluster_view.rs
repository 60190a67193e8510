//! Clusters, pools and nodes as the API shows them: what the state says, and what the leader has seen.

use gpucloud_api::timestamp;
use gpucloud_api::v1::cluster::State as ClusterState;
use gpucloud_api::v1::cluster_node::Step;
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_api::v1::{Cluster, ClusterNode, NodePool};
use gpucloud_state::{State, store};

use super::vm_view;
use crate::leader::sight::Sight;

fn node(state: &State, sight: &Sight, vm: &store::Vm) -> ClusterNode {
    let (shown, seen) = (vm_view::view(state, vm), sight.nodes.get(&vm.id).cloned());
    let (step, reason) = match shown.state() {
        VmState::Unknown => (Step::Unknown, shown.reason),
        _ if vm.state() == VmState::Preempting && !vm.node().is_drained => {
            let blocked = seen.filter(|(step, reason)| *step == Step::Draining && !reason.is_empty());
            (Step::Draining, blocked.map_or(shown.reason.clone(), |(_, reason)| format!("{}; {reason}", shown.reason)))
        }
        VmState::Preempting | VmState::Stopping | VmState::Deleting => (Step::Leaving, shown.reason),
        VmState::Queued => (Step::Queued, shown.reason),
        VmState::Starting => (Step::Booting, shown.reason),
        VmState::Running if sight.state != ClusterState::Ready => (Step::Unknown, sight.reason.clone()),
        VmState::Running => {
            let (step, reason) = seen.unwrap_or((Step::Joining, String::new()));
            let reasons = [reason].into_iter().chain(shown.warnings).filter(|it| !it.is_empty());
            (step, reasons.collect::<Vec<_>>().join("; "))
        }
        _ => (Step::Stopped, shown.reason),
    };
    ClusterNode { name: shown.name, vm_id: shown.id, node_pool: vm.node().pool_name.clone(), step: step.into(), reason }
}

pub fn pool(state: &State, sight: &Sight, cluster: &store::Cluster, pool: &store::NodePool) -> NodePool {
    let (spec, own) = (pool.spec.clone().unwrap_or_default(), |vm: &&store::Vm| vm.node().pool_id == pool.id);
    let template =
        store::Node { cluster_id: cluster.id.clone(), settings: pool.settings.clone(), ..Default::default() };
    NodePool {
        vm: Some(vm_view::as_asked(state, &spec, &template)),
        id: pool.id.clone(),
        name: pool.name.clone(),
        cluster: cluster.name.clone(),
        scaling: pool.scaling,
        size: pool.size,
        nodes: state.workers_of(cluster).filter(own).map(|vm| node(state, sight, vm)).collect(),
        reason: match sight.state {
            ClusterState::Ready => sight.pools.get(&pool.id).cloned().unwrap_or_default(),
            other => format!("its cluster is {}", other.max(ClusterState::Starting).as_str_name()),
        },
        gpu_request: spec.gpu,
        spot: spec.spot,
        settings: pool.settings.clone(),
        create_time: Some(timestamp(pool.create_time_ms)),
    }
}

pub fn cluster(state: &State, sight: &Sight, cluster: &store::Cluster) -> Cluster {
    let (nodes, control_plane): (Vec<_>, _) =
        (state.workers_of(cluster).map(|vm| node(state, sight, vm)).collect(), state.control_plane_of(cluster));
    let control_plane = control_plane.map(|vm| vm_view::view(state, vm));
    let (cluster_state, reason) = match &control_plane {
        _ if cluster.deleting && !nodes.is_empty() => (ClusterState::Deleting, "its nodes are leaving".to_owned()),
        Some(vm) if vm.state() != VmState::Running || cluster.deleting => {
            let shown = match vm.state() {
                _ if cluster.deleting => ClusterState::Deleting,
                VmState::Queued | VmState::Starting => ClusterState::Starting,
                _ => ClusterState::Unreachable,
            };
            let reason = format!("its VM {} is {}: {}", vm.name, vm.state().as_str_name(), vm.reason);
            (shown, reason.trim_end_matches(": ").to_owned())
        }
        _ if cluster.deleting => (ClusterState::Deleting, String::new()),
        Some(vm) if !vm.warnings.is_empty() => (sight.state.max(ClusterState::Starting), vm.warnings.join("; ")),
        _ => (sight.state.max(ClusterState::Starting), sight.reason.clone()),
    };
    Cluster {
        id: cluster.id.clone(),
        name: cluster.name.clone(),
        state: cluster_state.into(),
        reason,
        attached: cluster.is_attached(),
        server: cluster.server.clone(),
        version: sight.version.clone(),
        nodes,
        node_pools: state
            .kubernetes
            .node_pools
            .in_scope(&cluster.id, "")
            .map(|it| pool(state, sight, cluster, it))
            .collect(),
        tenant: state.tenant_name(&cluster.tenant_id),
        owner: state.owner_name(&cluster.owned()),
        create_time: Some(timestamp(cluster.create_time_ms)),
        simulated: control_plane.is_some_and(|vm| vm.simulated),
    }
}
