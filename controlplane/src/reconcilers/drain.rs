//! Moves what is at rest off the hosts that are being drained.

use std::time::Duration;

use gpucloud_planner::drain::next_move;
use gpucloud_state::Topic;
use gpucloud_state::store::command::Action;

use crate::leader::Leader;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
pub async fn run(leader: &Leader) {
    let mut drains = leader.replica.subscribe(Topic::Drain);
    loop {
        while let Some(wish) = leader.read(next_move)
            && leader.commit(None, Action::Move(wish)).await.is_ok()
        {}
        match leader.read(|state| state.fleet.hosts.all().any(|host| host.draining)) {
            true => tokio::time::sleep(CHECK_INTERVAL).await,
            false => drains.changed().await,
        }
    }
}
