//! The thread that freezes and thaws the guest as the host orders, and in between says whether it could.

use std::process::{Command, Stdio};
use std::sync::mpsc::Receiver;
use std::time::Duration;
use std::{io, thread};

use gpucloud_agent::{BootConfig, Driver, FreezeAnswer, SuspendStatus};

use super::reporter::Reporter;
use crate::suspend::{self, Frozen, Proof};
use crate::tools::to_error_line;
use crate::{cdi, hooks, warn_if_failed};

const SUSPEND_HOOKS: &str = "/etc/gpucloud/suspend.d";
const RESUME_HOOKS: &str = "/etc/gpucloud/resume.d";
const MAX_HOOK_TIME: &str = "60s";
const INSPECT_INTERVAL: Duration = Duration::from_secs(10);
/// A frozen guest repeats its status this often. After a resume, only a write shows that a vsock connection is dead.
const FROZEN_INTERVAL: Duration = Duration::from_millis(250);
const THAW_PAUSE: Duration = Duration::from_secs(3);

/// The part of the host's settings that concerns this thread.
#[derive(Clone, Copy)]
pub struct FreezeOrder {
    pub freeze: Option<i64>,
    pub is_resuming: bool,
}

pub struct Suspender<'a> {
    boot: &'a BootConfig,
    reporter: &'a Reporter,
    freeze_orders: Receiver<FreezeOrder>,
    order: Option<FreezeOrder>,
    proof: Option<Proof>,
}

impl<'a> Suspender<'a> {
    /// Finishes any freeze that an earlier agent left, and then tests the driver if that has yet to be done.
    pub fn start(boot: &'a BootConfig, reporter: &'a Reporter, freeze_orders: Receiver<FreezeOrder>) -> Self {
        let mut suspender = Self { boot, reporter, freeze_orders, order: None, proof: None };
        if let Some(frozen) = Frozen::load() {
            suspender.stay_frozen(&frozen);
            suspender.thaw(frozen);
        }
        if boot.may_suspend {
            suspender.proof = Proof::find_or_make(&boot.gpus);
        }
        suspender
    }

    /// Never returns.
    pub fn run(mut self) {
        let mut answered = None;
        loop {
            match self.order.and_then(|order| order.freeze) {
                Some(attempt) if answered != Some(attempt) => {
                    answered = Some(attempt);
                    self.follow_attempt(attempt);
                }
                _ if self.receive_order(INSPECT_INTERVAL) => {}
                _ => self.report_obstacle(),
            }
        }
    }

    /// Waits for the host's next order, and returns whether one has come.
    fn receive_order(&mut self, timeout: Duration) -> bool {
        let Ok(first) = self.freeze_orders.recv_timeout(timeout) else { return false };
        self.order = Some(self.freeze_orders.try_iter().last().unwrap_or(first));
        true
    }

    fn report(&self, change: impl FnOnce(&mut SuspendStatus)) {
        self.reporter.report(|status| change(status.suspend.get_or_insert_default()));
    }

    pub fn report_obstacle(&self) {
        let _access = suspend::wait_for_gpu_access();
        let inspection = if self.boot.may_suspend { suspend::inspect(self.proof.as_ref()) } else { Ok(0) };
        self.report(|status| {
            status.video_mib = *inspection.as_ref().unwrap_or(&0);
            status.obstacle = inspection.err().map(|error| to_error_line(&error.to_string())).unwrap_or_default();
        });
    }

    /// Returns once the guest runs again, whether or not it has been suspended meanwhile.
    fn follow_attempt(&mut self, attempt: i64) {
        // The hooks come before the last look for obstacles, since they may start or end processes.
        let mut prepared = run_hooks(SUSPEND_HOOKS);
        self.receive_order(Duration::ZERO);
        if self.order.is_some_and(|order| order.freeze != Some(attempt)) {
            prepared = Err(io::Error::other("the host has given up waiting for the hooks"));
        }
        let access = suspend::wait_for_gpu_access();
        let mut frozen = Frozen::new(attempt);
        match prepared.and_then(|()| suspend::inspect(self.proof.as_ref())).and_then(|_| frozen.freeze()) {
            Ok(()) => self.stay_frozen(&frozen),
            // The host hears first, so that the thaw takes nothing from a spot notice.
            Err(error) => {
                let refusal = Some(to_error_line(&error.to_string()));
                self.report(|status| status.answer = Some(FreezeAnswer { attempt, refusal }));
            }
        }
        self.thaw(frozen);
        drop(access);
        self.report_obstacle();
        self.reporter.report(|status| status.ready = true);
    }

    /// Tells the host that the guest is frozen, and waits until the host no longer orders that. The VM is saved and
    /// loaded in the middle of this wait.
    fn stay_frozen(&mut self, frozen: &Frozen) {
        while frozen.is_complete() && self.order.is_none_or(|order| order.freeze == Some(frozen.attempt)) {
            self.reporter.report(|status| {
                status.ready = false;
                status.suspend.get_or_insert_default().answer =
                    Some(FreezeAnswer { attempt: frozen.attempt, refusal: None });
            });
            self.receive_order(FROZEN_INTERVAL);
        }
    }

    /// It never gives up, so that the VM becomes ready once its owner has mended the cause or ended the process.
    fn thaw(&self, mut frozen: Frozen) {
        let expects_cards = self.order.is_some_and(|order| order.is_resuming);
        while let Err(error) = frozen.thaw(expects_cards) {
            let error = to_error_line(&format!("its frozen processes cannot get their GPUs back: {error}"));
            self.report(|status| status.obstacle.clone_from(&error));
            self.reporter.report(|status| status.driver_error = error);
            thread::sleep(THAW_PAUSE);
        }
        self.reporter.clear_driver_error();
        if expects_cards && self.boot.gpus.count > 0 && self.boot.gpus.driver == Some(Driver::Nvidia) {
            warn_if_failed("describe the new GPUs for containers", cdi::write(Driver::Nvidia));
        }
        warn_if_failed("run the hooks for a resume", run_hooks(RESUME_HOOKS));
    }
}

/// Runs the hooks one after another, until one fails.
fn run_hooks(directory: &str) -> io::Result<()> {
    for hook in hooks::list(directory) {
        let status =
            Command::new("timeout").args(["--signal=KILL", MAX_HOOK_TIME]).arg(&hook).stdin(Stdio::null()).status()?;
        if !status.success() {
            return Err(io::Error::other(format!("its hook {} ended with {status}", hook.display())));
        }
    }
    Ok(())
}
