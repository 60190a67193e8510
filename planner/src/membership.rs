//! Chooses the next step that brings Raft's members in line with the controllers that the state lists.
//!
//! ```text
//! joining:  listed ─► learner ─► voter
//! leaving:  voter ─► learner ─► no member ─► no longer listed       (a leader first hands over)
//! ```
//!
//! A join or a removal only changes the list in the state. The steps follow from that list and from Raft's
//! configuration, so the next leader finishes a change that was cut short.

use std::collections::BTreeSet;

use gpucloud_api::link::Greeting;
use gpucloud_state::proto::command::Action;
use gpucloud_state::{Controller, Object, State};

/// A member of the Raft group, as the leader sees it.
#[derive(Clone, Copy)]
pub struct RaftMember {
    /// This is the controller's number.
    pub id: u64,
    pub is_voter: bool,
    /// Whether the leader has heard from the member recently.
    pub answers: bool,
    /// Whether the member answers and has nearly all of the log.
    pub is_caught_up: bool,
}

pub struct RaftGroup {
    pub leader_id: u64,
    pub members: Vec<RaftMember>,
    /// The voters at which a change was aiming when it was cut short.
    pub unfinished_change: Option<BTreeSet<u64>>,
    /// A member that could take over from the leader at once.
    pub successor_id: Option<u64>,
}

#[derive(Debug, PartialEq)]
pub enum MembershipStep {
    AddLearner(u64),
    /// Makes `voters` the voters, which adds the controller `name` to them.
    Promote {
        name: String,
        voters: BTreeSet<u64>,
    },
    /// Makes these members the voters. A member that is no longer a voter stays as a learner.
    SetVoters(BTreeSet<u64>),
    RemoveLearner(u64),
    HandOverTo(u64),
    /// Commits the command that takes the controller `name` off the state's list.
    Forget {
        name: String,
        action: Box<Action>,
    },
    Commit(Box<Action>),
}

/// Returns one step, or `None` if nothing can be done now. `latest_greeting` gives what a controller last said of
/// itself.
pub fn next_step(
    state: &State,
    group: &RaftGroup,
    latest_greeting: impl Fn(u64) -> Option<Greeting>,
) -> Option<MembershipStep> {
    if let Some(voters) = &group.unfinished_change {
        return Some(MembershipStep::SetVoters(voters.clone()));
    }
    for controller in state.fleet.controllers.all() {
        if let Some(greeting) = latest_greeting(controller.number)
            && controller.greeting != greeting
        {
            return Some(MembershipStep::Commit(Action::UpdateController(greeting).into()));
        }
        let step = if controller.leaving { group.step_to_leave(controller) } else { group.step_to_join(controller) };
        if step.is_some() {
            return step;
        }
    }
    let common_protocol = state.fleet.common_protocol();
    if common_protocol > state.cloud.protocol {
        return Some(MembershipStep::Commit(Action::RaiseProtocol(common_protocol).into()));
    }
    None
}

impl RaftGroup {
    fn step_to_join(&self, controller: &Controller) -> Option<MembershipStep> {
        let Some(member) = self.member(controller.number) else {
            return Some(MembershipStep::AddLearner(controller.number));
        };
        if member.is_voter || !member.is_caught_up {
            return None;
        }
        let mut voters = self.voters();
        voters.insert(member.id);
        if !self.would_have_quorum(&voters) {
            return None;
        }
        Some(MembershipStep::Promote { name: controller.name.clone(), voters })
    }

    fn step_to_leave(&self, controller: &Controller) -> Option<MembershipStep> {
        let Some(member) = self.member(controller.number) else {
            let action = Action::ForgetController(controller.id().to_string());
            return Some(MembershipStep::Forget { name: controller.name.clone(), action: action.into() });
        };
        if member.id == self.leader_id {
            return self.successor_id.map(MembershipStep::HandOverTo);
        }
        if !member.is_voter {
            return Some(MembershipStep::RemoveLearner(member.id));
        }
        let mut voters = self.voters();
        voters.remove(&member.id);
        if !self.would_have_quorum(&voters) {
            return None;
        }
        Some(MembershipStep::SetVoters(voters))
    }

    fn member(&self, id: u64) -> Option<&RaftMember> {
        self.members.iter().find(|member| member.id == id)
    }

    fn voters(&self) -> BTreeSet<u64> {
        self.members.iter().filter(|member| member.is_voter).map(|member| member.id).collect()
    }

    /// A change to voters that have no quorum would stop the cloud, and could not be undone.
    fn would_have_quorum(&self, voters: &BTreeSet<u64>) -> bool {
        let answering = self.members.iter().filter(|member| member.answers && voters.contains(&member.id)).count();
        2 * answering > voters.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn voter(id: u64) -> RaftMember {
        RaftMember { id, is_voter: true, answers: true, is_caught_up: true }
    }

    fn learner(id: u64) -> RaftMember {
        RaftMember { is_voter: false, ..voter(id) }
    }

    fn led_by_1(members: &[RaftMember]) -> RaftGroup {
        RaftGroup { leader_id: 1, members: members.to_vec(), unfinished_change: None, successor_id: Some(2) }
    }

    fn controller(number: u64) -> Controller {
        Controller { number, name: format!("c{number}"), ..Controller::default() }
    }

    #[test]
    fn a_new_controller_votes_only_once_it_has_caught_up() {
        let step = |members: &[RaftMember]| led_by_1(members).step_to_join(&controller(2));
        assert_eq!(step(&[voter(1)]), Some(MembershipStep::AddLearner(2)));
        assert_eq!(step(&[voter(1), RaftMember { is_caught_up: false, ..learner(2) }]), None);
        let promotion = MembershipStep::Promote { name: "c2".into(), voters: [1, 2].into() };
        assert_eq!(step(&[voter(1), learner(2)]), Some(promotion));
        assert_eq!(step(&[voter(1), voter(2)]), None);
    }

    #[test]
    fn a_controller_leaves_in_steps_and_never_at_the_cost_of_the_quorum() {
        let step = |members: &[RaftMember], number| led_by_1(members).step_to_leave(&controller(number));
        let all_three = [voter(1), voter(2), voter(3)];
        assert_eq!(step(&all_three, 1), Some(MembershipStep::HandOverTo(2)));
        assert_eq!(step(&all_three, 3), Some(MembershipStep::SetVoters([1, 2].into())));
        assert_eq!(step(&[voter(1), RaftMember { answers: false, ..voter(2) }, voter(3)], 3), None);
        assert_eq!(step(&[voter(1), learner(3)], 3), Some(MembershipStep::RemoveLearner(3)));
        assert!(matches!(step(&[voter(1)], 3), Some(MembershipStep::Forget { .. })));
    }
}
