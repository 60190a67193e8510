//! Greets every other controller once a second. It runs on every controller, not only on the leader.
//!
//! A greeting tells a controller's address and release. The exchange also keeps the connections open for the moment
//! when an election needs them, and it is how a controller learns that it has been removed.

use std::time::Duration;

use futures_util::future::join_all;
use gpucloud_state::Topic;
use tokio::time::{sleep, timeout};
use tonic::Code;

use crate::config::StopReason;
use crate::leader::Core;
use crate::peers::{ConnectionKind, Peers};

const GREETING_INTERVAL: Duration = Duration::from_secs(1);
const GREETING_TIMEOUT: Duration = Duration::from_secs(3);

/// Returns only once another controller has turned this one away for good.
pub async fn keep_in_touch(core: &Core) -> StopReason {
    tokio::select! {
        reason = greet_in_rounds(&core.peers) => reason,
        () = follow_controller_list(core) => unreachable!("the loop never ends"),
    }
}

async fn follow_controller_list(core: &Core) {
    let mut changes = core.replica.subscribe(Topic::Controllers);
    loop {
        core.read(|state| core.peers.update_from_state(state));
        changes.changed().await;
    }
}

async fn greet_in_rounds(peers: &Peers) -> StopReason {
    let mut addresses = peers.addresses.subscribe();
    loop {
        let others: Vec<_> =
            addresses.borrow_and_update().keys().copied().filter(|id| *id != peers.own_greeting.id).collect();
        let mut greetings = Vec::new();
        for &id in &others {
            greetings.extend([ConnectionKind::Raft, ConnectionKind::Calls].map(|kind| greet(peers, id, kind)));
        }
        if let Some(reason) = join_all(greetings).await.into_iter().find_map(Result::err) {
            return reason;
        }
        tokio::select! {
            _ = addresses.changed() => {}
            () = sleep(GREETING_INTERVAL), if !others.is_empty() => {}
        }
    }
}

/// Fails only if the other controller turns this one away for good. Silence is normal, since that controller may be
/// down.
async fn greet(peers: &Peers, id: u64, kind: ConnectionKind) -> Result<(), StopReason> {
    let exchange = async { peers.client(id, kind).await?.greet(peers.own_greeting.clone()).await };
    let Ok(answer) = timeout(GREETING_TIMEOUT, exchange).await else { return Ok(()) };
    match answer {
        Ok(reply) if reply.get_ref().id == id => peers.record_greeting(reply.into_inner()),
        Err(refusal) if refusal.code() == Code::PermissionDenied => {
            return Err(StopReason::LockedOut(refusal.message().into()));
        }
        Err(refusal) if refusal.code() == Code::FailedPrecondition => {
            return Err(StopReason::Incompatible(refusal.message().into()));
        }
        _ => {}
    }
    Ok(())
}
