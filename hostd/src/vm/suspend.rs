//! Takes an attempt to suspend a run through its steps.
//!
//! ```text
//! PREPARING ─────► FREEZING ─────► UNPLUGGING ─────► SAVING ─────► the keeper exits
//!  the keeper sets  the guest copies  the guest gives   the cards are cleaned
//!  space aside      its GPUs' memory  up its cards      while the memory is saved
//!       └───────────────┴─► REFUSED       └─► FAILED, and the VM is shut down
//! ```
//!
//! The step is in the VM's record, and each step can be repeated, so a new daemon goes on where the last one was. The
//! supervisor's main loop calls [`Suspension::advance`], and the [`Worker`] makes the calls that take time.

use std::sync::Arc;
use std::time::Duration;

use gpucloud_agent::SuspendStatus;
use gpucloud_api::link::suspend_report::Progress;
use gpucloud_api::link::vm_order::Goal;
use gpucloud_api::link::{SuspendReport, VmOrder};
use gpucloud_common::guest::MAX_SUSPEND_WAIT_MS;
use gpucloud_common::ids::VmId;
use tokio::sync::watch;

use super::VmTask;
use crate::bounded_log;
use crate::data_dir::{VMM_LOG, VmDir};
use crate::gpu::cards::Cards;
use crate::keeper::requests;
use crate::keeper::suspend::{Request, SOCKET};
use crate::records::suspension::Step;
use crate::records::{ActiveRun, Suspension};

/// Freezing may take this part of a notice. If the guest fails, the rest of the notice is left for it.
const FREEZE_PART_OF_NOTICE: u32 = 3;
/// A guest is expected to copy its GPUs' memory at least this fast.
const FREEZE_MIB_PER_S: u32 = 2048;
/// Without a notice, a guest gets this long for its hooks and its driver, and further time for its GPUs' memory.
const BASE_FREEZE_MS: i64 = 120_000;
const FREEZE_MS_PER_MIB: i64 = 2;
/// Closing a card resets it, which may take 65 s.
const MAX_UNPLUG_MS: i64 = 300_000;
/// The time that a notice must allow for letting the driver go and unplugging the cards.
const UNPLUG_S: u32 = 10;

/// The latest step that the worker has finished.
#[derive(Clone, PartialEq)]
pub struct StepOutcome {
    start_ms: i64,
    step: Step,
    result: Result<(), String>,
}

/// What decides an attempt's next step.
pub struct Facts<'a> {
    pub run: u64,
    pub order: Option<&'a VmOrder>,
    pub guest: Option<&'a SuspendStatus>,
    pub worker: Option<&'a StepOutcome>,
    /// The VM's idle timeout has run out.
    pub is_idle: bool,
    pub now_ms: i64,
}

impl ActiveRun {
    pub(super) fn suspend_step(&self) -> Step {
        self.suspension.as_ref().map_or(Step::None, Suspension::step)
    }

    /// Returns why the host itself cannot suspend this run, if it cannot.
    fn hosts_suspend_obstacle(&self) -> Option<&str> {
        if self.machine.is_none() {
            Some("an earlier release has started it; run `gcloudctl vm reboot` first")
        } else if self.unmanaged {
            Some("no agent runs in its image")
        } else {
            Some(self.suspend_obstacle.as_str()).filter(|obstacle| !obstacle.is_empty())
        }
    }
}

impl Step {
    /// Whether an attempt is under way. The guest hears of no spot notice meanwhile.
    pub(super) fn is_under_way(self) -> bool {
        matches!(self, Self::Preparing | Self::Freezing | Self::Unplugging | Self::Saving)
    }

    /// Whether the guest is losing its cards or its memory is being saved, so that it can neither shut down nor flush.
    pub(super) fn is_irreversible(self) -> bool {
        matches!(self, Self::Unplugging | Self::Saving)
    }
}

impl Suspension {
    /// Begins an attempt if there is cause, and takes the present attempt as far as the facts allow.
    pub(super) fn advance(active: &mut ActiveRun, facts: &Facts) {
        let Some(mut attempt) = Self::begin(active, facts).or_else(|| active.suspension.clone()) else { return };
        attempt.keep_within_notice(active, facts);
        let outcome = attempt.outcome_of_step(facts.worker);
        let is_late = facts.now_ms >= attempt.give_up_at_ms;
        let is_stopping = active.press_power_at_ms != 0 && facts.now_ms >= active.press_power_at_ms;
        let answer =
            facts.guest.and_then(|guest| guest.answer.as_ref()).filter(|answer| answer.attempt == attempt.start_ms);
        match (attempt.step(), outcome) {
            (Step::Preparing | Step::Freezing, _) if is_stopping => attempt.end(Step::Refused, "it is being stopped"),
            (Step::Preparing, Some(Err(cause))) => attempt.end(Step::Refused, cause),
            (Step::Preparing, Some(Ok(()))) => attempt.set_step(Step::Freezing),
            (Step::Preparing, None) if is_late => attempt.end(Step::Refused, "its VMM did not answer in time"),
            (Step::Freezing, _) => match answer.map(|answer| &answer.refusal) {
                Some(Some(cause)) => attempt.end(Step::Refused, cause),
                Some(None) => {
                    attempt.set_step(Step::Unplugging);
                    attempt.give_up_at_ms = facts.now_ms + MAX_UNPLUG_MS;
                    attempt.keep_within_notice(active, facts);
                }
                None if is_late => attempt.end(Step::Refused, "the guest did not freeze its processes in time"),
                None => {}
            },
            (Step::Unplugging, Some(Ok(()))) => attempt.set_step(Step::Saving),
            (Step::Unplugging | Step::Saving, Some(Err(cause))) => attempt.end(Step::Failed, cause),
            (Step::Unplugging, None) if is_late => attempt.end(Step::Failed, "the guest did not give up its GPUs"),
            _ => {}
        }
        active.suspension = Some(attempt);
    }

    fn begin(active: &ActiveRun, facts: &Facts) -> Option<Self> {
        let order =
            facts.order.filter(|order| order.run == facts.run && matches!(order.goal(), Goal::Run | Goal::Preempt))?;
        let latest = active.suspension.clone().unwrap_or_default();
        // A guest that is still resuming has work to lose already.
        let has_work = active.ready || active.resumed_mib > 0;
        if !has_work || !matches!(latest.step(), Step::None | Step::Refused) {
            return None;
        }
        let is_ordered = ![0, latest.attempt].contains(&order.suspend_attempt);
        let is_for_idleness = !is_ordered && facts.is_idle && order.suspends_when_idle && active.kill_at_ms == 0;
        if !is_ordered && !is_for_idleness {
            return None;
        }
        let video_mib = facts.guest.map_or(0, |guest| guest.video_mib);
        let freeze_ms = BASE_FREEZE_MS + FREEZE_MS_PER_MIB * i64::from(video_mib);
        let mut attempt = Self {
            step: Step::Preparing.into(),
            attempt: if is_ordered { order.suspend_attempt } else { facts.now_ms.unsigned_abs() },
            start_ms: facts.now_ms.max(latest.start_ms + 1),
            give_up_at_ms: facts.now_ms + freeze_ms.min(MAX_SUSPEND_WAIT_MS - MAX_UNPLUG_MS),
            error: String::new(),
            is_for_idleness,
        };
        if let Some(obstacle) = active.hosts_suspend_obstacle() {
            attempt.end(Step::Refused, obstacle);
        }
        Some(attempt)
    }

    /// Gives a step up early enough that the guest can still use the rest of a spot notice.
    fn keep_within_notice(&mut self, active: &ActiveRun, facts: &Facts) {
        let Some(order) = facts.order.filter(|_| active.notice_deadline_ms != 0) else { return };
        let notice_ms = i64::from(order.notice_s) * 1000;
        let latest_ms = match self.step() {
            Step::Unplugging => active.press_power_at_ms,
            _ => active.notice_deadline_ms - notice_ms + notice_ms / i64::from(FREEZE_PART_OF_NOTICE),
        };
        self.give_up_at_ms = self.give_up_at_ms.min(latest_ms);
    }

    fn end(&mut self, step: Step, cause: &str) {
        self.set_step(step);
        cause.clone_into(&mut self.error);
    }

    fn outcome_of_step<'a>(&self, worker: Option<&'a StepOutcome>) -> Option<&'a Result<(), String>> {
        let outcome = worker.filter(|outcome| outcome.start_ms == self.start_ms && outcome.step == self.step())?;
        Some(&outcome.result)
    }

    /// Returns when the main loop must look at the attempt again, or 0 if the step has no deadline.
    pub(super) fn deadline_ms(&self) -> i64 {
        if self.step().is_under_way() && self.step() != Step::Saving { self.give_up_at_ms } else { 0 }
    }

    /// Returns the attempt for which the guest is to be frozen, if there is one.
    pub(super) fn frozen_attempt(&self) -> Option<i64> {
        (self.step() == Step::Freezing || self.step().is_irreversible()).then_some(self.start_ms)
    }
}

impl VmTask {
    /// Does what a new step of a suspension calls for, before that step is saved in the record.
    pub(super) fn note_suspend_step(&mut self, active: &ActiveRun) {
        let step = active.suspend_step();
        if self.record.active.as_ref().is_some_and(|recorded| recorded.suspend_step() == step) {
            return;
        }
        tracing::info!(vm = %self.id, "suspension: {}", step.as_str_name().to_lowercase());
        match step {
            Step::Refused | Step::Failed => self.remove_partial_memory(),
            Step::Saving => {
                self.record.saved.clone_from(&active.machine);
                if let Some(order) = &mut self.record.order {
                    order.gpu_addresses.clear();
                }
                for id in &active.gpu_ids {
                    self.host.cards.set_guest_reading(id, Default::default());
                }
            }
            _ => {}
        }
    }
}

/// Explains a keeper that has exited in the middle of a suspension.
pub(super) fn explain_unsaved(dir: &VmDir) -> String {
    let vmm_log = bounded_log::tail(&dir.file(VMM_LOG));
    let cause = if vmm_log.is_empty() { "its VMM or its host went down" } else { &vmm_log };
    format!("its memory could not be saved: {cause}")
}

/// Returns `None` while a guest that could be suspended has not been heard. The controller then keeps what it knows.
pub fn report(
    active: &ActiveRun,
    guest: Option<&SuspendStatus>,
    worker: Option<&StepOutcome>,
) -> Option<SuspendReport> {
    let attempt = active.suspension.clone().unwrap_or_default();
    let obstacle = active.hosts_suspend_obstacle().or(guest.map(|guest| guest.obstacle.as_str()));
    if obstacle.is_none() && attempt.step() == Step::None {
        return None;
    }
    let progress = match attempt.step() {
        Step::None => Progress::None,
        Step::Refused => Progress::Refused,
        Step::Saving if attempt.outcome_of_step(worker).is_some() => Progress::GpusReleased,
        _ => Progress::Started,
    };
    Some(SuspendReport {
        obstacle: obstacle.unwrap_or_default().to_owned(),
        needed_notice_s: needed_notice_s(active, guest.map_or(0, |guest| guest.video_mib)),
        attempt: attempt.attempt,
        progress: progress.into(),
        error: attempt.error,
    })
}

/// Assumes that all of the guest's memory is in use, since a guest soon fills it with cached files.
fn needed_notice_s(active: &ActiveRun, video_mib: u32) -> u32 {
    if active.save_mib_per_s == 0 {
        return 0;
    }
    let memory_mib: u32 = active.machine.iter().flat_map(|machine| &machine.nodes).map(|node| node.memory_mib).sum();
    let freeze_s = 2 + video_mib / FREEZE_MIB_PER_S;
    (freeze_s + UNPLUG_S + memory_mib.div_ceil(active.save_mib_per_s)).max(freeze_s * FREEZE_PART_OF_NOTICE)
}

/// The loop beside the supervisor that asks the keeper for each step, and hands the cards back.
pub struct Worker<'a> {
    pub vm_id: &'a VmId,
    pub dir: &'a VmDir,
    pub cards: &'a Arc<Cards>,
    pub orders: watch::Receiver<Option<VmOrder>>,
}

impl Worker<'_> {
    /// `steps` has the start and the step of the present attempt. Never returns.
    pub async fn run(mut self, mut steps: watch::Receiver<(i64, Step)>, outcomes: &watch::Sender<Option<StepOutcome>>) {
        loop {
            let (start_ms, step) = *steps.borrow_and_update();
            let work = async {
                let result = self.take_step(step).await;
                outcomes.send_replace(Some(StepOutcome { start_ms, step, result }));
                std::future::pending::<()>().await;
            };
            tokio::select! {
                _ = steps.changed() => {}
                () = work => {}
            }
        }
    }

    async fn take_step(&mut self, step: Step) -> Result<(), String> {
        match step {
            Step::Preparing => {
                let newest_key = |order: &Option<VmOrder>| order.as_ref()?.memory_keys.last().cloned();
                let order = self.orders.wait_for(|order| newest_key(order).is_some()).await.map(|order| order.clone());
                let key = order.ok().and_then(|order| newest_key(&order)).ok_or("its host is shutting down")?;
                self.ask_keeper(&Request::Prepare { key }).await
            }
            Step::Unplugging => self.ask_keeper(&Request::UnplugCards).await,
            Step::Saving => {
                let cards = self.cards.clone();
                let vm_id = self.vm_id.clone();
                // A task of its own does this, so that the keeper's exit cannot cut a change to the cards short.
                let release = tokio::spawn(async move { cards.release(&vm_id).await });
                self.ask_keeper(&Request::Save).await?;
                release.await.map_err(|error| error.to_string())
            }
            Step::None | Step::Freezing | Step::Refused | Step::Failed => std::future::pending().await,
        }
    }

    /// Repeats the request until the keeper answers. The supervisor itself notices a keeper that has exited.
    async fn ask_keeper(&self, request: &Request) -> Result<(), String> {
        loop {
            match requests::send(self.dir, SOCKET, request).await {
                Ok(answer) => return answer,
                Err(_) => tokio::time::sleep(Duration::from_millis(200)).await,
            }
        }
    }
}
