//! Stops VMs at their maximum duration or when their driver stays broken, and deletes old jobs after a warning.

use std::collections::HashMap;
use std::time::Duration;

use gpucloud_common::units::format_duration;
use gpucloud_state::State;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::vm::Claim;
use gpucloud_state::store::{Clock, ExpireVm, Job, Tick, Vm};

const MAX_NOTICE_S: u32 = 300;
/// Time for its owner to log in and mend the driver, before a paid VM whose driver has failed is stopped.
const DRIVER_PATIENCE_MS: i64 = 30 * 60_000;
/// The reason of a VM that was stopped because its tenant paid for it and could not use it begins with this.
pub const UNUSABLE: &str = "stopped so that it costs no more";

/// The order to stop a paid VM that is of no use. The VM keeps its disk.
pub fn stop_unusable(state: &State, vm: &Vm, cause: &str) -> Action {
    let reason = format!("{UNUSABLE}: {cause}");
    let notice_s = state.spot_notice_s();
    Action::ExpireVm(ExpireVm { id: vm.id.clone(), claim_time_ms: vm.claim_time_ms, notice_s, reason })
}

/// For each paid VM whose driver has failed, the leader's uptime when it first saw that.
#[derive(Default)]
pub struct DriverFailures(HashMap<String, i64>);

impl DriverFailures {
    pub fn due(&mut self, state: &State, uptime_ms: i64) -> Vec<Action> {
        let before = std::mem::take(&mut self.0);
        let mut actions = Vec::new();
        for vm in
            state.compute.vms.all().filter(|vm| !vm.driver_error.is_empty() && vm.pays_for_gpus() && !vm.is_leaving())
        {
            let since_ms = before.get(&vm.id).copied().unwrap_or(uptime_ms);
            self.0.insert(vm.id.clone(), since_ms);
            if uptime_ms - since_ms >= DRIVER_PATIENCE_MS {
                actions.push(stop_unusable(state, vm, &vm.driver_error));
            }
        }
        actions
    }
}

/// A job's owner is warned first, and somebody may still be fetching its files.
fn retirement(state: &State, job: &Job, now_ms: i64) -> Option<Action> {
    if state.job_needs_warning(job, now_ms) {
        return Some(Action::AnnounceDeletion(job.id.clone()));
    }
    let is_due = job.expire_time_ms()? <= now_ms && state.nodes_of(job).all(|node| node.claim() == Claim::None);
    (is_due && !state.is_restore_unconfirmed()).then(|| Action::DeleteJob(job.id.clone()))
}

/// One whose limit was set or lowered too late still gets its whole notice.
fn expiry(state: &State, vm: &Vm, now_ms: i64) -> Option<ExpireVm> {
    let (limit_s, end_ms) = state.timeouts_of(vm).max_duration_s.zip(state.end_time_ms(vm))?;
    let notice_s = (limit_s / 2).min(MAX_NOTICE_S);
    (now_ms >= end_ms - i64::from(notice_s) * 1000).then(|| {
        let reason =
            format!("it has reached its maximum duration of {}", format_duration(Duration::from_secs(limit_s.into())));
        ExpireVm { id: vm.id.clone(), claim_time_ms: vm.claim_time_ms, notice_s, reason }
    })
}

pub fn due(state: &State, now_ms: i64) -> Vec<Action> {
    let running = state.compute.vms.all().filter(|vm| vm.claim() == Claim::Held && !vm.is_leaving());
    let jobs = state.compute.jobs.all().filter_map(|job| retirement(state, job, now_ms));
    running.filter_map(|vm| expiry(state, vm, now_ms)).map(Action::ExpireVm).chain(jobs).collect()
}

/// After a jump of the wall clock, a command must move the deadlines before any of them is compared with it.
pub fn due_at(state: &State, clock: Clock) -> Vec<Action> {
    match state.clock().jump_until(clock) {
        Some(_) if state.compute.vms.all().next().is_some() => vec![Action::Tick(Tick::default())],
        _ => due(state, clock.wall_ms),
    }
}
