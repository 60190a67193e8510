//! The placement loop, which is the only place where VMs are placed.
//!
//! Handlers send their requests here through the leader's `Placer`. One loop owns the view of the fleet, so two
//! requests can never be given the same GPU. Requests that arrive together are decided together, and their commands
//! share one fsync. Between requests, the loop makes passes over the queue.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use gpucloud_common::ids::VmId;
use gpucloud_planner::placement::{FleetView, PlacementRequest, Queue, plan_request};
use gpucloud_state::proto::RefuseVm;
use gpucloud_state::proto::command::Action;
use gpucloud_state::{Object, State, Topic};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use tonic::{Code, Status};

use crate::leader::Leader;
use crate::leader::placer::{Inspection, MAX_BATCH, PendingPlacement, PlacerTask, REST_PER_WORK_TIME};

/// A request is decided again if another command slips in between its decision and its commit, which is rare.
const MAX_ATTEMPTS: usize = 8;
const REPLACEMENT_RETRY_PAUSE: Duration = Duration::from_millis(200);
/// The queue gets a pass this often even if nothing changes. Time alone can let a VM start, as when a spot VM has had
/// its minimum run time.
const QUEUE_PASS_INTERVAL: Duration = Duration::from_secs(2);

pub async fn run(leader: &Leader, tasks: &mut mpsc::Receiver<PlacerTask>) {
    let mut queue_changes = leader.replica.subscribe(Topic::Queue);
    leader.wait_until_accepting_users().await;
    let mut placement = PlacementLoop::new(leader);
    let mut received = Vec::new();
    let mut inspections = Vec::new();
    loop {
        let next_pass_at = placement.next_pass_at();
        tokio::select! {
            biased;
            count = tasks.recv_many(&mut received, MAX_BATCH) => if count == 0 { return },
            () = queue_changes.changed(), if !placement.needs_pass => placement.needs_pass = true,
            () = sleep_until(next_pass_at.unwrap_or(placement.rest_ends_at)), if next_pass_at.is_some() => {
                placement.needs_pass = true;
            }
        }
        let mut batch = Vec::new();
        for task in received.drain(..) {
            match task {
                PlacerTask::Place(pending) => batch.push(pending),
                PlacerTask::Inspect(inspection) => inspections.push(inspection),
            }
        }

        // The queue comes before the new requests, so that room that has come free goes to those that waited for it.
        let has_queue_changed = queue_changes.changed().now_or_never().is_some();
        if has_queue_changed || next_pass_at.is_some_and(|time| time <= Instant::now()) {
            placement.needs_pass = true;
        }
        if placement.needs_pass && placement.rest_ends_at <= Instant::now() {
            placement.pass_over_queue().await;
        }
        // An inspection must see a current queue, but may not cut the rest short. It therefore waits for the next pass.
        if !placement.needs_pass {
            for inspection in inspections.drain(..) {
                placement.inspect(inspection);
            }
        }
        placement.place_batch(batch).await;
    }
}

struct PlacementLoop<'a> {
    leader: &'a Leader,
    fleet: FleetView,
    queue: Queue,
    /// Whether the last pass over the queue may be out of date.
    needs_pass: bool,
    /// Whether the state rejected a command of the last pass. That request is still queued, but is missing from
    /// `queue`.
    had_rejected_command: bool,
    /// No pass over the queue begins before this time.
    rest_ends_at: Instant,
}

impl<'a> PlacementLoop<'a> {
    fn new(leader: &'a Leader) -> Self {
        Self {
            leader,
            fleet: FleetView::default(),
            queue: Queue::default(),
            needs_pass: true,
            had_rejected_command: false,
            rest_ends_at: Instant::now(),
        }
    }

    /// Returns `None` while the queue is empty.
    fn next_pass_at(&self) -> Option<Instant> {
        if self.needs_pass {
            Some(self.rest_ends_at)
        } else if !self.queue.waiting.is_empty() || self.had_rejected_command {
            Some(self.rest_ends_at + QUEUE_PASS_INTERVAL)
        } else {
            None
        }
    }

    fn refresh_fleet(&mut self, state: &State) {
        let links = &self.leader.links;
        self.fleet.refresh(state, links.take_changed(), |host_id| links.status(host_id), self.leader.now_ms());
    }

    async fn pass_over_queue(&mut self) {
        let leader = self.leader;
        let mut planning_time = Duration::ZERO;
        let actions = leader.read(|state| {
            self.refresh_fleet(state);
            let start = Instant::now();
            let actions = self.queue.plan_pass(state, &mut self.fleet);
            planning_time = start.elapsed();
            actions
        });
        let outcomes = join_all(actions.into_iter().map(|action| leader.commit(None, action))).await;
        // A start is rejected if its decision went stale, or if an earlier start of this pass has used up a quota.
        self.had_rejected_command = outcomes.iter().any(Result::is_err);
        self.needs_pass = false;
        self.rest_ends_at = Instant::now() + planning_time * REST_PER_WORK_TIME;
    }

    fn inspect(&mut self, inspection: Inspection) {
        let leader = self.leader;
        leader.read(|state| {
            self.refresh_fleet(state);
            inspection(state, &mut self.fleet, &self.queue);
        });
    }

    /// Places the requests of `batch`, and answers their callers.
    async fn place_batch(&mut self, mut batch: Vec<PendingPlacement>) {
        for attempt in 1..=MAX_ATTEMPTS {
            if batch.is_empty() {
                return;
            }
            batch = self.attempt_batch(batch, attempt < MAX_ATTEMPTS).await;
        }
    }

    /// Decides and commits every request once. Returns the requests to decide again, and answers all others.
    async fn attempt_batch(&mut self, batch: Vec<PendingPlacement>, may_retry: bool) -> Vec<PendingPlacement> {
        let leader = self.leader;
        let decisions: Vec<_> = leader.read(|state| {
            self.refresh_fleet(state);
            batch.iter().map(|pending| plan_request(state, &mut self.fleet, &pending.request)).collect()
        });
        let planned_count = decisions.iter().filter(|decision| decision.is_ok()).count();
        let mut commits = Vec::new();
        for (pending, decision) in batch.iter().zip(decisions) {
            // `commit` queues its command at once, so the commands reach the log in the order of their decisions.
            let commit = decision.map(|action| leader.commit(pending.key.clone(), action));
            commits.push(async { commit?.await });
        }
        let outcomes = join_all(commits).await;
        // A decision that the state rejected had taken room in the view, which may have caused the refusals after it.
        let view_was_wrong = outcomes.iter().filter(|outcome| outcome.is_ok()).count() < planned_count;

        let mut to_retry = Vec::new();
        for (pending, outcome) in batch.into_iter().zip(outcomes) {
            let could_succeed_now = match outcome.as_ref().map_err(Status::code) {
                Err(Code::Aborted) => true,
                Err(Code::ResourceExhausted) => view_was_wrong,
                _ => false,
            };
            if may_retry && could_succeed_now {
                to_retry.push(pending);
            } else {
                // If the caller has gone away, its VM stays all the same.
                pending.reply.send(outcome).ok();
            }
        }
        to_retry
    }
}

/// Finds new places for the VMs that have lost theirs before starting, such as when their host became unreachable.
pub async fn replace_lost_placements(leader: &Leader) {
    let mut new_losses = leader.replica.subscribe(Topic::Unplaced);
    leader.wait_until_accepting_users().await;
    loop {
        let vm_ids: Vec<_> =
            leader.read(|state| state.compute.vms.all().filter(|vm| vm.is_unplaced()).map(Object::id).collect());
        let mut must_retry = false;
        for vm_id in vm_ids {
            must_retry |= replace_placement(leader, vm_id).await.is_err();
        }
        if must_retry {
            sleep(REPLACEMENT_RETRY_PAUSE).await;
        } else {
            new_losses.changed().await;
        }
    }
}

/// No caller is waiting for the answer, so a refusal is committed as the reason why the VM has failed.
async fn replace_placement(leader: &Leader, vm_id: VmId) -> Result<(), Status> {
    let Err(refusal) = leader.placer.place(None, PlacementRequest::ReplacePlacement(vm_id.clone())).await else {
        return Ok(());
    };
    if !matches!(refusal.code(), Code::ResourceExhausted | Code::FailedPrecondition) {
        return Err(refusal);
    }
    let refuse = RefuseVm { id: vm_id.to_string(), reason: refusal.message().to_owned() };
    leader.commit(None, Action::RefuseVm(refuse)).await?;
    Ok(())
}
