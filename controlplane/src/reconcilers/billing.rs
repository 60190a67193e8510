//! Advances the meters, and commits the warnings and the ends of rentals that the planner finds due.

use std::time::Duration;

use gpucloud_planner::billing::{due_actions, meter_tick};
use gpucloud_state::TICK_S;

use super::commit_together;
use crate::leader::Leader;

/// A round is one second, so a number of rounds is also a number of seconds.
const ROUND_INTERVAL: Duration = Duration::from_secs(1);
/// The meters that only count use are checked once in this many rounds.
const ROUNDS_PER_FULL_CHECK: u64 = 60;

pub async fn run(leader: &Leader) {
    for round in 1u64.. {
        tokio::time::sleep(ROUND_INTERVAL).await;
        let mut actions = Vec::new();
        leader.read(|state| {
            if round.is_multiple_of(TICK_S) {
                let checks_all_meters = round.is_multiple_of(ROUNDS_PER_FULL_CHECK);
                actions.extend(meter_tick(state, &leader.contacts, leader.clock(state), checks_all_meters));
            }
            actions.extend(due_actions(state, leader.now_ms()));
        });
        commit_together(leader, actions).await;
    }
}
