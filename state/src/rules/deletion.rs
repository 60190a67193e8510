//! Warnings before a timer deletes data: an ended job, or a rented disk at the end of its grace period.
//!
//! Nothing is deleted until its last warning has been given, and the full warning time has passed since.

use std::time::Duration;

use gpucloud_common::Rejection;
use gpucloud_common::period::DAY_MS;
use gpucloud_common::units::format_duration;

use crate::store::{Grace, Happening, Job};
use crate::{Applied, Owned, State};

const JOB_CAUSE: &str = "its retention period ends";

/// Something that a timer is going to delete, and of which its owner has been warned.
pub struct DueDeletion<'a> {
    pub owned: Owned<'a>,
    pub time_ms: i64,
    pub cause: &'a str,
}

/// How long before the end of a period its last warning comes.
fn warning_time_ms(period_s: u32) -> i64 {
    DAY_MS.min(i64::from(period_s) * 500)
}

pub(crate) fn deletion_warning(owned: &Owned, verb: &str, cause: &str, left_ms: u64) -> Happening {
    let left = format_duration(Duration::from_millis(left_ms));
    Happening::to(owned, verb).because(format!("{cause}, so it is deleted in {left}"))
}

impl State {
    pub fn job_needs_warning(&self, job: &Job, now_ms: i64) -> bool {
        let is_near = |time_ms: i64| time_ms - now_ms <= warning_time_ms(self.job_retention_s());
        self.runs_protocol(2)
            && !self.is_restore_unconfirmed()
            && !job.is_deletion_announced
            && job.expire_time_ms().is_some_and(is_near)
    }

    pub fn disk_needs_warning(&self, grace: &Grace) -> bool {
        let is_near = grace.left_ms <= warning_time_ms(self.grace_period_s()).unsigned_abs();
        self.runs_protocol(2) && !self.is_restore_unconfirmed() && !grace.is_announced && is_near
    }

    /// A warning that comes late, as after an outage, postpones the deletion.
    pub(crate) fn announce_deletion(&mut self, id: &str) -> Applied {
        if let Some(job) =
            self.compute.jobs.get(&id.into()).filter(|job| self.job_needs_warning(job, self.now_ms)).cloned()
        {
            let left_ms = warning_time_ms(self.job_retention_s());
            self.observe(deletion_warning(&self.owned_job(&job), "deletion-due", JOB_CAUSE, left_ms.unsigned_abs()));
            self.put_job(Job { delete_time_ms: self.now_ms + left_ms, is_deletion_announced: true, ..job });
            return Ok(id.to_owned());
        }
        let meter = self
            .market
            .meters
            .get(id, true)
            .filter(|it| it.grace.as_ref().is_some_and(|it| self.disk_needs_warning(it)));
        let mut meter = meter.ok_or_else(|| Rejection::stale("it needs no warning now"))?.clone();
        let grace = meter.grace.get_or_insert_default();
        grace.is_announced = true;
        grace.left_ms = warning_time_ms(self.grace_period_s()).unsigned_abs();
        self.observe(deletion_warning(&self.possession(id)?, "deletion-due", &grace.cause, grace.left_ms));
        meter.since_ms = self.clock().now_ms;
        self.market.meters.put(meter);
        self.tell_users_of(id);
        Ok(id.to_owned())
    }

    /// The tenant's disks that are in their grace period, and its jobs that have had their warning, the soonest first.
    pub fn due_deletions<'a>(&'a self, tenant_id: &'a str) -> Vec<DueDeletion<'a>> {
        let disks = self.market.meters.rented_by(tenant_id).filter_map(|meter| {
            let grace = meter.grace.as_ref()?;
            let time_ms = self.clock().wall_ms.saturating_add_unsigned(grace.left_ms);
            Some(DueDeletion {
                owned: self.possession(&meter.charge().resource_id).ok()?,
                time_ms,
                cause: &grace.cause,
            })
        });
        let announced = self.compute.jobs.in_scope(tenant_id, "").filter(|job| job.is_deletion_announced);
        let jobs = announced.map(|job| DueDeletion {
            owned: self.owned_job(job),
            time_ms: job.delete_time_ms,
            cause: JOB_CAUSE,
        });
        let mut all = Vec::from_iter(disks.chain(jobs));
        all.sort_by_key(|deletion| deletion.time_ms);
        all
    }
}
