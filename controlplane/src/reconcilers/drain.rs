//! Moves stopped VMs, volumes and shares off the hosts that are being drained.

use std::time::Duration;

use gpucloud_planner::drain::{is_any_host_draining, next_move};
use gpucloud_state::Topic;

use crate::leader::Leader;

const ROUND_INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(leader: &Leader) {
    let mut new_drains = leader.replica.subscribe(Topic::Drain);
    loop {
        // Each move takes room at its destination, so the next move is planned only after this one is committed.
        while let Some(action) = leader.read(next_move) {
            if leader.commit(None, action).await.is_err() {
                break;
            }
        }
        if leader.read(is_any_host_draining) {
            tokio::time::sleep(ROUND_INTERVAL).await;
        } else {
            new_drains.changed().await;
        }
    }
}
