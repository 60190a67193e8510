//! Works out the deadlines of a run that has been told to end: when to press the power button, when to flush, and when
//! to kill the VMM.
//!
//! The host keeps these deadlines in the VM's record, so they hold without a controller. A deleted Kubernetes node gets
//! a spot notice for the same reason.

use std::time::Duration;

use gpucloud_api::link::VmOrder;
use gpucloud_api::link::vm_order::Goal;
use gpucloud_common::guest::{FLUSH_TIME_MS, STOP_GRACE_MS, shutdown_time};

use crate::records::ActiveRun;

/// A notice is never extended, so the flush must fit inside it. The flush gets the last sixth of the time between the
/// power button and the kill.
const FLUSH_PART_OF_SHUTDOWN: i64 = 6;

/// The clock by which a run's deadlines count.
///
/// It starts out as the wall clock, and from the first deadline on it follows the machine's uptime. A jump of the wall
/// clock therefore neither shortens nor extends a notice.
#[derive(Clone, Copy)]
pub struct RunClock {
    boot_time_ms: i64,
}

fn uptime() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Boottime).try_into().expect("an uptime is not negative")
}

impl RunClock {
    pub fn of(active: &ActiveRun) -> Self {
        match active.boot_time_ms {
            0 => Self { boot_time_ms: jiff::Timestamp::now().as_millisecond() - uptime().as_millis() as i64 },
            boot_time_ms => Self { boot_time_ms },
        }
    }

    /// Keeps this clock for the rest of the run, once the run or an attempt to suspend it has a deadline.
    pub fn pin(self, active: &mut ActiveRun) {
        if active.kill_at_ms != 0 || active.suspension.is_some() {
            active.boot_time_ms = self.boot_time_ms;
        }
    }

    pub fn now_ms(self) -> i64 {
        self.boot_time_ms + uptime().as_millis() as i64
    }

    /// Returns the machine's uptime at a deadline. A deadline of 0 means that there is none.
    pub fn uptime_at(self, deadline_ms: i64) -> Option<Duration> {
        if deadline_ms == 0 {
            return None;
        }
        Some(Duration::from_millis((deadline_ms - self.boot_time_ms).try_into().unwrap_or(0)))
    }

    /// Sleeps until the machine's uptime is `deadline`. With `None`, it sleeps for ever.
    pub async fn until(deadline: Option<Duration>) {
        match deadline {
            Some(deadline) => tokio::time::sleep(deadline.saturating_sub(uptime())).await,
            None => std::future::pending().await,
        }
    }
}

/// Sets the deadlines that `order` calls for. They only ever move closer, so a repeated order changes nothing.
///
/// Volumes and shares outlive their VM, so a VM that `has_storage` is shut down before it is deleted.
pub fn set_deadlines(active: &mut ActiveRun, run: u64, order: &VmOrder, has_storage: bool, now_ms: i64) {
    let after = |delay: Duration| now_ms + delay.as_millis() as i64;
    let (press, kill) = match order.goal() {
        Goal::Run if order.run <= run => return,
        Goal::Unspecified => return,
        Goal::Run | Goal::Stop => (now_ms, now_ms + STOP_GRACE_MS),
        Goal::Delete if has_storage => (now_ms, now_ms + STOP_GRACE_MS),
        Goal::Kill | Goal::Delete => (now_ms, now_ms),
        Goal::Preempt => {
            // The notice counts from when the host first sees it, so neither clock skew nor a daemon that was down can
            // shorten it.
            let notice = Duration::from_secs(order.notice_s.into());
            (after(notice - shutdown_time(notice)), after(notice))
        }
    };
    let sooner = |set: i64, new: i64| if set == 0 { new } else { set.min(new) };
    active.press_power_at_ms = sooner(active.press_power_at_ms, press);
    active.kill_at_ms = sooner(active.kill_at_ms, kill);
    if order.goal() == Goal::Preempt && active.notice_deadline_ms == 0 {
        active.notice_deadline_ms = active.kill_at_ms;
    }
}

/// Returns when the flush before the kill begins, and when it is given up. The start is 0 if the run has no deadline.
pub fn flush_window_ms(active: &ActiveRun) -> (i64, i64) {
    let ActiveRun { press_power_at_ms, kill_at_ms, notice_deadline_ms, .. } = *active;
    if notice_deadline_ms == 0 {
        return (kill_at_ms, kill_at_ms + FLUSH_TIME_MS);
    }
    let last_part_ms = (notice_deadline_ms - press_power_at_ms).min(STOP_GRACE_MS) / FLUSH_PART_OF_SHUTDOWN;
    let start_ms = kill_at_ms.min(notice_deadline_ms - last_part_ms);
    (start_ms, notice_deadline_ms.min(start_ms + FLUSH_TIME_MS))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(goal: Goal) -> VmOrder {
        VmOrder { run: 1, goal: goal.into(), notice_s: 120, ..VmOrder::default() }
    }

    #[test]
    fn no_later_order_extends_a_notice() {
        let mut active = ActiveRun::default();
        let mut after = |goal, now_s: i64| {
            set_deadlines(&mut active, 1, &order(goal), true, now_s * 1000);
            [active.press_power_at_ms, active.kill_at_ms, active.notice_deadline_ms].map(|ms| ms / 1000)
        };
        assert_eq!(after(Goal::Run, 1000), [0, 0, 0]);
        assert_eq!(after(Goal::Preempt, 1000), [1090, 1120, 1120]);
        assert_eq!(after(Goal::Preempt, 1050), [1090, 1120, 1120]);
        assert_eq!(after(Goal::Stop, 1080), [1080, 1120, 1120]);
        assert_eq!(after(Goal::Delete, 1082), [1080, 1120, 1120]);
        assert_eq!(after(Goal::Kill, 1085), [1080, 1085, 1120]);
    }

    #[test]
    fn a_flush_follows_the_kill_time_but_ends_within_a_notice() {
        let window_s = |orders: &[(Goal, i64)]| {
            let mut active = ActiveRun::default();
            for (goal, now_s) in orders {
                set_deadlines(&mut active, 1, &order(*goal), true, now_s * 1000);
            }
            let (start_ms, end_ms) = flush_window_ms(&active);
            (start_ms / 1000, end_ms / 1000)
        };
        assert_eq!(window_s(&[(Goal::Run, 1000)]).0, 0);
        assert_eq!(window_s(&[(Goal::Kill, 1000)]), (1000, 1030));
        assert_eq!(window_s(&[(Goal::Delete, 1000)]), (1060, 1090));
        assert_eq!(window_s(&[(Goal::Preempt, 1000)]), (1115, 1120));
        assert_eq!(window_s(&[(Goal::Preempt, 1000), (Goal::Kill, 1100)]), (1100, 1120));
    }
}
