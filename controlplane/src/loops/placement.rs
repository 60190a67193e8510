//! The one place where VMs are placed.
//!
//! A request and its placement are committed as one command, so a refusal leaves nothing behind and an accepted
//! request costs one fsync. Requests that arrive together are decided together and share it.

use std::time::Duration;

use futures_util::future::join_all;
use gpucloud_api::ids::VmId;
use tokio::sync::{mpsc, oneshot};
use tonic::{Code, Status};

use super::fleet::Fleet;
use crate::core::Leader;
use crate::state::store::command::Action;
use crate::state::store::{CreateVm, RefuseVm, RequestKey, StartVm, Vm};
use crate::state::{Object, State, Topic};

const MAX_BATCH: usize = 256;
/// A decision goes stale only if another command slips in between it and its commit.
const MAX_ATTEMPTS: usize = 8;
const RETRY_PAUSE: Duration = Duration::from_millis(200);

pub enum Wish {
    Create(Box<Vm>),
    Start(VmId),
    /// Starts it only if it still waits for a place: its owner may have stopped it meanwhile.
    Replace(VmId),
}

pub struct Ask {
    wish: Wish,
    request: Option<RequestKey>,
    reply: oneshot::Sender<Result<String, Status>>,
}

pub struct Placer(mpsc::Sender<Ask>);

impl Placer {
    pub fn new() -> (Self, mpsc::Receiver<Ask>) {
        let (sender, asks) = mpsc::channel(MAX_BATCH);
        (Self(sender), asks)
    }

    /// Returns the VM's id once its placement is durable.
    pub async fn place(&self, request: Option<RequestKey>, wish: Wish) -> Result<String, Status> {
        let (reply, outcome) = oneshot::channel();
        // If the loop has gone, `reply` is dropped with the message, and the wait below fails.
        self.0.send(Ask { wish, request, reply }).await.ok();
        outcome.await.unwrap_or_else(|_| Err(Status::unavailable("the controller is no longer the leader")))
    }
}

pub async fn replace_lost_reservations(leader: &Leader) {
    let mut unplaced = leader.replica.subscribe(Topic::Unplaced);
    leader.until_open().await;
    loop {
        let ids: Vec<_> = leader.read(|state| state.vms.all().filter(|vm| vm.is_unplaced()).map(Object::id).collect());
        let replace = async |id: VmId| match leader.placer.place(None, Wish::Replace(id.clone())).await {
            Err(refusal) if matches!(refusal.code(), Code::ResourceExhausted | Code::FailedPrecondition) => {
                let refuse = RefuseVm { id: id.to_string(), reason: refusal.message().to_owned() };
                leader.commit(None, Action::RefuseVm(refuse)).await
            }
            outcome => outcome,
        };
        let mut failed = false;
        for id in ids {
            failed |= replace(id).await.is_err();
        }
        if failed { tokio::time::sleep(RETRY_PAUSE).await } else { unplaced.changed().await }
    }
}

pub async fn decide_asks(leader: &Leader, mut asks: mpsc::Receiver<Ask>) {
    let (mut fleet, mut batch) = (Fleet::default(), Vec::new());
    while asks.recv_many(&mut batch, MAX_BATCH).await > 0 {
        for attempt in 1..=MAX_ATTEMPTS {
            batch = attempt_batch(leader, &mut fleet, batch, attempt == MAX_ATTEMPTS).await;
            if batch.is_empty() {
                break;
            }
        }
    }
}

/// Answers what it can, and returns the asks to decide again.
async fn attempt_batch(leader: &Leader, fleet: &mut Fleet, batch: Vec<Ask>, is_last: bool) -> Vec<Ask> {
    let decisions: Vec<_> = leader.read(|state| {
        fleet.refresh(leader, state);
        batch.iter().map(|ask| decide(state, fleet, &ask.wish)).collect()
    });
    let planned = decisions.iter().filter(|decision| decision.is_ok()).count();
    let mut commits = Vec::new();
    for (ask, decision) in batch.iter().zip(decisions) {
        let commit = decision.map(|action| leader.commit(ask.request.clone(), action));
        commits.push(async { commit?.await });
    }
    let outcomes = join_all(commits).await;
    // A rejected decision took room in the view, which may have caused the refusals after it.
    let view_was_wrong = outcomes.iter().filter(|outcome| outcome.is_ok()).count() < planned;

    let mut again = Vec::new();
    for (ask, outcome) in batch.into_iter().zip(outcomes) {
        match outcome.as_ref().map_err(Status::code) {
            Err(Code::Aborted) if !is_last => again.push(ask),
            Err(Code::ResourceExhausted) if !is_last && view_was_wrong => again.push(ask),
            // The caller may have gone away; its VM stays.
            _ => drop(ask.reply.send(outcome)),
        }
    }
    again
}

fn decide(state: &State, fleet: &mut Fleet, wish: &Wish) -> Result<Action, Status> {
    Ok(match wish {
        Wish::Create(vm) => {
            state.vms.check_name(vm)?;
            state.check_mounts(vm)?;
            Action::CreateVm(CreateVm { placement: Some(fleet.place(state, vm, false)?), vm: Some(Vm::clone(vm)) })
        }
        Wish::Start(id) | Wish::Replace(id) => {
            let (vm, only_if_queued) = (state.vms.require(id.as_str())?, matches!(wish, Wish::Replace(_)));
            let placement = vm.needs_place()?.then(|| fleet.place(state, vm, !only_if_queued)).transpose()?;
            Action::StartVm(StartVm { id: vm.id.clone(), placement, only_if_queued })
        }
    })
}
