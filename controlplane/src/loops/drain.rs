//! Moves what is at rest off the hosts that are being drained.

use std::time::Duration;

use crate::core::Leader;
use crate::state::store::Move;
use crate::state::store::command::Action;
use crate::state::{State, Topic};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// From one host. More would only share its disk and its link.
const MAX_COPIES: usize = 2;

fn next_move(state: &State) -> Option<Move> {
    let hosts = state.hosts.all().filter(|host| host.draining && state.copies_from(host) < MAX_COPIES);
    let (id, to) = hosts.flat_map(|host| state.evacuees(host)).next()?;
    Some(Move { id: id.to_owned(), host_id: to.id.clone(), may_leave_pool: false })
}

pub async fn run(leader: &Leader) {
    let mut drains = leader.replica.subscribe(Topic::Drain);
    loop {
        while let Some(wish) = leader.read(next_move)
            && leader.commit(None, Action::Move(wish)).await.is_ok()
        {}
        match leader.read(|state| state.hosts.all().any(|host| host.draining)) {
            true => tokio::time::sleep(CHECK_INTERVAL).await,
            false => drains.changed().await,
        }
    }
}
