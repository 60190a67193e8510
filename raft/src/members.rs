//! Lists Raft's members, and lets the leader add, promote and remove them.

use std::collections::BTreeSet;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::{BasicNode, ChangeMembers, Instant as _};

use crate::{Error, Replica, ReplicaRole, StateMachine, to_error};

/// A member counts as answering if the leader has heard from it within this time.
const ANSWER_WINDOW: Duration = Duration::from_secs(1);
/// A member counts as current if it lacks at most this many entries. Under load every follower is a few entries behind.
const MAX_LAG: u64 = 16;
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Member {
    pub id: u64,
    /// A member is not a voter until its promotion is committed, because until then Raft cannot yet lose another
    /// member.
    pub voter: bool,
    /// Whether the member answers heartbeats. Only the leader knows this.
    pub is_reachable: bool,
    /// Whether the member answers and has nearly all of the log. Only the leader knows this.
    pub is_current: bool,
}

impl<S: StateMachine> Replica<S> {
    pub fn members(&self) -> Vec<Member> {
        let metrics = self.raft.metrics().borrow_watched().clone();
        let memberships = [&metrics.membership_config, &metrics.committed_membership_config];
        let configs = || memberships.into_iter().flat_map(|config| config.membership().get_joint_config());
        let member = |id: u64| {
            let heard = metrics.heartbeat.as_ref().and_then(|by_member| *by_member.get(&id)?);
            let matched = metrics.replication.as_ref().and_then(|by_member| *by_member.get(&id)?);
            let is_reachable = id == self.id() || heard.is_some_and(|time| time.elapsed() < ANSWER_WINDOW);
            Member {
                id,
                voter: configs().all(|voters| voters.contains(&id)),
                is_reachable,
                is_current: is_reachable && matched.map(|id| id.index + MAX_LAG) >= metrics.last_log_index,
            }
        };
        metrics.membership_config.nodes().map(|(id, _)| member(*id)).collect()
    }

    /// Returns the voters that an interrupted change was heading for. [`set_voters`](Self::set_voters) finishes the
    /// change.
    pub fn next_voters(&self) -> Option<BTreeSet<u64>> {
        self.raft.server_metrics().borrow_watched().membership_config.membership().get_joint_config().get(1).cloned()
    }

    /// Returns the index of the last entry in the log.
    pub fn log_position(&self) -> u64 {
        self.raft.metrics().borrow_watched().last_log_index.unwrap_or(0)
    }

    /// Adds a member that does not vote. A new snapshot is taken first, so that the member has little to replay.
    pub async fn add_learner(&self, id: u64) -> Result<(), Error> {
        self.raft.trigger().snapshot().await.map_err(to_error)?;
        self.raft.add_learner(id, BasicNode::default(), false).await.map(drop).map_err(to_error)
    }

    /// Replaces the set of voters. Members that are no longer voters stay as learners.
    pub async fn set_voters(&self, voters: BTreeSet<u64>) -> Result<(), Error> {
        self.raft.change_membership(ChangeMembers::ReplaceAllVoters(voters), true).await.map(drop).map_err(to_error)
    }

    pub async fn remove_learner(&self, id: u64) -> Result<(), Error> {
        self.raft.change_membership(ChangeMembers::RemoveNodes([id].into()), false).await.map(drop).map_err(to_error)
    }

    /// Transfers the leadership, and returns once another member leads.
    pub async fn transfer_leadership(&self, to: u64) -> Result<(), Error> {
        self.raft.trigger().transfer_leader(to).await.map_err(to_error)?;
        let mut role = self.role();
        let follows = async { role.wait_for(|now| matches!(now, ReplicaRole::Following(_))).await.is_ok() };
        let took_over = tokio::time::timeout(TRANSFER_TIMEOUT, follows).await == Ok(true);
        if took_over { Ok(()) } else { Err(to_error("no other controller took over")) }
    }
}
