//! Whether a replica leads, follows, or is out of touch. Raft alone lets both go on for ever behind a cut cable.

use std::sync::Arc;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::{Instant as _, ReadPolicy};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::{Raft, StateMachine};

const OUT_OF_TOUCH: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// One spell of one replica as the leader.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Term(pub(crate) u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// Its state has all that earlier leaders committed.
    Leading(Term),
    Following(u64),
    Adrift,
}

/// When a leader was last heard.
#[derive(Default)]
pub(crate) struct Contact(watch::Sender<Option<Instant>>);

impl Contact {
    pub fn note(&self) {
        let was_stale = !self.is_fresh();
        self.0.send_if_modified(|heard| {
            *heard = Some(Instant::now());
            was_stale
        });
    }

    fn is_fresh(&self) -> bool {
        self.0.borrow().is_some_and(|heard| heard.elapsed() < OUT_OF_TOUCH)
    }
}

/// Ends when Raft has stopped.
pub(crate) async fn track<S: StateMachine>(raft: Raft<S>, contact: Arc<Contact>, standing: watch::Sender<Standing>) {
    let (mut changes, mut resumed) = (raft.server_metrics(), contact.0.subscribe());
    let publish = |now| standing.send_if_modified(|old| std::mem::replace(old, now) != now);
    loop {
        let view = changes.borrow_and_update().clone();
        let leading = Standing::Leading(Term(view.vote.leader_id.term));
        let leads = view.state.is_leader() && view.current_leader == Some(view.id);
        let is_alone = leads && view.membership_config.nodes().count() == 1;
        // A lone leader has no heartbeat to send and no election to hold, and the tick is forty wake-ups a second.
        raft.runtime_config().tick(!is_alone);
        let now = match view.current_leader {
            _ if leads && *standing.borrow() == leading => {
                let acked = raft.metrics().borrow_watched().last_quorum_acked;
                let is_quorum = view.membership_config.voter_ids().all(|voter| voter == view.id);
                if is_quorum || acked.is_none_or(|at| at.elapsed() < OUT_OF_TOUCH) { leading } else { Standing::Adrift }
            }
            _ if leads => {
                publish(Standing::Adrift);
                match timeout(OUT_OF_TOUCH, raft.ensure_linearizable(ReadPolicy::ReadIndex)).await {
                    Ok(Ok(_)) if changes.borrow_watched().vote == view.vote => leading,
                    _ => Standing::Adrift,
                }
            }
            Some(leader) if leader != view.id && contact.is_fresh() => Standing::Following(leader),
            _ => Standing::Adrift,
        };
        publish(now);
        tokio::select! {
            changed = changes.changed() => if changed.is_err() { break },
            _ = resumed.changed() => {}
            () = sleep(CHECK_INTERVAL), if !is_alone || now != leading => {}
        }
    }
    publish(Standing::Adrift);
}
