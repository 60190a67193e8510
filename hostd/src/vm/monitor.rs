//! Loops that run beside a VM's supervisor: one presses the power button, and one watches the guest's readings.

use std::time::{Duration, Instant};

use gpucloud_api::link::VmOrder;
use rustix::process::Signal;
use tokio::sync::watch;
use tokio::time::sleep;

use super::HostServices;
use super::agent::Readings;
use super::alarm::{Alarm, Idleness};
use super::deadlines::RunClock;
use crate::process::Process;
use crate::records::suspension::Step;
use crate::watch_ext::send_if_changed;

/// The power button is pressed repeatedly, because a guest that is still booting does not notice it.
pub const PRESS_INTERVAL: Duration = Duration::from_secs(2);
/// The guest's readings are looked at this often, however often the guest sends them.
const READING_INTERVAL: Duration = Duration::from_secs(2);

/// The reasons for which the host itself may warn and then stop a VM.
#[derive(Clone, Default, PartialEq)]
pub struct Alarms {
    heat: Alarm,
    idle: Alarm,
}

impl Alarms {
    /// Returns why the VM must be stopped for its heat, if it must.
    pub fn heat_stop_reason(&self) -> Option<&str> {
        self.heat.stop_reason()
    }

    /// Returns why the VM must be stopped or suspended for being idle, if it must.
    pub fn idle_stop_reason(&self) -> Option<&str> {
        self.idle.stop_reason()
    }

    /// Returns each alarm's warning, which is empty if the alarm is not raised.
    pub fn warnings(&self) -> [&str; 2] {
        [self.heat.warning(), self.idle.warning()]
    }
}

/// Presses the power button again and again, from the machine's uptime `press_at` on. Never returns.
pub async fn press_power_button(keeper: &Process, mut press_at: watch::Receiver<Option<Duration>>) {
    loop {
        let uptime = *press_at.borrow_and_update();
        tokio::select! {
            _ = press_at.changed() => {}
            () = RunClock::until(uptime) => {
                keeper.signal(Signal::WINCH);
                sleep(PRESS_INTERVAL).await;
            }
        }
    }
}

/// Turns the guest's readings into the cards' health and into alarms.
pub struct ReadingsMonitor<'a> {
    pub host: &'a HostServices,
    /// The VM's GPUs, in the order of the guest's readings.
    pub gpu_ids: Vec<String>,
    pub readings: watch::Receiver<Readings>,
    pub orders: watch::Receiver<Option<VmOrder>>,
    pub user_activity: watch::Receiver<()>,
    /// The present attempt to suspend the VM, and its step.
    pub suspend_steps: watch::Receiver<(i64, Step)>,
}

impl ReadingsMonitor<'_> {
    /// Never returns.
    pub async fn run(mut self, alarms: &watch::Sender<Alarms>) {
        let mut idleness = Idleness::default();
        loop {
            sleep(READING_INTERVAL).await;
            // The cards may belong to another tenant by now.
            if self.suspend_steps.borrow().1.is_irreversible() {
                continue;
            }
            let (readings, pulse) = self.readings.borrow().clone();
            let now = Instant::now();
            let mut hottest_c = None;
            for (id, reading) in self.gpu_ids.iter().zip(&readings) {
                self.host.cards.set_guest_reading(id, reading.clone());
                hottest_c = hottest_c.max(reading.temperature_c);
            }
            idleness.observe(pulse, &readings, self.gpu_ids.len(), now);
            if self.user_activity.borrow_and_update().has_changed() {
                idleness.reset();
            }
            let before = alarms.borrow().clone();
            let next = Alarms {
                heat: before.heat.after_heat(hottest_c, self.host.rules.max_gpu_temperature_c, now),
                idle: idleness.alarm(before.idle, self.idle_timeout(), self.suspends_when_idle(), now),
            };
            send_if_changed(alarms, next);
        }
    }

    fn suspends_when_idle(&self) -> bool {
        self.orders.borrow().as_ref().is_some_and(|order| order.suspends_when_idle)
    }

    fn idle_timeout(&self) -> Option<Duration> {
        match self.orders.borrow().as_ref()?.idle_timeout_s {
            0 => None,
            seconds => Some(Duration::from_secs(seconds.into())),
        }
    }
}
