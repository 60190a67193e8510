//! Chooses what to move next from the hosts that are being drained.

use gpucloud_state::State;
use gpucloud_state::store::Move;

/// From one host. More would only share its disk and its link.
const MAX_COPIES: usize = 2;

pub fn next_move(state: &State) -> Option<Move> {
    let hosts = state.fleet.hosts.all().filter(|host| host.draining && state.copies_from(host) < MAX_COPIES);
    let (id, to) = hosts.flat_map(|host| state.evacuees(host)).next()?;
    Some(Move { id: id.to_owned(), host_id: to.id.clone(), may_leave_pool: false })
}
