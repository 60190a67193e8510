//! Chooses the next disk, volume or share to move off the hosts that are being drained.

use gpucloud_state::State;
use gpucloud_state::store::Move;
use gpucloud_state::store::command::Action;

/// More copies from one host would only compete for its disk and its network link.
const MAX_COPIES_PER_HOST: usize = 2;

pub fn is_any_host_draining(state: &State) -> bool {
    state.fleet.hosts.all().any(|host| host.draining)
}

/// Returns the command for one move that can start now, if there is any.
pub fn next_move(state: &State) -> Option<Action> {
    let sources = state.fleet.hosts.all().filter(|host| host.draining && state.copies_from(host) < MAX_COPIES_PER_HOST);
    let (id, destination) = sources.flat_map(|host| state.evacuees(host)).next()?;
    Some(Action::Move(Move { id: id.to_owned(), host_id: destination.id.clone(), may_leave_pool: false }))
}
