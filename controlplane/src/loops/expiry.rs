//! Gives VMs their notice, so that each is off when it reaches its maximum duration.

use std::time::Duration;

use futures_util::future::join_all;
use gpucloud_api::units::format_duration;

use crate::core::Leader;
use crate::state::State;
use crate::state::store::command::Action;
use crate::state::store::vm::Claim;
use crate::state::store::{ExpireVm, Vm};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const MAX_NOTICE_S: u32 = 300;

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

pub async fn run(leader: &Leader) {
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let due: Vec<_> = leader.read(|state| {
            let (running, now_ms) =
                (state.vms.all().filter(|vm| vm.claim() == Claim::Held && !vm.is_leaving()), leader.ambient.now_ms());
            running.filter_map(|vm| expiry(state, vm, now_ms)).collect()
        });
        // What fails comes round again.
        join_all(due.into_iter().map(|expire| leader.commit(None, Action::ExpireVm(expire)))).await;
    }
}
