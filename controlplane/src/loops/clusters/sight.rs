//! What the leader has seen of each cluster. It stays out of the log, and the next leader looks again.

use std::collections::HashMap;
use std::sync::Mutex;

use gpucloud_api::link::Dial;
use gpucloud_api::v1::cluster::State as ClusterState;
use gpucloud_api::v1::cluster_node::Step;
use gpucloud_common::ids::ClusterId;
use http::StatusCode;
use tonic::Status;

use crate::kubernetes::client::Failure;
use crate::kubernetes::route;
use crate::state::State;
use crate::state::store::{Cluster, Vm};

/// A control plane that has not answered this long after its VM got its place is no longer just starting.
const START_PATIENCE_MS: i64 = 20 * 60_000;

#[derive(Clone, Default)]
pub struct Sight {
    /// Unspecified until the leader has looked.
    pub state: ClusterState,
    pub reason: String,
    pub version: String,
    /// Some DaemonSet installs a pod network.
    pub has_network_add_on: bool,
    /// By the ids of their VMs, those that have joined or are kept from it.
    pub nodes: HashMap<String, (Step, String)>,
    /// Why each does not grow, by its id.
    pub pools: HashMap<String, String>,
    /// The credential and the rules with which it was seen.
    basis: (Vec<u8>, Dial),
}

impl Sight {
    pub(super) fn new(cluster: &Cluster, dial: &Dial) -> Self {
        Self { basis: (cluster.sealed_secret.clone(), dial.clone()), ..Self::default() }
    }

    pub(super) fn is_of(&self, cluster: &Cluster, dial: &Dial) -> bool {
        self.basis.0 == cluster.sealed_secret && self.basis.1 == *dial
    }

    pub(super) fn fail(&mut self, cluster: &Cluster, control_plane: Option<&Vm>, failure: &Failure, now_ms: i64) {
        let (server, cause) = (&cluster.server, &failure.message);
        let is_new = control_plane.is_some_and(|vm| now_ms - vm.claim_time_ms < START_PATIENCE_MS);
        let renew = format!("`gcloudctl cluster attach {} --kubeconfig FILE` gives it another", cluster.name);
        (self.state, self.reason) = match failure.code {
            _ if is_new && self.state <= ClusterState::Starting => {
                (ClusterState::Starting, "its control plane is starting".to_owned())
            }
            Some(StatusCode::UNAUTHORIZED) if cluster.is_attached() => {
                (ClusterState::Unauthorized, format!("its credential has expired or been revoked; {renew}"))
            }
            Some(StatusCode::FORBIDDEN) if cluster.is_attached() => {
                (ClusterState::Unauthorized, format!("its credential lacks a right: {cause}; {renew}"))
            }
            Some(StatusCode::NOT_FOUND) if cluster.is_attached() => {
                (ClusterState::Incompatible, format!("only a cluster that kubeadm has made can be joined: {cause}"))
            }
            Some(_) => (ClusterState::Unreachable, format!("{server} refuses a call: {cause}")),
            None => (ClusterState::Unreachable, format!("cannot reach {server}: {cause}")),
        };
    }

    /// One that the cloud has made takes them while it starts too.
    pub fn check_takes_nodes(&self, cluster: &Cluster) -> Result<(), Status> {
        match self.state {
            ClusterState::Ready => Ok(()),
            ClusterState::Unspecified | ClusterState::Starting if !cluster.is_attached() => Ok(()),
            ClusterState::Unspecified => {
                Err(Status::unavailable(format!("the cluster {} has yet to answer", cluster.name)))
            }
            other => Err(Status::failed_precondition(format!(
                "the cluster {} is {}: {}",
                cluster.name,
                other.as_str_name(),
                self.reason
            ))),
        }
    }
}

#[derive(Default)]
pub struct Sights(Mutex<HashMap<ClusterId, Sight>>);

impl Sights {
    pub(super) fn publish(&self, id: &ClusterId, sight: Option<Sight>) {
        let mut all = self.0.lock().unwrap();
        all.remove(id);
        all.extend(sight.map(|sight| (id.clone(), sight)));
    }

    /// It is empty if the cluster's credential, or what its tenant may reach, has changed since.
    pub fn current(&self, state: &State, cluster: &Cluster) -> Sight {
        let seen = self.0.lock().unwrap().get(&(&cluster.id).into()).cloned();
        seen.filter(|sight| sight.is_of(cluster, &route::dial(state, cluster))).unwrap_or_default()
    }
}
