//! Gives VMs their notice, so that each is off when it reaches its maximum duration, and deletes old jobs.

use std::time::Duration;

use futures_util::future::join_all;
use gpucloud_api::units::format_duration;

use crate::core::Leader;
use crate::state::State;
use crate::state::store::command::Action;
use crate::state::store::vm::Claim;
use crate::state::store::{ExpireVm, Job, Vm};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const MAX_NOTICE_S: u32 = 300;
const JOB_RETENTION_MS: i64 = 7 * 86_400_000;

pub fn expire_time_ms(job: &Job) -> Option<i64> {
    (job.end_time_ms > 0).then(|| job.end_time_ms.saturating_add(JOB_RETENTION_MS))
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

pub(super) fn due(state: &State, now_ms: i64) -> Vec<Action> {
    let running = state.vms.all().filter(|vm| vm.claim() == Claim::Held && !vm.is_leaving());
    // Somebody may be fetching its files.
    let is_old = |job: &&Job| {
        expire_time_ms(job).is_some_and(|time| time <= now_ms)
            && state.nodes_of(job).all(|it| it.claim() == Claim::None)
    };
    let jobs = state.jobs.all().filter(is_old).map(|job| Action::DeleteJob(job.id.clone()));
    running.filter_map(|vm| expiry(state, vm, now_ms)).map(Action::ExpireVm).chain(jobs).collect()
}

pub async fn run(leader: &Leader) {
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let actions = leader.read(|state| due(state, leader.ambient.now_ms()));
        // What fails comes round again.
        join_all(actions.into_iter().map(|action| leader.commit(None, action))).await;
    }
}
