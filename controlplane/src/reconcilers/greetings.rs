//! Keeps this controller in touch with the others. It runs on every controller, not only on the leader.

use std::time::Duration;

use futures_util::future::join_all;
use gpucloud_state::Topic;
use tokio::time::{sleep, timeout};
use tonic::Code;

use crate::config::End;
use crate::leader::Core;
use crate::peers::Lane;

const GREETING_INTERVAL: Duration = Duration::from_secs(1);
const GREETING_PATIENCE: Duration = Duration::from_secs(3);

/// Greets every other controller, which also keeps connections open for the moment that an election needs them.
/// Returns once one of them turns this one away for good.
pub async fn keep_in_touch(core: &Core) -> End {
    let peers = &core.peers;
    let follow = async {
        let mut changes = core.replica.subscribe(Topic::Controllers);
        loop {
            core.read(|state| peers.follow(state));
            changes.changed().await;
        }
    };
    let greet = async |(id, lane)| {
        let exchange = async { peers.client(id, lane).await?.greet(peers.own.clone()).await };
        match timeout(GREETING_PATIENCE, exchange).await.ok()? {
            Ok(reply) if reply.get_ref().id == id => peers.hear(reply.into_inner()),
            Err(refusal) if refusal.code() == Code::PermissionDenied => {
                return Some(End::LockedOut(refusal.message().into()));
            }
            Err(refusal) if refusal.code() == Code::FailedPrecondition => {
                return Some(End::Incompatible(refusal.message().into()));
            }
            _ => {}
        }
        None
    };
    let rounds = async {
        let mut addresses = peers.addresses.subscribe();
        loop {
            let others: Vec<_> =
                addresses.borrow_and_update().keys().copied().filter(|id| *id != peers.own.id).collect();
            let lanes: Vec<_> = others.iter().flat_map(|id| [(*id, Lane::Raft), (*id, Lane::Calls)]).collect();
            if let Some(end) = join_all(lanes.into_iter().map(greet)).await.into_iter().flatten().next() {
                return end;
            }
            tokio::select! {
                _ = addresses.changed() => {}
                () = sleep(GREETING_INTERVAL), if !others.is_empty() => {}
            }
        }
    };
    tokio::select! {
        end = rounds => end,
        never = follow => never,
    }
}
