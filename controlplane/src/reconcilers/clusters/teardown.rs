//! Deletes a cluster's VMs and then its record, in the order that `gpucloud_planner::kubernetes::teardown` gives.

use gpucloud_planner::kubernetes::ClusterSnapshot;
use gpucloud_planner::kubernetes::objects::PersistentVolume;
use gpucloud_planner::kubernetes::teardown::{self, TeardownStep};
use gpucloud_state::Cluster;
use gpucloud_state::proto::command::Action;

use super::{ClusterReconciler, commit_in_order};
use crate::kubernetes::client::MAX_ITEMS;
use crate::leader::Leader;

impl ClusterReconciler {
    pub(super) async fn tear_down(&mut self, leader: &Leader, snapshot: &ClusterSnapshot) {
        commit_in_order(leader, teardown::delete_workers(snapshot, self.failures_in_a_row)).await;
        match teardown::next_step(snapshot) {
            TeardownStep::Wait => {}
            TeardownStep::DeleteControlPlane(vm) => {
                if self.settle_claims(leader, &snapshot.cluster).await {
                    commit_in_order(leader, [Action::DeleteVm(vm.id.to_string())]).await;
                }
            }
            TeardownStep::ForgetCluster => {
                commit_in_order(leader, [Action::ForgetCluster(snapshot.cluster.id.to_string())]).await;
            }
        }
    }

    /// Releases the volume that holds the cluster's claims, unless some claim is to be retained. In doubt the volume is
    /// kept. Returns false if the next round should try again before the control plane is deleted.
    async fn settle_claims(&mut self, leader: &Leader, cluster: &Cluster) -> bool {
        if !cluster.keeps_claims {
            return true;
        }
        let Some(connection) = &mut self.connection else {
            return teardown::has_given_up_on_api_server(self.failures_in_a_row);
        };
        let Ok(volumes) = connection.kube.list::<PersistentVolume>("/api/v1/persistentvolumes").await else {
            return true;
        };
        let may_be_cut_off = volumes.len() >= MAX_ITEMS;
        if may_be_cut_off || volumes.iter().any(|volume| teardown::is_retained_claim(cluster, volume)) {
            return true;
        }
        leader.commit(None, Action::ReleaseClaims(cluster.id.to_string())).await.is_ok()
    }
}
