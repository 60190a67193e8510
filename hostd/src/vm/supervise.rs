//! Watches over a running keeper until it exits: readiness, the spot notice, the power button and the deadlines.

use std::time::Duration;

use gpucloud_agent::{Notice, Settings};
use gpucloud_api::link::vm_order::Goal;
use gpucloud_api::link::vm_report::{Phase, Vmm};
use gpucloud_api::link::{VmOrder, VmReport};
use gpucloud_api::v1::vm::OnPreempt;
use gpucloud_common::hash::sha256;
use gpucloud_common::units::format_duration;
use rustix::process::Signal;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::alarm::{Alarm, Idleness};
use super::deadlines::{RunClock, flush_window_ms, set_deadlines};
use super::volumes::{self, VolumeReconciler, VolumeStatus};
use super::{RunOutcome, SHUT_DOWN, VmTask, agent, boot_deadline, handle};
use crate::bounded_log;
use crate::data_dir::VMM_LOG;
use crate::process::{Exit, Process};
use crate::records::ActiveRun;

/// A guest that is still booting does not hear the button.
pub(super) const PRESS_INTERVAL: Duration = Duration::from_secs(2);
/// However often a guest reports, it is heard this often.
const READING_INTERVAL: Duration = Duration::from_secs(2);
/// What a guest says goes into the controllers' log. After this many changes since its last order, it is heard seldom.
const MAX_UNTHROTTLED_UPDATES: u32 = 32;
const THROTTLED_UPDATE_INTERVAL: Duration = Duration::from_secs(30);
/// Closing a card resets it, which may take 65 s for each.
pub(super) const EXIT_TIMEOUT: Duration = Duration::from_secs(600);

async fn next_word(
    guest_status: &mut watch::Receiver<agent::GuestStatus>,
    volumes: &mut watch::Receiver<VolumeStatus>,
    words: &mut u32,
) {
    if *words >= MAX_UNTHROTTLED_UPDATES {
        sleep(THROTTLED_UPDATE_INTERVAL).await;
    }
    tokio::select! {
        _ = guest_status.changed() => {}
        _ = volumes.changed() => {}
    }
    *words = words.saturating_add(1);
}

impl VmTask {
    pub(super) async fn supervise(&mut self, process: Process) -> RunOutcome {
        let dir = self.dir.clone();
        let guest_status = self.guest_status.clone();
        let host = self.host.clone();
        let (settings, wanted) = watch::channel(None);
        let (press_at, mut pressing) = watch::channel(None);
        let (may_pull, pulling) = watch::channel(false);
        let readings = watch::Sender::<agent::Readings>::default();
        let alarms = watch::Sender::<[Alarm; 2]>::default();
        let orders = self.orders.clone();
        let mut user_activity = self.user_activity.subscribe();
        let gpu_ids = self.record.active.iter().flat_map(|active| active.gpu_ids.clone()).collect::<Vec<_>>();
        let user = self.record.active.as_ref().and_then(|active| active.user);
        let volumes = watch::Sender::default();
        let tender = VolumeReconciler {
            data_dir: &host.data_dir,
            dir: &dir,
            user,
            orders: self.orders.clone(),
            guest_status: guest_status.subscribe(),
        };
        // These wait on the guest, so they run beside the deadlines and cannot delay them.
        let errands = async {
            let press = async {
                loop {
                    let at = *pressing.borrow_and_update();
                    tokio::select! {
                        _ = pressing.changed() => {}
                        () = RunClock::until(at) => {
                            process.signal(Signal::WINCH);
                            sleep(PRESS_INTERVAL).await;
                        }
                    }
                }
            };
            let listen = async {
                let mut idleness = Idleness::default();
                loop {
                    sleep(READING_INTERVAL).await;
                    let (readings, pulse) = readings.borrow().clone();
                    let now = std::time::Instant::now();
                    let of_cards = || gpu_ids.iter().zip(&readings);
                    of_cards().for_each(|(id, reading)| host.cards.set_guest_reading(id, reading.clone()));
                    let hottest_c = of_cards().filter_map(|(_, reading)| reading.temperature_c).max();
                    idleness.hear(pulse, &readings, gpu_ids.len(), now);
                    if user_activity.borrow_and_update().has_changed() {
                        idleness.reset();
                    }
                    let timeout_s =
                        orders.borrow().as_ref().map(|order| order.idle_timeout_s).filter(|seconds| *seconds > 0);
                    let [heat, idle] = alarms.borrow().clone();
                    let next = [
                        heat.after_heat(hottest_c, host.rules.max_gpu_temperature_c, now),
                        idleness.alarm(idle, timeout_s.map(|seconds| Duration::from_secs(seconds.into())), now),
                    ];
                    alarms.send_if_modified(|alarms| std::mem::replace(alarms, next) != *alarms);
                }
            };
            tokio::join!(
                agent::keep_in_sync(&dir, wanted, pulling, &guest_status, &readings),
                press,
                listen,
                tender.run(&volumes)
            )
        };
        self.live.send_replace(self.record.active.clone());
        let ending = tokio::select! {
            ending = self.follow(&process, &settings, &press_at, &may_pull, alarms.subscribe(), volumes.subscribe()) => ending,
            _ = errands => unreachable!("the errands never end"),
        };
        self.live.send_replace(None);
        self.guest_status.send_replace(agent::GuestStatus::default());
        // systemd may reach the VMM before it reaches the daemon.
        let was_unasked = self.record.active.as_ref().is_some_and(|active| active.kill_at_ms == 0);
        if was_unasked && crate::is_shutting_down().await { RunOutcome::interrupted(SHUT_DOWN) } else { ending }
    }

    async fn follow(
        &mut self,
        process: &Process,
        settings: &watch::Sender<Option<Settings>>,
        press_at: &watch::Sender<Option<Duration>>,
        may_pull: &watch::Sender<bool>,
        mut alarms: watch::Receiver<[Alarm; 2]>,
        mut volumes: watch::Receiver<VolumeStatus>,
    ) -> RunOutcome {
        let started = Instant::now();
        let mut words = 0;
        let mut guest_status = self.guest_status.subscribe();
        let mut cards = self.host.cards.changes();
        let mut active = self.record.active.clone().unwrap_or_default();
        let host = self.host.clone();
        let dir = self.dir.clone();
        let at_first = active.clone();
        let mut greeting = Box::pin(handle::wait_for_ssh_banner(&host, &dir, &at_first));
        let is_imported = self.record.image.as_ref().is_some_and(|image| image.is_imported());
        let mut has_booted = false;
        loop {
            let order = self.orders.borrow_and_update().clone();
            let guest = guest_status.borrow_and_update().clone();
            let progress = volumes.borrow_and_update().clone();
            if !active.ready && guest.ready && order.as_ref().is_none_or(|order| progress.covers(order)) {
                tracing::info!(vm = %self.id, "running");
                active.ready = true;
            }
            // Its owner can log in and see what is wrong with the driver.
            has_booted |= active.ready || !guest.driver_error.is_empty();
            active.unmanaged &= !guest.has_spoken;
            active.exit_code = active.exit_code.or(guest.exit_code);
            may_pull.send_if_modified(|may| std::mem::replace(may, active.ready && active.has_job) != *may);
            let has_storage = self.has_storage();
            let clock = RunClock::of(&active);
            if let Some(order) = &order {
                set_deadlines(&mut active, self.record.run, order, has_storage, clock.now_ms());
            }
            let raised = alarms.borrow_and_update().clone();
            if let [Alarm::Stop { reason }, _] | [_, Alarm::Stop { reason }] = &raised {
                let stop = VmOrder { goal: Goal::Stop.into(), ..VmOrder::default() };
                set_deadlines(&mut active, self.record.run, &stop, has_storage, clock.now_ms());
                active.stop_reason = reason.clone();
            }
            clock.pin(&mut active);
            let ssh_keys = order.as_ref().map(|order| handle::ssh_keys_for(&active, order)).unwrap_or_default();
            if order.as_ref().is_some_and(|order| order.sizes.is_some() && !(order.adds_no_ssh_keys && active.ready)) {
                active.ssh_key_digests = ssh_keys.iter().map(|key| sha256(key.as_bytes())).collect();
            }
            if self.record.active.as_ref() != Some(&active) {
                self.record.active = Some(active.clone());
                self.save().await;
                self.live.send_replace(Some(active.clone()));
            }
            if let Some(order) = &order {
                let deletes = order.on_preempt() == OnPreempt::Delete;
                let notice = Notice { deadline_unix_s: active.notice_deadline_ms / 1000, deletes };
                let mut warnings = self.host.cards.warnings_for(&self.id);
                warnings.extend(
                    raised
                        .iter()
                        .map(Alarm::warning)
                        .chain([&*order.cause])
                        .filter(|it| !it.is_empty())
                        .map(String::from),
                );
                let notice = (active.notice_deadline_ms != 0).then_some(notice);
                let volumes = progress.for_guest;
                let wants_pulse = order.idle_timeout_s > 0;
                let wanted = agent::with_revision(Settings {
                    ssh_keys,
                    notice,
                    warnings,
                    volumes,
                    wants_pulse,
                    ..Settings::default()
                });
                // An order without sizes is a bare goal, and says nothing about keys.
                settings.send_replace(Some(wanted).filter(|_| order.sizes.is_some()));
            }
            press_at.send_if_modified(|at| std::mem::replace(at, clock.uptime_at(active.press_power_at_ms)) != *at);
            let (phase, driver_error) =
                if active.ready { (Phase::Running, String::new()) } else { (Phase::Starting, guest.driver_error) };
            let reason = if active.ready { "" } else { "booting" };
            let errors = progress.outcomes.iter().map(|outcome| outcome.error.as_str());
            let warnings = raised
                .iter()
                .map(Alarm::warning)
                .chain([&*guest.share_error, &guest.user_data_error, &guest.cluster_error])
                .chain(errors);
            let warning = warnings.filter(|text| !text.is_empty()).collect::<Vec<_>>().join("; ");
            let lan_address = guest.lan_address.map(|address| address.to_string()).unwrap_or_default();
            self.host.reports.send_vm(VmReport {
                warning,
                lan_address,
                volumes: progress.outcomes,
                driver_error,
                unmanaged: active.unmanaged,
                exit_code: active.exit_code,
                vmm: Vmm::Started.into(),
                ..self.report(self.record.run, phase, reason)
            });

            let memory_mib = order.and_then(|order| order.sizes).map_or(0, |sizes| sizes.memory_mib);
            let real_gpus = if active.bars_mib > 0 { active.gpu_ids.len() } else { 0 };
            let boot_time = boot_deadline(self.host.rules.boot_timeout, memory_mib, real_gpus, active.bars_mib);
            let may_lack_agent = is_imported && !has_booted && !guest.has_spoken;
            let must_flush = has_storage && guest.has_spoken;
            let (flush_at_ms, flush_by_ms) = flush_window_ms(&active);
            let forced = tokio::select! {
                // cloud-init starts the agent well before sshd. Without either, there is still the console.
                _ = tokio::time::timeout_at(started + boot_time, &mut greeting), if may_lack_agent => {
                    let is_alone = !self.guest_status.borrow().has_spoken;
                    active.ready = is_alone;
                    active.unmanaged = is_alone;
                    continue;
                }
                exit = process.exit() => return self.explain(exit, &active),
                Ok(()) = self.orders.changed() => {
                    words = 0;
                    continue;
                }
                Ok(()) = alarms.changed() => continue,
                Ok(()) = cards.changed() => continue,
                () = next_word(&mut guest_status, &mut volumes, &mut words) => continue,
                () = RunClock::until(clock.uptime_at(if must_flush { flush_at_ms } else { active.kill_at_ms })) => match active.press_power_at_ms < active.kill_at_ms {
                    _ if !active.stop_reason.is_empty() => RunOutcome::stopped(&active.stop_reason),
                    true => RunOutcome::stopped("the guest had not shut down by the deadline and was killed"),
                    false => RunOutcome::stopped(""),
                },
                () = tokio::time::sleep_until(started + boot_time), if !has_booted && !may_lack_agent => {
                    RunOutcome::failed(format!("the guest did not come up within {}", format_duration(boot_time)))
                }
            };
            if must_flush && flush_at_ms != 0 {
                settings.send_replace(Some(agent::with_revision(Settings { flush: true, ..Settings::default() })));
                tokio::select! {
                    _ = guest_status.wait_for(|guest| guest.is_flushed) => {}
                    () = RunClock::until(clock.uptime_at(flush_by_ms)) => tracing::warn!(vm = %self.id, "the guest has not flushed its volumes and shares in time"),
                    exit = process.exit() => return self.explain(exit, &active),
                }
            }
            process.signal(Signal::TERM);
            self.report_exit(self.record.run);
            if tokio::time::timeout(EXIT_TIMEOUT, process.exit()).await.is_err() {
                self.host.cards.quarantine_cards_of(&self.id, "its VMM hangs in the kernel; reboot the host").await;
                process.exit().await;
            }
            return forced;
        }
    }

    /// Whether the guest can write to a volume or a share.
    fn has_storage(&self) -> bool {
        let mut shares = self.record.order.iter().flat_map(|order| &order.shares);
        shares.any(|share| !share.read_only) || volumes::has_any(&self.dir)
    }

    fn explain(&self, exit: Exit, active: &ActiveRun) -> RunOutcome {
        let said = bounded_log::tail(&self.dir.file(VMM_LOG));
        let with_log = |what: &str| if said.is_empty() { what.to_owned() } else { format!("{what}: {said}") };
        match exit {
            _ if active.kill_at_ms != 0 => RunOutcome::stopped(&active.stop_reason),
            Exit::Crashed => RunOutcome::failed(with_log("its VMM failed or was killed")),
            _ if !active.ready => RunOutcome::failed(with_log("the guest went off before it was ready")),
            Exit::Clean => RunOutcome::stopped("the guest powered off"),
            Exit::Unknown => RunOutcome::stopped("the guest powered off, or its VMM was ended"),
        }
    }
}
