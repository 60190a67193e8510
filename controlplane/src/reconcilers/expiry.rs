//! Commits the stops and deletions whose time has come.

use std::time::Duration;

use futures_util::future::join_all;
use gpucloud_planner::expiry::{DriverFailures, due_at};

use crate::leader::Leader;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(leader: &Leader) {
    let mut driver_failures = DriverFailures::default();
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let actions = leader.read(|state| {
            [due_at(state, leader.clock(state)), driver_failures.due(state, leader.uptime_ms())].concat()
        });
        // What fails comes round again.
        join_all(actions.into_iter().map(|action| leader.commit(None, action))).await;
    }
}
