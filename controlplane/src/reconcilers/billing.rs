//! Runs the meters, and commits the warnings and endings that the planner finds due.

use std::time::Duration;

use futures_util::future::join_all;
use gpucloud_planner::billing::{due, tick};
use gpucloud_state::TICK_S;

use crate::leader::Leader;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The meters that only count use are looked at once in so many checks.
const CHECKS_PER_SURVEY: u64 = 60;

pub async fn run(leader: &Leader) {
    for check in 1u64.. {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let actions = leader.read(|state| {
            let surveys = check.is_multiple_of(CHECKS_PER_SURVEY);
            let tick =
                check.is_multiple_of(TICK_S).then(|| tick(state, &leader.contacts, leader.clock(state), surveys));
            Vec::from_iter(tick.flatten().into_iter().chain(due(state, leader.ambient.now_ms())))
        });
        // What fails comes round again.
        join_all(actions.into_iter().map(|action| leader.commit(None, action))).await;
    }
}
