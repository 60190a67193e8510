//! Marks a host unreachable once it has been without a link for a while, and forgets what has been deleted.

use std::time::Duration;

use futures_util::future::join_all;
use gpucloud_common::ids::HostId;
use gpucloud_state::store::command::Action;
use tokio::time::sleep;

use crate::leader::Leader;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const CHECKS_PER_SWEEP: u32 = 600;

pub async fn run(leader: &Leader) {
    for check in (1..=CHECKS_PER_SWEEP).cycle() {
        sleep(CHECK_INTERVAL).await;
        if check == CHECKS_PER_SWEEP {
            leader.read(|state| {
                leader.contacts.retain(|host| state.fleet.hosts.get(host).is_some());
                leader.throttle.retain(|tenant| state.access.tenants.get(tenant).is_some());
            });
        }
        join_all(leader.links.overdue().into_iter().map(|host| lose(leader, host))).await;
    }
}

async fn lose(leader: &Leader, host: HostId) {
    if leader.read(|state| state.fleet.hosts.get(&host).is_some_and(|host| !host.unreachable)) {
        tracing::warn!(%host, "host is unreachable");
        if let Err(error) = leader.commit(None, Action::LoseHost(host.to_string())).await {
            return tracing::warn!(%host, "cannot record that: {}", error.message());
        }
    }
    leader.links.write_off(&host);
}
