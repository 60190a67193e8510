//! One task for each VM, and the only writer of its directory.
//!
//! ```text
//!        order: RUN, a new run            keeper spawned        it exits
//! idle ─────────────────────────► launch ────────────► supervise ─────────► release ─► idle
//!   │                               └─── fails, or the order changes ─────────▲
//!   └─ order: DELETE ─► gone
//! ```
//!
//! The record says what a run takes before it takes it. After a crash the task resumes at supervise if the keeper
//! lives, and at release if not.

pub mod agent;
mod alarm;
mod damaged;
mod deadlines;
mod handle;
mod handover;
pub mod job_log;
mod launch;
mod scrub;
mod seed;
mod supervise;
mod volumes;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use gpucloud_api::link::vm_order::Goal;
use gpucloud_api::link::vm_report::{Phase, Vmm};
use gpucloud_api::link::{VmOrder, VmReport};
use gpucloud_common::files::if_present;
use gpucloud_common::ids::VmId;
use gpucloud_common::units::GIB;
use tokio::sync::watch;

pub use self::damaged::{RecordOrDamage, load_record};
pub use self::handle::VmHandle;
pub use self::scrub::ScrubVms;
use crate::command::blocking;
use crate::data_dir::{CONSOLE_LOG, DataDir, POWERED_OFF_FILE, VmDir};
use crate::gpu::cards::Cards;
use crate::images::ImageStore;
use crate::images::intake::ImageIntake;
use crate::net::Networks;
use crate::process::Process;
use crate::records::{ActiveRun, VmRecord, boot_id};
use crate::reports::Reports;
use crate::vmm::{self, VmmKind, cgroup};
use crate::{Platform, Rules, bounded_log};

const SHUT_DOWN: &str = "its host was shut down";
const DELETE_RETRY: Duration = Duration::from_secs(10);

/// How long a guest may take to come up. `timeout` is the operator's, for a small guest without GPUs.
///
/// With a real GPU, all of the guest's memory is pinned before it starts, at about 4 GiB a second. Older kernels enter
/// a BAR into the IOMMU page by page, several times in one boot. The driver then starts the cards one after another.
fn boot_deadline(timeout: Duration, memory_mib: u32, real_gpus: usize, bars_mib: u64) -> Duration {
    const PER_GIB: Duration = Duration::from_secs(1);
    const PER_GPU: Duration = Duration::from_secs(20);
    timeout + PER_GIB * (memory_mib / GIB + (bars_mib >> 10) as u32) + PER_GPU * real_gpus as u32
}

/// What all of a host's VMs share.
pub struct HostServices {
    pub data_dir: DataDir,
    pub images: Arc<ImageStore>,
    pub platform: Platform,
    pub rules: Rules,
    pub networks: Networks,
    pub cards: Arc<Cards>,
    /// Each run as it began, for the users and the hugepages that are taken.
    pub runs: Mutex<HashMap<VmId, ActiveRun>>,
    pub reports: Reports,
}

impl HostServices {
    pub fn intake(&self) -> ImageIntake {
        ImageIntake { data_dir: self.data_dir.clone(), has_jails: self.platform.has_jails }
    }
}

pub struct VmTask {
    id: VmId,
    dir: VmDir,
    host: Arc<HostServices>,
    record: VmRecord,
    /// Why its record could not be read, if it could not.
    damage: Option<String>,
    adopted: Option<Process>,
    /// `None` until the controller has been heard from.
    orders: watch::Receiver<Option<VmOrder>>,
    /// The run that can be reached now.
    live: watch::Sender<Option<ActiveRun>>,
    guest_status: watch::Sender<agent::GuestStatus>,
    /// Touched by each SSH connection and console, which may be over before its guest next reports.
    user_activity: watch::Sender<()>,
}

/// How a run ended.
struct RunOutcome {
    phase: Phase,
    reason: String,
    /// Its host went down under it, so the controller may start it again.
    interrupted: bool,
}

impl RunOutcome {
    fn stopped(reason: &str) -> Self {
        Self { phase: Phase::Stopped, reason: reason.to_owned(), interrupted: false }
    }

    fn interrupted(reason: &str) -> Self {
        Self { interrupted: true, ..Self::stopped(reason) }
    }

    fn failed(reason: String) -> Self {
        Self { phase: Phase::Failed, reason, interrupted: false }
    }
}

impl VmTask {
    pub fn new(host: &Arc<HostServices>, id: VmId) -> (Self, VmHandle) {
        let (order_sender, orders) = watch::channel(None);
        let vm = Self {
            dir: host.data_dir.vm_dir(&id),
            id,
            host: host.clone(),
            record: VmRecord::default(),
            damage: None,
            adopted: None,
            orders,
            live: watch::Sender::default(),
            guest_status: watch::Sender::default(),
            user_activity: watch::Sender::default(),
        };
        let handle = VmHandle::new(&vm, order_sender);
        (vm, handle)
    }

    /// Takes charge of what the VM's record holds. All VMs must be recovered before any runs.
    pub async fn recover(&mut self, record: RecordOrDamage) -> Result<()> {
        match record {
            Ok(record) => self.record = record,
            Err(cause) => {
                self.damage = Some(cause);
                self.adopted = Process::adopt(&self.dir)?;
            }
        }
        let Some(active) = &self.record.active else { return Ok(()) };
        self.host.runs.lock().unwrap().insert(self.id.clone(), active.clone());
        self.adopted = Process::adopt(&self.dir)?;
        if let Some(process) = &self.adopted {
            self.host.networks.adopt(&self.id, active, process.pid()).await;
        }
        Ok(())
    }

    /// For one that is new, or has come from another host.
    pub async fn load_and_run(mut self) {
        match load_record(&self.dir) {
            Ok(Ok(record)) => self.record = record,
            Ok(Err(cause)) => self.damage = Some(cause),
            failed => return self.warn_if_failed("take charge of it", failed.map(drop)),
        }
        self.run().await;
    }

    /// Follows orders until the VM is deleted.
    pub async fn run(mut self) {
        if let Some(cause) = self.damage.take() {
            return self.run_damaged(cause).await;
        }
        self.finish_recovered_run().await;
        loop {
            let order = self.orders.borrow_and_update().clone();
            if !order.as_ref().is_some_and(|order| self.is_new_run(order)) {
                // It may have kept its cards for a reboot that has been called off since.
                self.host.cards.release(&self.id).await;
            }
            match order {
                Some(order) if order.goal() == Goal::Delete => return self.delete(order.run).await,
                Some(order) if self.is_new_run(&order) => {
                    let ending = match self.launch(&order).await {
                        Ok(Some(process)) => self.supervise(process).await,
                        Ok(None) => RunOutcome::stopped(""),
                        Err(error) => RunOutcome::failed(format!("{error:#}")),
                    };
                    self.release(order.run, ending).await;
                    continue;
                }
                Some(order) => {
                    let ending = self.record.ending.clone().filter(|ending| ending.run == order.run);
                    let ending = ending.unwrap_or_else(|| self.report(order.run, Phase::Stopped, ""));
                    self.host.reports.send_vm(VmReport { written_disk_mib: self.dir.written_mib().ok(), ..ending });
                }
                // It may be an orphan, which never gets an order.
                None => self.record.ending.clone().into_iter().for_each(|ending| self.host.reports.send_vm(ending)),
            }
            if self.orders.changed().await.is_err() {
                return;
            }
        }
    }

    fn is_new_run(&self, order: &VmOrder) -> bool {
        order.goal() == Goal::Run && order.run > self.record.run
    }

    /// Whether it is to run again at once on the cards that it has, which then need no scrub.
    fn is_rebooting(&self, ended_run: u64) -> bool {
        let cards = self.record.order.as_ref().map(|order| &order.gpu_addresses);
        let is_reboot =
            |next: &VmOrder| next.goal() == Goal::Run && next.run > ended_run && Some(&next.gpu_addresses) == cards;
        self.orders.borrow().as_ref().is_some_and(is_reboot)
    }

    /// Shuts the guest down without a controller. Returns whether it was running.
    pub async fn shut_down(mut self, handle: VmHandle) -> bool {
        if self.damage.is_some() {
            let was_running = self.stop_damaged().await;
            self.host.cards.release(&self.id).await;
            return was_running;
        }
        let was_running = self.adopted.is_some();
        if let Some(active) = self.record.active.as_mut().filter(|active| was_running && active.kill_at_ms == 0) {
            active.interrupted = true;
            active.stop_reason = SHUT_DOWN.to_owned();
        }
        handle.send_order(VmOrder { run: self.record.run, goal: Goal::Stop.into(), ..VmOrder::default() });
        self.finish_recovered_run().await;
        was_running
    }

    async fn finish_recovered_run(&mut self) {
        let Some(active) = &self.record.active else { return };
        let run = self.record.run;
        let (run, ending) = match self.adopted.take() {
            Some(process) => (run, self.supervise(process).await),
            None if active.kill_at_ms != 0 => (run, RunOutcome::stopped(&active.stop_reason)),
            None if !["", &boot_id()].contains(&active.boot_id.as_str()) => {
                (run, RunOutcome::interrupted("its host restarted or lost power"))
            }
            None if self.dir.file(POWERED_OFF_FILE).exists() => (run, RunOutcome::stopped("the guest powered off")),
            None if Process::was_spawned(&self.dir) => {
                (run, RunOutcome::interrupted("it went off while its host was down"))
            }
            // The daemon died before it spawned the keeper, so that run is still to come.
            None => (run.saturating_sub(1), RunOutcome::stopped("")),
        };
        self.release(run, ending).await;
    }

    /// Gives back all that the run took. Only after this does the controller hear that it has ended.
    async fn release(&mut self, run: u64, ending: RunOutcome) {
        let interrupted = ending.interrupted || self.record.active.as_ref().is_some_and(|active| active.interrupted);
        let exit_code = self.record.active.as_ref().and_then(|active| active.exit_code);
        let active = self.record.active.take();
        if let Some(active) = &active {
            self.report_exit(run);
            let id = self.id.to_string();
            let kind = VmmKind::named(&active.vmm);
            // A keeper that was killed could not do this.
            let ended = blocking(move || vmm::clean_up(kind, &id).and(Ok(cgroup::remove(&id)?))).await;
            self.warn_if_failed("clean up after its VMM", ended);
            active.gpu_ids.iter().for_each(|id| self.host.cards.set_guest_reading(id, Default::default()));
            tracing::info!(vm = %self.id, "exited");
        }
        if !self.is_rebooting(run) {
            self.host.cards.release(&self.id).await;
        }
        if let Some(active) = &active {
            self.warn_if_failed("clean up its network", self.host.networks.detach(&self.id, active).await);
        }
        self.warn_if_failed("let go of its volumes", volumes::unlink_all(&self.dir));
        // It holds the run's secrets, and a copy of any working directory.
        if_present(std::fs::remove_file(self.dir.file(vmm::HANDOVER_DISK))).ok();
        self.host.runs.lock().unwrap().remove(&self.id);
        let mut report = VmReport { interrupted, exit_code, ..self.report(run, ending.phase, &ending.reason) };
        if ending.phase == Phase::Failed {
            tracing::warn!(vm = %self.id, "failed: {}", ending.reason);
            report.console_tail = bounded_log::tail(&self.dir.file(CONSOLE_LOG));
        } else {
            tracing::info!(vm = %self.id, "stopped");
        }
        self.record.run = run;
        self.record.ending = Some(report);
        self.save().await;
    }

    async fn delete(self, run: u64) {
        loop {
            let path = self.dir.path().to_owned();
            match blocking(move || Ok(if_present(std::fs::remove_dir_all(path))?)).await {
                Ok(_) => return self.host.reports.send_vm(self.report(run, Phase::Deleted, "")),
                failed => self.warn_if_failed("delete its disk", failed.map(drop)),
            }
            tokio::time::sleep(DELETE_RETRY).await;
        }
    }

    fn report(&self, run: u64, phase: Phase, reason: &str) -> VmReport {
        VmReport {
            id: self.id.to_string(),
            run,
            phase: phase.into(),
            reason: reason.to_owned(),
            ssh_host_key: handover::public_host_key(&self.dir),
            image_digest: self.record.image.as_ref().map(|image| image.root.clone()).unwrap_or_default(),
            ..VmReport::default()
        }
    }

    /// It stops the meter, which must not run while the GPUs are cleaned.
    fn report_exit(&self, run: u64) {
        self.host.reports.send_vm(VmReport { vmm: Vmm::Exited.into(), ..self.report(run, Phase::Unspecified, "") });
    }

    /// For changes that must take effect even if the disk is full. A crash would then only repeat some work.
    async fn save(&self) {
        self.warn_if_failed("save its record", self.record.save(&self.dir).await);
    }

    fn warn_if_failed(&self, doing: &str, result: Result<()>) {
        if let Err(error) = result {
            tracing::warn!(vm = %self.id, "cannot {doing}: {error:#}");
        }
    }
}
