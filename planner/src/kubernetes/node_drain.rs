//! Times the removal of pods from a node that has had its spot notice.
//!
//! ```text
//! notice ── evictions, which disruption budgets can refuse ──┬── deletions ──┬── power button ── kill
//!                                              the last third, or a pod's grace period if that is shorter
//! ```
//!
//! A node that is deleted gets a notice too, as a preempted node does. The node's host then keeps the deadline, so
//! neither a cluster nor a failover can hold the VM up.

use std::time::Duration;

use gpucloud_api::v1::vm::State as VmState;
use gpucloud_common::guest::shutdown_time;
use gpucloud_state::Vm;
use gpucloud_state::proto::MarkNodeDrained;
use gpucloud_state::proto::command::Action;

use super::objects::Pod;

/// Deletions begin at least this long before the end, so that some round falls into that time even for a pod that has
/// no grace period.
const MIN_DELETION_TIME_S: i64 = 3;

pub(super) fn is_drained(vm: &Vm) -> bool {
    vm.node.as_ref().is_some_and(|node| node.is_drained)
}

pub fn needs_drain(vm: &Vm) -> bool {
    vm.state == VmState::Preempting && !is_drained(vm)
}

/// Returns the command that lets a node's VM shut down before its notice ends, unless that has been committed already.
pub fn mark_drained(vm: &Vm) -> Option<Action> {
    if is_drained(vm) {
        return None;
    }
    Some(Action::MarkNodeDrained(MarkNodeDrained { vm_id: vm.id.to_string(), run: vm.latest_run.number }))
}

/// The part of a node's notice that its pods can use. The rest is for the guest's shutdown.
pub struct DrainTime {
    total_s: i64,
    left_s: i64,
}

impl DrainTime {
    pub fn of(vm: &Vm, now_ms: i64) -> Self {
        let notice_s = vm.latest_run.notice_s;
        let notice_end_ms = vm.latest_run.preempt_time_ms.unwrap_or(0);
        let shutdown_s = shutdown_time(Duration::from_secs(notice_s.into())).as_secs() as i64;
        Self { total_s: i64::from(notice_s) - shutdown_s, left_s: (notice_end_ms - now_ms) / 1000 - shutdown_s }
    }

    /// Returns the pod's own grace period, cut to the time that is left. It is never 0, which would force the deletion.
    pub fn grace_period_s(&self, pod: &Pod) -> i64 {
        pod.spec.termination_grace_period_seconds.min(self.left_s).max(1)
    }

    /// Whether it is time to delete a pod whose eviction the cluster refuses.
    pub fn must_delete(&self, pod: &Pod) -> bool {
        let deletion_time_s = pod.spec.termination_grace_period_seconds.min(self.total_s / 3).max(MIN_DELETION_TIME_S);
        self.left_s <= deletion_time_s
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_holds_until_the_last_third_or_the_pods_grace_period() {
        let pod_with_grace = |seconds| {
            let mut pod = Pod::default();
            pod.spec.termination_grace_period_seconds = seconds;
            pod
        };
        for (grace_s, deletion_time_s) in [(600, 30), (10, 10), (0, MIN_DELETION_TIME_S)] {
            let must_delete = |left_s| DrainTime { total_s: 90, left_s }.must_delete(&pod_with_grace(grace_s));
            assert_eq!([deletion_time_s + 1, deletion_time_s].map(must_delete), [false, true]);
        }
        let granted_s = |left_s| DrainTime { total_s: 90, left_s }.grace_period_s(&pod_with_grace(30));
        assert_eq!([90, 20, -5].map(granted_s), [30, 20, 1]);
    }
}
