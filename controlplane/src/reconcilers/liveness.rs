//! Marks a host as unreachable once it has been without a link for too long.
//!
//! Now and then, this loop also drops what the leader keeps in memory about hosts and tenants that have been deleted.

use std::time::Duration;

use futures_util::future::join_all;
use gpucloud_common::ids::HostId;
use gpucloud_state::proto::command::Action;
use tokio::time::sleep;

use crate::leader::Leader;

const ROUND_INTERVAL: Duration = Duration::from_secs(1);
const ROUNDS_PER_CLEANUP: u64 = 600;

pub async fn run(leader: &Leader) {
    for round in 1u64.. {
        sleep(ROUND_INTERVAL).await;
        if round.is_multiple_of(ROUNDS_PER_CLEANUP) {
            forget_deleted_objects(leader);
        }
        join_all(leader.links.check_absent_hosts().into_iter().map(|host| mark_unreachable(leader, host))).await;
    }
}

fn forget_deleted_objects(leader: &Leader) {
    leader.read(|state| {
        leader.contacts.retain_hosts(|host_id| state.fleet.hosts.get(host_id).is_some());
        leader.throttle.retain(|tenant_id| state.access.tenants.get(tenant_id).is_some());
    });
}

/// If the commit fails, the host stays overdue, and the next round tries again.
async fn mark_unreachable(leader: &Leader, host: HostId) {
    let counts_as_reachable = leader.read(|state| state.fleet.hosts.get(&host).is_some_and(|host| !host.unreachable));
    if counts_as_reachable {
        tracing::warn!(%host, "host is unreachable");
        if let Err(error) = leader.commit(None, Action::MarkHostUnreachable(host.to_string())).await {
            tracing::warn!(%host, "cannot record that the host is unreachable: {}", error.message());
            return;
        }
    }
    leader.links.forget_unreachable(&host);
}
