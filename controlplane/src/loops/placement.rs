//! The one place where VMs are placed.
//!
//! A request and its placement are committed as one command, so a refusal leaves nothing behind and an accepted
//! request costs one fsync. Requests that arrive together are decided together and share it.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use gpucloud_common::ids::VmId;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};
use tonic::{Code, Status};

use super::fleet::Fleet;
use super::queue::Line;
use crate::core::Leader;
use crate::state::store::command::Action;
use crate::state::store::{
    CreateJob, CreateVm, CreateVms, Job, Placement, PriceLimit, RefuseVm, RequestKey, StartVm, Vm,
};
use crate::state::{Object, State, Topic};

const MAX_BATCH: usize = 256;
/// A decision goes stale only if another command slips in between it and its commit.
const MAX_ATTEMPTS: usize = 8;
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// Time alone can let a VM out of the queue, as when a guaranteed run time ends.
const QUEUE_INTERVAL: Duration = Duration::from_secs(2);
/// After a pass over the queue, it rests this many times as long. So a long queue takes a tenth of the loop at most.
const QUEUE_REST: u32 = 9;

pub enum Wish {
    /// Of like VMs, which start together.
    Create(Vec<Vm>),
    Run(Box<Job>, Vec<Vm>),
    Start {
        id: VmId,
        queue: bool,
        for_files: bool,
        accepted_prices: Option<PriceLimit>,
    },
    /// Starts it only if it still waits for a place: its owner may have stopped it meanwhile.
    Replace(VmId),
}

struct Ask {
    wish: Wish,
    request: Option<RequestKey>,
    reply: oneshot::Sender<Result<String, Status>>,
}

type Look = Box<dyn FnOnce(&State, &mut Fleet, &Line) + Send>;

pub struct Errand(Task);

enum Task {
    Ask(Ask),
    Look(Look),
}

pub struct Placer(mpsc::Sender<Errand>);

fn deposed<E>(_: E) -> Status {
    Status::unavailable("the controller is no longer the leader")
}

impl Placer {
    pub fn new() -> (Self, mpsc::Receiver<Errand>) {
        let (sender, asks) = mpsc::channel(MAX_BATCH);
        (Self(sender), asks)
    }

    /// Returns the VMs' ids, joined by commas, once their placement is durable.
    pub async fn place(&self, request: Option<RequestKey>, wish: Wish) -> Result<String, Status> {
        let (reply, outcome) = oneshot::channel();
        // If the loop has gone, `reply` is dropped with the message, and the wait below fails.
        self.0.send(Errand(Task::Ask(Ask { wish, request, reply }))).await.ok();
        outcome.await.map_err(deposed)?
    }

    /// With the fleet and the queue as they are now. What it places there is forgotten.
    pub async fn look<T: Send + 'static>(
        &self,
        look: impl FnOnce(&State, &mut Fleet, &Line) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let (reply, seen) = oneshot::channel();
        self.0
            .send(Errand(Task::Look(Box::new(|state, fleet, line| drop(reply.send(look(state, fleet, line)))))))
            .await
            .ok();
        seen.await.map_err(deposed)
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

pub async fn run(leader: &Leader, errands: &mut mpsc::Receiver<Errand>) {
    let mut changes = leader.replica.subscribe(Topic::Queue);
    leader.until_open().await;
    let (mut fleet, mut line, mut received) = (Fleet::default(), Line::default(), Vec::new());
    let (mut is_stale, mut rested, mut looks) = (true, Instant::now(), Vec::new());
    loop {
        let due = if is_stale {
            Some(rested)
        } else {
            (!line.waiting.is_empty() || line.is_incomplete).then(|| rested + QUEUE_INTERVAL)
        };
        tokio::select! {
            biased;
            count = errands.recv_many(&mut received, MAX_BATCH) => if count == 0 { return },
            () = changes.changed(), if !is_stale => is_stale = true,
            () = sleep_until(due.unwrap_or(rested)), if due.is_some() => is_stale = true,
        }
        let mut batch = Vec::new();
        for Errand(task) in received.drain(..) {
            match task {
                Task::Ask(ask) => batch.push(ask),
                Task::Look(look) => looks.push(look),
            }
        }
        // The queue comes first, so that room that has come free goes to those that waited for it.
        is_stale |= changes.changed().now_or_never().is_some() || due.is_some_and(|due| due <= Instant::now());
        if is_stale && rested <= Instant::now() {
            (is_stale, rested) = (false, serve_queue(leader, &mut fleet, &mut line).await);
        }
        // A look waits for the next pass, and cannot cut the rest short.
        for look in looks.extract_if(.., |_| !is_stale) {
            leader.read(|state| {
                fleet.refresh(&leader.links, state, leader.ambient.now_ms());
                look(state, &mut fleet, &line);
            });
        }
        for attempt in 1..=MAX_ATTEMPTS {
            if !batch.is_empty() {
                batch = attempt_batch(leader, &mut fleet, batch, attempt == MAX_ATTEMPTS).await;
            }
        }
    }
}

/// Returns when it will have rested.
async fn serve_queue(leader: &Leader, fleet: &mut Fleet, line: &mut Line) -> Instant {
    let (actions, took) = leader.read(|state| {
        fleet.refresh(&leader.links, state, leader.ambient.now_ms());
        let start = Instant::now();
        (line.serve(state, fleet), start.elapsed())
    });
    let outcomes = join_all(actions.into_iter().map(|action| leader.commit(None, action))).await;
    // A quota that an earlier one of this pass has used up, or a decision that went stale. It is still in the queue.
    line.is_incomplete = outcomes.iter().any(Result::is_err);
    Instant::now() + took * QUEUE_REST
}

/// Answers what it can, and returns the asks to decide again.
async fn attempt_batch(leader: &Leader, fleet: &mut Fleet, batch: Vec<Ask>, is_last: bool) -> Vec<Ask> {
    let decisions: Vec<_> = leader.read(|state| {
        fleet.refresh(&leader.links, state, leader.ambient.now_ms());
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

/// The placements, or with `queue` none and what they wait for.
pub fn place_or_wait(
    state: &State,
    fleet: &mut Fleet,
    vms: &[&Vm],
    may_move: bool,
    queue: bool,
) -> Result<(Vec<Placement>, String), Status> {
    match fleet.place(state, vms, may_move)? {
        Ok(placements) => Ok((placements, String::new())),
        Err(denial) if queue => Ok((Vec::new(), fleet.check_may_wait(state, vms, denial)?)),
        Err(denial) => Err(denial.into_status()),
    }
}

pub fn place_new(state: &State, fleet: &mut Fleet, vms: &[Vm]) -> Result<(Vec<Placement>, String), Status> {
    vms.iter().try_for_each(|vm| state.vms.check_name(vm).and_then(|()| state.check_mounts(vm)))?;
    place_or_wait(state, fleet, &Vec::from_iter(vms), false, vms[0].queue_time_ms > 0)
}

fn in_the_queue(cause: &str) -> String {
    if cause.is_empty() { String::new() } else { format!("in the queue; when it came: {cause}") }
}

fn creations(state: &State, fleet: &mut Fleet, vms: &[Vm]) -> Result<Vec<CreateVm>, Status> {
    let (placements, cause) = place_new(state, fleet, vms)?;
    let (mut placements, reason) = (placements.into_iter(), in_the_queue(&cause));
    let create =
        |vm: &Vm| CreateVm { vm: Some(Vm { reason: reason.clone(), ..vm.clone() }), placement: placements.next() };
    Ok(vms.iter().map(create).collect())
}

pub(super) fn decide(state: &State, fleet: &mut Fleet, wish: &Wish) -> Result<Action, Status> {
    let (id, queue, for_files, only_if_queued, accepted_prices) = match wish {
        Wish::Create(vms) => {
            let mut vms = creations(state, fleet, vms)?;
            return Ok(if vms.len() == 1 {
                Action::CreateVm(vms.remove(0))
            } else {
                Action::CreateVms(CreateVms { vms })
            });
        }
        Wish::Run(job, vms) => {
            state.jobs.check_name(job)?;
            return Ok(Action::CreateJob(CreateJob { job: Some((**job).clone()), vms: creations(state, fleet, vms)? }));
        }
        Wish::Start { id, queue, for_files, accepted_prices } => (id, *queue, *for_files, false, *accepted_prices),
        Wish::Replace(id) => (id, false, false, true, None),
    };
    let stored = state.vms.require(id.as_str())?;
    let vm = &Vm { accepted_prices: accepted_prices.or(stored.accepted_prices), ..stored.clone() };
    // No offer is for a VM without GPUs.
    let is_reader =
        vm.spec().gpu().count == 0 && state.home_of(&vm.id).is_some_and(|it| state.is_foreign(it, &vm.tenant_id));
    let for_files = for_files || is_reader;
    let placed = (vm.needs_place()? && !for_files).then(|| place_or_wait(state, fleet, &[vm], !only_if_queued, queue));
    let (mut placements, cause) = placed.transpose()?.unwrap_or_default();
    Ok(Action::StartVm(StartVm {
        id: vm.id.clone(),
        placement: placements.pop(),
        only_if_queued,
        queue,
        for_files,
        reason: in_the_queue(&cause),
        accepted_prices,
    }))
}
