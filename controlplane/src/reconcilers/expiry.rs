//! Commits the stops of VMs and the deletions of jobs whose time has come.

use std::time::Duration;

use gpucloud_planner::expiry::due_actions;
use gpucloud_planner::unusable_vms::DriverDeadlines;

use super::commit_together;
use crate::leader::Leader;

const ROUND_INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(leader: &Leader) {
    let mut driver_deadlines = DriverDeadlines::default();
    loop {
        tokio::time::sleep(ROUND_INTERVAL).await;
        let actions = leader.read(|state| {
            let mut actions = due_actions(state, leader.clock(state));
            actions.extend(driver_deadlines.due_actions(state, leader.uptime_ms()));
            actions
        });
        commit_together(leader, actions).await;
    }
}
