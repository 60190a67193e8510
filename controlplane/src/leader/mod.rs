//! What the handlers and the loops share: [`Core`] on every controller, and [`Leader`] for as long as it leads.

pub mod caller;
pub mod journal;
pub mod placer;
pub mod sight;
pub mod throttle;
pub mod warnings;

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use gpucloud_common::node::NodeKey;
use gpucloud_planner::contact::Contacts;
use gpucloud_raft::{Replica, Standing, Term};
use gpucloud_state::State;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::{Clock, Command, RequestKey};
use placer::Placer;
use sight::Sights;
use throttle::Throttle;
use tokio::sync::watch;
use tokio::time::Instant;
use tonic::Status;

use crate::config::Ambient;
use crate::hosts::links::Links;
use crate::hosts::traces::Traces;
use crate::peers::Peers;
use crate::replicated::ReplicatedState;
use crate::secrets::keys::Keys;
use crate::secrets::new_secrets::NewSecrets;

pub struct Core {
    pub replica: Replica<ReplicatedState>,
    pub ambient: Arc<dyn Ambient>,
    pub epoch: u64,
    /// This controller's own key.
    pub key: NodeKey,
    /// The cloud's keys, which follow each rotation in the state.
    pub keys: watch::Sender<Arc<Keys>>,
    pub peers: Arc<Peers>,
    /// Whether users are let in.
    pub open: watch::Sender<bool>,
}

impl Core {
    pub fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        self.replica.read(|replicated| read(replicated))
    }

    pub fn keys(&self) -> Arc<Keys> {
        self.keys.borrow().clone()
    }

    pub fn unavailable(&self, cause: impl ToString) -> Status {
        let cause =
            self.replica.disk_failure().map_or(cause.to_string(), |why| format!("it cannot write to its disk: {why}"));
        Status::unavailable(format!("the controller at {} cannot serve: {cause}", self.peers.own.address))
    }

    /// Returns once there has been no leader for longer than a handover takes.
    pub async fn out_of_touch(&self) -> Status {
        let mut standing = self.replica.standing();
        while standing.wait_for(|now| *now == Standing::Adrift).await.is_ok() {
            let back = async { standing.wait_for(|now| *now != Standing::Adrift).await.is_ok() };
            if tokio::time::timeout(Duration::from_secs(1), back).await != Ok(true) {
                break;
            }
        }
        self.unavailable("it has lost touch with the others")
    }

    pub async fn until_open(&self) {
        if !*self.open.borrow() {
            self.open.subscribe().wait_for(|open| *open).await.expect("the sender is ours");
        }
    }
}

/// All that lasts for one term. It can commit nothing in another.
pub struct Leader {
    pub core: Arc<Core>,
    pub term: Term,
    /// Drawn for this term, and never 0.
    pub reign: u64,
    pub since: Instant,
    pub links: Links,
    pub contacts: Contacts,
    pub placer: Placer,
    pub throttle: Throttle,
    pub sights: Sights,
    pub traces: Traces,
    pub new_secrets: NewSecrets,
    /// Held from the check that a removal leaves a quorum until that removal is done.
    pub removing: tokio::sync::Mutex<()>,
}

impl Deref for Leader {
    type Target = Core;

    fn deref(&self) -> &Core {
        &self.core
    }
}

impl Leader {
    pub fn uptime_ms(&self) -> i64 {
        self.since.elapsed().as_millis() as i64
    }

    /// As a command would leave it now.
    pub fn clock(&self, state: &State) -> Clock {
        state.clock().at(self.reign, self.uptime_ms(), self.ambient.now_ms())
    }

    /// Queues the action at once. Returns the id of the object that it concerned, once it is durable.
    pub fn commit(&self, request: Option<RequestKey>, action: Action) -> impl Future<Output = Result<String, Status>> {
        let (time_ms, reign, uptime_ms) = (self.ambient.now_ms(), self.reign, self.uptime_ms());
        let command = Command { time_ms, reign, uptime_ms, request, action: Some(action) };
        let proposed = self.replica.propose(self.term, &command);
        async {
            let outcome = proposed.await.map_err(|cause| self.unavailable(cause))?;
            Ok(outcome.into_result()?)
        }
    }

    /// Proves that what has been read so far was current.
    pub async fn confirm(&self) -> Result<(), Status> {
        self.replica.confirm(self.term).await.map_err(|cause| self.unavailable(cause))
    }

    pub async fn deposed(&self) -> Status {
        self.replica.standing().wait_for(|now| *now != Standing::Leading(self.term)).await.ok();
        self.unavailable("it is no longer the leader")
    }
}

/// Where this controller sends a call.
#[derive(Clone)]
pub enum Seat {
    Leading(Arc<Leader>),
    Following(u64),
    Adrift,
}

impl Leader {
    /// The controllers that could take over at once.
    pub fn heirs(&self) -> Vec<u64> {
        let stays =
            |id| self.read(|state| state.fleet.controllers.all().any(|other| other.number == id && !other.leaving));
        let ready = self.replica.members().into_iter().filter(|member| member.voter && member.is_current);
        ready.map(|member| member.id).filter(|id| *id != self.replica.id() && stays(*id)).collect()
    }
}
