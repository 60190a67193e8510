//! Checks what a user asks of a VM that is to join a cluster.

use gpucloud_api::kubernetes::checked_settings;
use gpucloud_api::v1::{CreateVmRequest, NodeSettings};
use gpucloud_common::invalid;
use gpucloud_planner::kubernetes::shape::{check_images, joining};
use gpucloud_state::State;
use gpucloud_state::store::{Cluster, Node, Vm};
use prost::Message;
use tonic::Status;

use super::call::Call;

impl<T: Message> Call<T> {
    pub(super) fn own_cluster<'a>(&self, state: &'a State, name: &str) -> Result<&'a Cluster, Status> {
        let cluster = state.kubernetes.clusters.find(self.tenant(), name)?;
        self.caller.check_owns(state, &cluster.owned()).map(|()| cluster)
    }

    pub(super) fn node_for(&self, state: &State, request: &CreateVmRequest) -> Result<Option<Node>, Status> {
        let settings = request.node.clone().unwrap_or_default();
        if request.cluster.is_empty() {
            let refusal = || invalid!("--node-label, --taint, --gpu-replicas and --no-device-plugin need --cluster");
            return if settings == NodeSettings::default() { Ok(None) } else { Err(refusal().into()) };
        }
        let cluster = self.own_cluster(state, &request.cluster)?;
        let (settings, sight) = (checked_settings(&settings)?, self.leader.sights.current(state, cluster));
        cluster.check_stays()?;
        sight.check_takes_nodes(cluster)?;
        Ok(Some(Node { settings: Some(settings), ..joining(state, cluster, sight.has_network_add_on) }))
    }

    pub(super) fn check_version(&self, state: &State, vm: &Vm) -> Result<(), Status> {
        let cluster = state.kubernetes.clusters.get(&(&vm.node().cluster_id).into());
        match cluster.map(|it| self.leader.sights.current(state, it).version).filter(|it| !it.is_empty()) {
            Some(version) => check_images(state, vm, &version).map_err(Status::failed_precondition),
            None => Ok(()),
        }
    }
}
