//! Takes the pods off a node that has had its notice.
//!
//! ```text
//! notice ── evictions, which budgets can refuse ──┬── deletions ──┬── power button ── kill
//!                                       the last third, or a pod's grace period if that is less
//! ```

use std::time::Duration;

use gpucloud_common::guest::shutdown_time;
use gpucloud_planner::kubernetes::objects::{Named, Node, Pod};
use gpucloud_state::store::Vm;
use serde::de::IgnoredAny;
use serde_json::json;

use super::nodes::{CORDONED, node_path};
use crate::kubernetes::client::{Kube, Outcome, brief, if_found};

/// So that a pod with no grace period is deleted in some round before the end.
const LEAST_TIME_S: i64 = 3;

/// Without those that have ended. With an empty name, those that have no node.
pub async fn pods_on(kube: &mut Kube, node: &str) -> Outcome<Vec<Pod>> {
    let pods = format!("/api/v1/pods?limit=1000&fieldSelector=spec.nodeName%3D{node}");
    kube.list(&format!("{pods},status.phase!%3DSucceeded,status.phase!%3DFailed")).await
}

/// An evicted pod ends before its kubelet lets go of it, and a StatefulSet makes the next only after that.
async fn is_letting_go(kube: &mut Kube, node: &str) -> Outcome<bool> {
    let pods: Vec<Named> = kube.list(&format!("/api/v1/pods?limit=1000&fieldSelector=spec.nodeName%3D{node}")).await?;
    Ok(pods.iter().any(|pod| pod.metadata.deletion_grace_period_seconds > 0))
}

/// One step. Returns what it still waits for.
pub async fn drain(kube: &mut Kube, vm: &Vm, node: &Node, now_ms: i64) -> Outcome<Option<String>> {
    if !node.spec.unschedulable {
        kube.patch(
            &node_path(&vm.name),
            json!({"metadata": {"annotations": {CORDONED: "true"}}, "spec": {"unschedulable": true}}),
        )
        .await?;
    }
    let shutdown_s = shutdown_time(Duration::from_secs(vm.notice_s.into())).as_secs() as i64;
    let (whole_s, left_s) = (i64::from(vm.notice_s) - shutdown_s, (vm.preempt_time_ms - now_ms) / 1000 - shutdown_s);
    let mut obstacle = None;
    for pod in pods_on(kube, &vm.name).await?.iter().filter(|pod| !pod.belongs_to_node()) {
        let (wanted_s, name) = (pod.spec.termination_grace_period_seconds, brief(&pod.metadata.name));
        let grace_s = wanted_s.min(left_s).max(1);
        obstacle.get_or_insert_with(|| format!("the pod {name} is ending"));
        if pod.metadata.deletion_timestamp.is_some() {
            continue;
        }
        let metadata = json!({"name": pod.metadata.name, "namespace": pod.metadata.namespace});
        let options = json!({"gracePeriodSeconds": grace_s, "preconditions": {"uid": pod.metadata.uid}});
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata, "deleteOptions": options});
        match if_found::<IgnoredAny>(kube.post(&format!("{}/eviction", pod.path()), eviction).await) {
            Err(failure) if failure.code.is_none() => return Err(failure),
            Err(_) if left_s <= wanted_s.min(whole_s / 3).max(LEAST_TIME_S) => {
                kube.delete(&format!("{}?gracePeriodSeconds={grace_s}", pod.path())).await?;
            }
            Err(refusal) => obstacle = Some(format!("the pod {name} stays for now: {}", refusal.message)),
            Ok(_) => {}
        }
    }
    match obstacle {
        None if is_letting_go(kube, &vm.name).await? => Ok(Some("its last pods are ending".to_owned())),
        obstacle => Ok(obstacle),
    }
}
