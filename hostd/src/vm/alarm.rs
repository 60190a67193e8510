//! Decides when the host warns a guest and then stops it: when a GPU is too hot, and when nobody uses the VM.
//!
//! The host judges idleness, and not a controller. The readings then stay out of the controllers' log, and an idle
//! timeout still holds while the controllers are down.

use std::time::{Duration, Instant};

use gpucloud_agent::{ActivitySample, GpuReading};
use gpucloud_common::units::format_duration;

/// The time from a warning about heat to the stop.
const GRACE: Duration = Duration::from_secs(60);
const MAX_IDLE_GRACE: Duration = Duration::from_secs(600);
/// A guest that has not reported for this long counts as busy.
const MAX_SILENCE: Duration = Duration::from_secs(40);

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Alarm {
    #[default]
    Fine,
    /// A warning about heat stays for the whole grace period, so that a guest cannot make it flap.
    Warned {
        since: Instant,
        warning: String,
    },
    Stop {
        reason: String,
    },
}

impl Alarm {
    /// Returns the next state of the heat alarm, given the temperature of the VM's hottest GPU.
    pub fn after_heat(self, hottest_c: Option<u32>, limit_c: Option<u32>, now: Instant) -> Self {
        let over = hottest_c.zip(limit_c).filter(|(hottest, limit)| hottest >= limit);
        let too_hot =
            over.map(|(hottest, limit)| format!("a GPU is at {hottest} C, and its host's limit is {limit} C"));
        match (self, too_hot) {
            (Self::Fine, Some(cause)) => {
                let warning = format!("{cause}; the VM is stopped if that still holds in {} s", GRACE.as_secs());
                Self::Warned { since: now, warning }
            }
            (Self::Warned { since, .. }, too_hot) if now - since >= GRACE => {
                too_hot.map_or(Self::Fine, |cause| Self::Stop { reason: format!("stopped because {cause}") })
            }
            (unchanged, _) => unchanged,
        }
    }

    pub fn stop_reason(&self) -> Option<&str> {
        if let Self::Stop { reason } = self { Some(reason) } else { None }
    }

    pub fn warning(&self) -> &str {
        match self {
            Self::Fine => "",
            Self::Warned { warning: text, .. } | Self::Stop { reason: text } => text,
        }
    }
}

/// Tracks how long a guest is known to have been idle.
#[derive(Default)]
pub struct Idleness {
    /// The last pulse, and when it came. A *pulse* is the agent's periodic report of SSH activity and other work.
    last: Option<(ActivitySample, Instant)>,
    /// When the current unbroken series of idle pulses began.
    since: Option<Instant>,
}

impl Idleness {
    pub fn reset(&mut self) {
        self.since = None;
    }

    /// Takes in the guest's latest pulse and readings. `gpus` is the number of GPUs that the VM has.
    pub fn observe(&mut self, pulse: Option<ActivitySample>, readings: &[GpuReading], gpus: usize, now: Instant) {
        match (pulse, self.last) {
            (Some(pulse), last) if last.is_none_or(|(known, _)| known.count != pulse.count) => {
                let is_unused = readings.len() >= gpus && readings.iter().all(|gpu| gpu.utilization_percent == Some(0));
                let is_idle = is_unused && !pulse.has_ssh_activity && !pulse.has_workload;
                self.since = if is_idle { self.since.or(Some(now)) } else { None };
                self.last = Some((pulse, now));
            }
            (Some(_), Some((_, last_pulse_at))) if now - last_pulse_at < MAX_SILENCE => {}
            _ => self.reset(),
        }
    }

    /// Returns the next state of the idle alarm.
    pub fn alarm(&self, before: Alarm, timeout: Option<Duration>, suspends: bool, now: Instant) -> Alarm {
        let Some(((since, timeout), (_, last_pulse_at))) = self.since.zip(timeout).zip(self.last) else {
            return if matches!(before, Alarm::Stop { .. }) { before } else { Alarm::Fine };
        };
        let grace = MAX_IDLE_GRACE.min(timeout / 2);
        let limit = format_duration(timeout);
        match before {
            Alarm::Stop { .. } => before,
            _ if now - since < timeout - grace => Alarm::Fine,
            Alarm::Fine => {
                let verb = if suspends { "suspended" } else { "stopped" };
                let warning = format!(
                    "no GPU use or SSH activity, and no other work; with its idle timeout of {limit} the VM is {verb} in {}",
                    format_duration(grace)
                );
                Alarm::Warned { since: now, warning }
            }
            // Stop only on a pulse from after the grace period, so that a user's reaction to the warning is never
            // missed.
            Alarm::Warned { since: warned, .. } if last_pulse_at >= warned + grace => {
                Alarm::Stop { reason: format!("stopped because it was idle for {limit}") }
            }
            Alarm::Warned { .. } => before,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `story` has one letter for each 10 s: idle, GPU use, SSH, other work, a GPU without a reading, or no report.
    /// Returns the first letter of the alarm's state after each step.
    fn alarms(story: &str) -> String {
        let start = Instant::now();
        let mut idleness = Idleness::default();
        let mut alarm = Alarm::Fine;
        let mut pulse = None;
        let step = |(count, letter): (u64, char)| {
            let now = start + Duration::from_secs(10 * count);
            let has_ssh_activity = letter == 's';
            pulse = if letter == '-' {
                pulse
            } else {
                Some(ActivitySample { count, has_ssh_activity, has_workload: letter == 'w' })
            };
            let utilization_percent = (letter != '?').then_some(u32::from(letter == 'g'));
            idleness.observe(pulse, &[GpuReading { utilization_percent, ..GpuReading::default() }], 1, now);
            alarm = idleness.alarm(alarm.clone(), Some(Duration::from_secs(40)), false, now);
            format!("{alarm:?}").remove(0)
        };
        (0..).zip(story.chars()).map(step).collect()
    }

    #[test]
    fn an_idle_vm_is_warned_first_and_missing_data_counts_as_busy() {
        assert_eq!(alarms("iiiiig"), "FFWWSS");
        assert_eq!(alarms("iiisiiigii"), "FFWFFFWFFF");
        assert_eq!(alarms("wwwwwiiiw"), "FFFFFFFWF");
        assert_eq!(alarms("????????"), "FFFFFFFF");
        assert_eq!(alarms("ii------"), "FFWWWFFF");
    }

    #[test]
    fn a_vm_is_stopped_only_if_it_is_still_hot_after_its_warning() {
        let start = Instant::now();
        let after = |readings: &[(u64, u32)], limit| {
            let next =
                |heat: Alarm, (s, c): &(u64, u32)| heat.after_heat(Some(*c), limit, start + Duration::from_secs(*s));
            readings.iter().fold(Alarm::Fine, next)
        };
        assert_eq!(after(&[(0, 120), (99, 120)], None), Alarm::Fine);
        assert!(matches!(after(&[(0, 90), (30, 50), (59, 95)], Some(90)), Alarm::Warned { .. }));
        assert_eq!(after(&[(0, 90), (60, 89)], Some(90)), Alarm::Fine);
        assert!(matches!(after(&[(0, 90), (60, 90), (61, 20)], Some(90)), Alarm::Stop { .. }));
    }
}
