//! Stops paid VMs that are of no use to their tenants, so that the bill does not grow for ever.
//!
//! This module watches for failed GPU drivers. [`join_deadline`](crate::kubernetes::join_deadline) does the same for
//! nodes that do not join their cluster.

use gpucloud_common::ids::VmId;
use gpucloud_state::proto::ExpireVm;
use gpucloud_state::proto::command::Action;
use gpucloud_state::{State, Vm};

use crate::timers::Timers;

/// A VM's owner has this long to log in and repair a failed driver.
const DRIVER_REPAIR_TIME_MS: i64 = 30 * 60_000;
/// The reason of every VM that was stopped as unusable begins with this text. Node pools look for it, and it is stored,
/// so it must not change.
pub(crate) const UNUSABLE_REASON: &str = "stopped so that it costs no more";

/// Returns the command that stops the VM after a spot notice. The VM keeps its disk.
pub(crate) fn stop_unusable_vm(state: &State, vm: &Vm, cause: &str) -> Action {
    Action::ExpireVm(ExpireVm {
        id: vm.id.to_string(),
        claim_time_ms: vm.latest_run.claim_time_ms,
        notice_s: state.settings().spot_notice_s,
        reason: format!("{UNUSABLE_REASON}: {cause}"),
    })
}

/// Remembers for how long the driver of each paid VM has been broken.
#[derive(Default)]
pub struct DriverDeadlines(Timers<VmId>);

impl DriverDeadlines {
    /// Returns the commands that stop the VMs whose time for a repair is up.
    pub fn due_actions(&mut self, state: &State, uptime_ms: i64) -> Vec<Action> {
        let mut actions = Vec::new();
        for vm in state.compute.vms.all() {
            let Some(driver_error) = vm.driver_error() else { continue };
            if !vm.pays_for_gpus() || vm.is_leaving() {
                continue;
            }
            if self.0.elapsed_ms(vm.id.clone(), uptime_ms) >= DRIVER_REPAIR_TIME_MS {
                actions.push(stop_unusable_vm(state, vm, driver_error));
            }
        }
        self.0.end_round();
        actions
    }
}
