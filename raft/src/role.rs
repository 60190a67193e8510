//! Tracks whether a replica leads, follows, or is out of contact.
//!
//! Raft alone lets a leader or a follower keep its role for ever behind a cut cable, so this module adds a timeout.

use std::sync::Arc;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::{Instant as _, ReadPolicy};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::{Raft, StateMachine};

/// A replica is out of contact after this long without word from a quorum, or from its leader.
const CONTACT_TIMEOUT: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// A Raft term: one period in which one replica is the leader.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Term(pub(crate) u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReplicaRole {
    /// The replica leads, and its state has all that earlier leaders committed.
    Leading(Term),
    /// The replica has recently heard from the leader with this id.
    Following(u64),
    /// The replica is in contact with neither a leader nor a quorum.
    OutOfContact,
}

/// The time at which a leader was last heard from.
#[derive(Default)]
pub(crate) struct LeaderContact(watch::Sender<Option<Instant>>);

impl LeaderContact {
    /// Records a message from the leader. This wakes [`track`] only if contact had been lost.
    pub fn record(&self) {
        let was_stale = !self.is_fresh();
        self.0.send_if_modified(|heard| {
            *heard = Some(Instant::now());
            was_stale
        });
    }

    fn is_fresh(&self) -> bool {
        self.0.borrow().is_some_and(|heard| heard.elapsed() < CONTACT_TIMEOUT)
    }
}

/// Keeps `role` up to date, until Raft has stopped.
pub(crate) async fn track<S: StateMachine>(
    raft: Raft<S>,
    contact: Arc<LeaderContact>,
    role: watch::Sender<ReplicaRole>,
) {
    let mut changes = raft.server_metrics();
    let mut contact_resumed = contact.0.subscribe();
    let publish = |now| role.send_if_modified(|old| std::mem::replace(old, now) != now);
    loop {
        let metrics = changes.borrow_and_update().clone();
        let leading = ReplicaRole::Leading(Term(metrics.vote.leader_id.term));
        let is_leader = metrics.state.is_leader() && metrics.current_leader == Some(metrics.id);
        let is_alone = is_leader && metrics.membership_config.nodes().count() == 1;
        // A lone leader has no heartbeat to send and no election to hold, and the tick is forty wake-ups a second.
        raft.runtime_config().tick(!is_alone);
        let now = if is_leader && *role.borrow() == leading {
            // An established leader stays one for as long as a quorum answers it.
            let acked = raft.metrics().borrow_watched().last_quorum_acked;
            let is_only_voter = metrics.membership_config.voter_ids().all(|voter| voter == metrics.id);
            if is_only_voter || acked.is_none_or(|time| time.elapsed() < CONTACT_TIMEOUT) {
                leading
            } else {
                ReplicaRole::OutOfContact
            }
        } else if is_leader {
            // A new leader must first reach a quorum, and apply all that earlier leaders committed.
            publish(ReplicaRole::OutOfContact);
            match timeout(CONTACT_TIMEOUT, raft.ensure_linearizable(ReadPolicy::ReadIndex)).await {
                Ok(Ok(_)) if changes.borrow_watched().vote == metrics.vote => leading,
                _ => ReplicaRole::OutOfContact,
            }
        } else {
            match metrics.current_leader {
                Some(leader) if leader != metrics.id && contact.is_fresh() => ReplicaRole::Following(leader),
                _ => ReplicaRole::OutOfContact,
            }
        };
        publish(now);
        tokio::select! {
            changed = changes.changed() => if changed.is_err() { break },
            _ = contact_resumed.changed() => {}
            () = sleep(CHECK_INTERVAL), if !is_alone || now != leading => {}
        }
    }
    publish(ReplicaRole::OutOfContact);
}
