//! The one place where VMs are placed.
//!
//! A request and its placement are committed as one command, so a refusal leaves nothing behind and an accepted
//! request costs one fsync. Requests that arrive together are decided together and share it.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use gpucloud_common::ids::VmId;
use gpucloud_planner::placement::fleet::Fleet;
use gpucloud_planner::placement::queue::Line;
use gpucloud_planner::placement::{Wish, decide};
use gpucloud_state::store::RefuseVm;
use gpucloud_state::store::command::Action;
use gpucloud_state::{Object, State, Topic};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tonic::{Code, Status};

use crate::leader::Leader;
use crate::leader::placer::{Ask, Errand, MAX_BATCH, Task};

/// A decision goes stale only if another command slips in between it and its commit.
const MAX_ATTEMPTS: usize = 8;
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// Time alone can let a VM out of the queue, as when a guaranteed run time ends.
const QUEUE_INTERVAL: Duration = Duration::from_secs(2);
/// After a pass over the queue, it rests this many times as long. So a long queue takes a tenth of the loop at most.
const QUEUE_REST: u32 = 9;

pub async fn replace_lost_reservations(leader: &Leader) {
    let mut unplaced = leader.replica.subscribe(Topic::Unplaced);
    leader.until_open().await;
    loop {
        let ids: Vec<_> =
            leader.read(|state| state.compute.vms.all().filter(|vm| vm.is_unplaced()).map(Object::id).collect());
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
                refresh(leader, state, &mut fleet);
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
        refresh(leader, state, fleet);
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
        refresh(leader, state, fleet);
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

fn refresh(leader: &Leader, state: &State, fleet: &mut Fleet) {
    let links = &leader.links;
    fleet.refresh(state, links.take_changed(), |host| links.presence(host), leader.ambient.now_ms());
}
