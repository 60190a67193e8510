//! What the leader has seen of each cluster. It stays out of the log, and the next leader looks again.

use std::collections::HashMap;
use std::sync::Mutex;

use gpucloud_api::link::Dial;
use gpucloud_api::v1::cluster::State as ClusterState;
use gpucloud_api::v1::cluster_node::Step;
use gpucloud_common::ids::ClusterId;
use gpucloud_state::State;
use gpucloud_state::store::Cluster;
use tonic::Status;

use gpucloud_planner::kubernetes::address;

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
    pub fn new(cluster: &Cluster, dial: &Dial) -> Self {
        Self { basis: (cluster.sealed_secret.clone(), dial.clone()), ..Self::default() }
    }

    pub fn is_of(&self, cluster: &Cluster, dial: &Dial) -> bool {
        self.basis.0 == cluster.sealed_secret && self.basis.1 == *dial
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
    pub fn publish(&self, id: &ClusterId, sight: Option<Sight>) {
        let mut all = self.0.lock().unwrap();
        all.remove(id);
        all.extend(sight.map(|sight| (id.clone(), sight)));
    }

    /// It is empty if the cluster's credential, or what its tenant may reach, has changed since.
    pub fn current(&self, state: &State, cluster: &Cluster) -> Sight {
        let seen = self.0.lock().unwrap().get(&(&cluster.id).into()).cloned();
        seen.filter(|sight| sight.is_of(cluster, &address::dial(state, cluster))).unwrap_or_default()
    }
}
