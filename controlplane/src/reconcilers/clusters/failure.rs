//! Turns a failed call to a cluster's API server into the state and the reason that its tenant sees.

use gpucloud_api::v1::cluster::State as ClusterState;
use gpucloud_state::store::{Cluster, Vm};
use http::StatusCode;

use crate::kubernetes::client::Failure;
use crate::leader::sight::Sight;

/// A control plane that has not answered this long after its VM got its place is no longer just starting.
const START_PATIENCE_MS: i64 = 20 * 60_000;

pub fn record_failure(
    sight: &mut Sight,
    cluster: &Cluster,
    control_plane: Option<&Vm>,
    failure: &Failure,
    now_ms: i64,
) {
    let (server, cause) = (&cluster.server, &failure.message);
    let is_new = control_plane.is_some_and(|vm| now_ms - vm.claim_time_ms < START_PATIENCE_MS);
    let renew = format!("`gcloudctl cluster attach {} --kubeconfig FILE` gives it another", cluster.name);
    (sight.state, sight.reason) = match failure.code {
        _ if is_new && sight.state <= ClusterState::Starting => {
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
