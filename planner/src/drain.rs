//! Chooses the next disk, volume or share to move off the hosts that are being drained.

use gpucloud_state::State;
use gpucloud_state::proto::Move;
use gpucloud_state::proto::command::Action;

/// More copies from one host would only compete for its disk and its network link.
const MAX_COPIES_PER_HOST: usize = 2;

pub fn is_any_host_draining(state: &State) -> bool {
    state.fleet.hosts.all().any(|host| host.draining)
}

/// Returns the command for one move that can start now, if there is any.
pub fn next_move(state: &State) -> Option<Action> {
    let sources = state
        .fleet
        .hosts
        .all()
        .filter(|host| host.draining && state.storage.tasks.count_moves_from(&host.id) < MAX_COPIES_PER_HOST);
    let (id, destination) = sources.flat_map(|host| state.drain_moves(host)).next()?;
    Some(Action::Move(Move { id: id.to_owned(), host_id: destination.id.to_string(), may_leave_pool: false }))
}
