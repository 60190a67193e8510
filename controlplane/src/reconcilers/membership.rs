//! Makes Raft's members those of the state, one step at a time: learner, voter, and out again.

use std::collections::BTreeSet;
use std::time::Duration;

use gpucloud_state::store::command::Action;
use gpucloud_state::{Object, Topic};
use tonic::Status;

use crate::leader::Leader;

/// Neither a follower's progress nor its greeting wakes anybody.
const CHECK_INTERVAL: Duration = Duration::from_millis(200);

pub async fn run(leader: &Leader) {
    let mut changes = leader.replica.subscribe(Topic::Controllers);
    loop {
        match step(leader).await {
            Ok(true) => continue,
            Ok(false) if leader.read(|state| state.fleet.controllers.all().count() == 1) => {
                changes.changed().await;
                continue;
            }
            Ok(false) => {}
            Err(error) => tracing::warn!("cannot change the controllers yet: {}", error.message()),
        }
        tokio::time::timeout(CHECK_INTERVAL, changes.changed()).await.ok();
    }
}

/// Returns whether there was anything to do.
async fn step(leader: &Leader) -> Result<bool, Status> {
    let (replica, members) = (&leader.replica, leader.replica.members());
    let wanted: Vec<_> = leader.read(|state| state.fleet.controllers.all().cloned().collect());
    let voters: BTreeSet<_> = members.iter().filter(|member| member.voter).map(|member| member.id).collect();
    let done =
        |changed: Result<(), gpucloud_raft::Error>| changed.map(|()| true).map_err(|why| leader.unavailable(why));
    if let Some(next) = replica.next_voters() {
        return done(replica.set_voters(next).await);
    }
    // A change that those who answer could not commit would stop the cloud, and could not be undone.
    let would_hold = |voters: &BTreeSet<u64>| {
        2 * members.iter().filter(|member| member.answers && voters.contains(&member.id)).count() > voters.len()
    };
    for controller in &wanted {
        let (id, name) = (controller.number, &controller.name);
        let said = leader.peers.heard(id).filter(|said| controller.greeting.as_ref() != Some(said));
        if let Some(said) = said {
            return leader.commit(None, Action::UpdateController(said)).await.map(|_| true);
        }
        let toggled = &voters ^ &[id].into();
        match (controller.leaving, members.iter().find(|member| member.id == id)) {
            (false, None) => return done(replica.add_learner(id).await),
            (false, Some(member)) if !member.voter && member.is_current && would_hold(&toggled) => {
                tracing::info!("the controller {name} has caught up, and votes from now on");
                return done(replica.set_voters(toggled).await);
            }
            (true, Some(_)) if id == replica.id() => {
                if let Some(heir) = leader.heirs().first() {
                    return done(replica.hand_over(*heir).await);
                }
            }
            (true, Some(member)) if !member.voter => return done(replica.remove_learner(id).await),
            (true, Some(_)) if would_hold(&toggled) => return done(replica.set_voters(toggled).await),
            (true, None) => {
                tracing::info!("the controller {name} is removed");
                return leader.commit(None, Action::ForgetController(controller.id().to_string())).await.map(|_| true);
            }
            _ => {}
        }
    }
    match leader.read(|state| Some(state.common_protocol()).filter(|common| *common > state.cloud.protocol)) {
        Some(version) => leader.commit(None, Action::RaiseProtocol(version)).await.map(|_| true),
        None => Ok(false),
    }
}
