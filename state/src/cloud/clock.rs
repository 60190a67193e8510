//! The cloud's own clock, and what a jump of the leader's wall clock does.
//!
//! The [`Clock`] follows each leader's monotonic clock, so it never jumps. Meters count on it directly. Deadlines that
//! stand for a length of time are stored as wall-clock times, and move with the wall clock when that jumps.

use crate::store::vm::Claim;
use crate::store::{Clock, Command, Job};
use crate::{HOUR_MS, State};

/// Between two leaders only their wall clocks tell the time. A leader commits something at least hourly.
const MAX_INTERREGNUM_MS: i64 = HOUR_MS + 300_000;
/// The two clocks are not read at the very same moment, so a smaller difference is no jump.
const SMALLEST_JUMP_MS: i64 = 2000;

impl Clock {
    /// Returns the clock as a command with those readings leaves it.
    pub fn at(self, reign: u64, uptime_ms: i64, wall_ms: i64) -> Self {
        let gap_ms = wall_ms.saturating_sub(self.wall_ms).saturating_sub(uptime_ms).clamp(0, MAX_INTERREGNUM_MS);
        let origin_ms = if reign == self.reign { self.origin_ms } else { self.now_ms + gap_ms };
        Self { reign, origin_ms, now_ms: self.now_ms.max(origin_ms + uptime_ms), wall_ms }
    }

    /// How far the wall clock has jumped between this reading and a later one, if it has.
    pub fn jump_until(self, later: Self) -> Option<i64> {
        let jump_ms = later.wall_ms.saturating_sub(self.wall_ms).saturating_sub(later.now_ms - self.now_ms);
        (self.wall_ms != 0 && jump_ms.saturating_abs() > SMALLEST_JUMP_MS).then_some(jump_ms)
    }

    pub(crate) fn wall_at(self, time_ms: i64) -> i64 {
        self.wall_ms - (self.now_ms - time_ms)
    }
}

impl State {
    pub fn clock(&self) -> Clock {
        self.cloud.clock.unwrap_or_default()
    }

    /// Runs at the start of each command. A command without a leader's readings, such as a restore, leaves the meters to
    /// the next.
    pub(crate) fn wind_clock(&mut self, command: &Command) {
        self.market.stirred_meters.clear();
        if command.reign == 0 {
            return self.cloud.clock.iter_mut().for_each(|clock| clock.reign = 0);
        }
        let before = self.clock();
        if before.reign == 0 {
            self.stir_all_meters();
            self.market.stirred_meters.extend(self.compute.vms.all().map(|vm| vm.id.as_str().into()));
        }
        let now = before.at(command.reign, command.uptime_ms, command.time_ms);
        self.cloud.clock = Some(now);
        if let Some(jump_ms) = before.jump_until(now)
            && self.runs_protocol(2)
        {
            self.move_deadlines(jump_ms);
        }
    }

    fn move_deadlines(&mut self, jump_ms: i64) {
        for mut vm in Vec::from_iter(self.compute.vms.all().filter(|vm| vm.claim() != Claim::None).cloned()) {
            vm.claim_time_ms = vm.claim_time_ms.saturating_add(jump_ms);
            if vm.preempt_time_ms != 0 {
                vm.preempt_time_ms = vm.preempt_time_ms.saturating_add(jump_ms);
            }
            self.put_vm(vm);
        }
        let ended = self.compute.jobs.all().filter_map(|job| Some((job.clone(), job.expire_time_ms()?)));
        for (job, expire_time_ms) in Vec::from_iter(ended) {
            self.put_job(Job { delete_time_ms: expire_time_ms.saturating_add(jump_ms), ..job });
        }
    }
}
