//! Who is in the cluster, and the leader's ways to change that.

use std::collections::BTreeSet;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::{BasicNode, ChangeMembers, Instant as _};

use crate::{Error, Replica, Standing, StateMachine, failed};

const RECENTLY: Duration = Duration::from_secs(1);
/// In entries. Under load every follower is a few behind.
const MAX_LAG: u64 = 16;
const TRANSFER_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Member {
    pub id: u64,
    /// Not before its promotion is committed: until then the cluster cannot yet lose another member.
    pub voter: bool,
    /// This and the next are known only to the leader.
    pub answers: bool,
    /// It answers, and has nearly all of the log.
    pub is_current: bool,
}

impl<S: StateMachine> Replica<S> {
    pub fn members(&self) -> Vec<Member> {
        let metrics = self.raft.metrics().borrow_watched().clone();
        let both = [&metrics.membership_config, &metrics.committed_membership_config];
        let configs = || both.into_iter().flat_map(|config| config.membership().get_joint_config());
        let member = |id: u64| {
            let heard = metrics.heartbeat.as_ref().and_then(|all| *all.get(&id)?);
            let matched = metrics.replication.as_ref().and_then(|all| *all.get(&id)?);
            let answers = id == self.id() || heard.is_some_and(|at| at.elapsed() < RECENTLY);
            Member {
                id,
                voter: configs().all(|voters| voters.contains(&id)),
                answers,
                is_current: answers && matched.map(|id| id.index + MAX_LAG) >= metrics.last_log_index,
            }
        };
        metrics.membership_config.nodes().map(|(id, _)| member(*id)).collect()
    }

    /// The aim of a change of the voters that was cut short. [`set_voters`](Self::set_voters) finishes it.
    pub fn next_voters(&self) -> Option<BTreeSet<u64>> {
        self.raft.server_metrics().borrow_watched().membership_config.membership().get_joint_config().get(1).cloned()
    }

    /// The index of the last entry in the log.
    pub fn log_position(&self) -> u64 {
        self.raft.metrics().borrow_watched().last_log_index.unwrap_or(0)
    }

    /// It starts from a new snapshot, so that it replays little.
    pub async fn add_learner(&self, id: u64) -> Result<(), Error> {
        self.raft.trigger().snapshot().await.map_err(failed)?;
        self.raft.add_learner(id, BasicNode::default(), false).await.map(drop).map_err(failed)
    }

    /// Those that are no longer voters stay as learners.
    pub async fn set_voters(&self, voters: BTreeSet<u64>) -> Result<(), Error> {
        self.raft.change_membership(ChangeMembers::ReplaceAllVoters(voters), true).await.map(drop).map_err(failed)
    }

    pub async fn remove_learner(&self, id: u64) -> Result<(), Error> {
        self.raft.change_membership(ChangeMembers::RemoveNodes([id].into()), false).await.map(drop).map_err(failed)
    }

    /// Returns once another leads.
    pub async fn hand_over(&self, to: u64) -> Result<(), Error> {
        self.raft.trigger().transfer_leader(to).await.map_err(failed)?;
        let mut standing = self.standing();
        let follows = async { standing.wait_for(|now| matches!(now, Standing::Following(_))).await.is_ok() };
        let took_over = tokio::time::timeout(TRANSFER_PATIENCE, follows).await == Ok(true);
        took_over.then_some(()).ok_or_else(|| failed("no other controller took over"))
    }
}
