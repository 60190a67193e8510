//! Makes Raft's members match the controllers that the state lists, by taking the steps that the planner chooses.

use std::time::Duration;

use gpucloud_planner::membership::{MembershipStep, RaftGroup, RaftMember, next_step};
use gpucloud_state::Topic;
use tonic::Status;

use crate::leader::Leader;

/// The loop has to poll, because neither a follower's progress nor its greeting changes the state.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub async fn run(leader: &Leader) {
    let mut changes = leader.replica.subscribe(Topic::Controllers);
    loop {
        let group = read_raft_group(leader);
        if let Some(step) = leader.read(|state| next_step(state, &group, |id| leader.peers.last_greeting(id))) {
            match take_step(leader, step).await {
                Ok(()) => continue,
                Err(error) => tracing::warn!("cannot change the controllers yet: {}", error.message()),
            }
        } else if leader.read(|state| state.fleet.controllers.all().count() == 1) {
            // A lone controller has no follower to poll.
            changes.changed().await;
            continue;
        }
        tokio::time::timeout(POLL_INTERVAL, changes.changed()).await.ok();
    }
}

fn read_raft_group(leader: &Leader) -> RaftGroup {
    let replica = &leader.replica;
    let members = replica.members().into_iter().map(|member| RaftMember {
        id: member.id,
        is_voter: member.voter,
        answers: member.is_reachable,
        is_caught_up: member.is_current,
    });
    RaftGroup {
        leader_id: replica.id(),
        members: members.collect(),
        unfinished_change: replica.next_voters(),
        successor_id: leader.possible_successors().first().copied(),
    }
}

async fn take_step(leader: &Leader, step: MembershipStep) -> Result<(), Status> {
    let replica = &leader.replica;
    let raft_outcome = match step {
        MembershipStep::AddLearner(id) => replica.add_learner(id).await,
        MembershipStep::Promote { name, voters } => {
            tracing::info!("the controller {name} has caught up, and votes from now on");
            replica.set_voters(voters).await
        }
        MembershipStep::SetVoters(voters) => replica.set_voters(voters).await,
        MembershipStep::RemoveLearner(id) => replica.remove_learner(id).await,
        MembershipStep::HandOverTo(id) => replica.transfer_leadership(id).await,
        MembershipStep::Forget { name, action } => {
            tracing::info!("the controller {name} is removed");
            return leader.commit(None, *action).await.map(drop);
        }
        MembershipStep::Commit(action) => return leader.commit(None, *action).await.map(drop),
    };
    raft_outcome.map_err(|cause| leader.unavailable(cause))
}
