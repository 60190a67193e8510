//! Warnings before a timer deletes data: an ended job, or a rented disk at the end of its grace period.
//!
//! Nothing is deleted until its last warning has been given, and the full warning time has passed since.

use std::time::Duration;

use gpucloud_common::Rejection;
use gpucloud_common::period::DAY_MS;
use gpucloud_common::units::format_duration;

use crate::convert::non_zero;
use crate::proto::{AuditEvent, Grace};
use crate::{Applied, Job, Owned, State};

const JOB_CAUSE: &str = "its retention period ends";

/// Something that a timer is going to delete, and whose owner has been warned.
pub struct DueDeletion<'a> {
    pub owned: Owned<'a>,
    pub time_ms: i64,
    pub cause: &'a str,
}

/// The last warning comes a day before the end of a period, or halfway through a short period.
fn warning_time_ms(period_s: u32) -> i64 {
    DAY_MS.min(i64::from(period_s) * 500)
}

pub(crate) fn deletion_warning(owned: &Owned, verb: &str, cause: &str, left_ms: u64) -> AuditEvent {
    let left = format_duration(Duration::from_millis(left_ms));
    AuditEvent::on(owned, verb).with_detail(format!("{cause}, so it is deleted in {left}"))
}

impl State {
    fn job_warning_time_ms(&self) -> i64 {
        warning_time_ms(self.settings().job_retention_or_default_s())
    }

    fn disk_warning_time_ms(&self) -> u64 {
        warning_time_ms(self.settings().grace_period_or_default_s()).unsigned_abs()
    }

    fn gives_deletion_warnings(&self) -> bool {
        self.runs_protocol(2) && !self.is_restore_unconfirmed()
    }

    pub fn job_needs_warning(&self, job: &Job, now_ms: i64) -> bool {
        let is_near = |time_ms: i64| time_ms - now_ms <= self.job_warning_time_ms();
        self.gives_deletion_warnings() && !job.is_deletion_announced && job.expire_time_ms().is_some_and(is_near)
    }

    pub fn disk_needs_warning(&self, grace: &Grace) -> bool {
        self.gives_deletion_warnings() && !grace.is_announced && grace.left_ms <= self.disk_warning_time_ms()
    }

    /// A warning that comes late, as after an outage, postpones the deletion.
    pub(crate) fn announce_deletion(&mut self, id: &str) -> Applied {
        match self.compute.jobs.get(&id.into()) {
            Some(job) if self.job_needs_warning(job, self.now_ms) => self.announce_job_deletion(job.clone()),
            _ => self.announce_disk_deletion(id)?,
        }
        Ok(id.to_owned())
    }

    fn announce_job_deletion(&mut self, job: Job) {
        let left_ms = self.job_warning_time_ms();
        self.record_event(deletion_warning(
            &self.compute.owned_job(&job),
            "deletion-due",
            JOB_CAUSE,
            left_ms.unsigned_abs(),
        ));
        self.compute.put_job(Job {
            delete_time_ms: non_zero(self.now_ms + left_ms),
            is_deletion_announced: true,
            ..job
        });
    }

    fn announce_disk_deletion(&mut self, id: &str) -> Result<(), Rejection> {
        let no_need = || Rejection::stale("no deletion warning is due now");
        let mut meter = self.market.meters.for_disk(id).ok_or_else(no_need)?.clone();
        let grace = meter.grace.as_mut().filter(|grace| self.disk_needs_warning(grace)).ok_or_else(no_need)?;
        grace.is_announced = true;
        grace.left_ms = self.disk_warning_time_ms();
        self.record_event(deletion_warning(&self.resource(id)?, "deletion-due", &grace.cause, grace.left_ms));
        meter.since_ms = self.clock().now_ms;
        self.market.meters.put(meter);
        self.notify_users_of(id);
        Ok(())
    }

    /// Returns the tenant's disks that are in their grace period and its jobs that have had their warning, the soonest
    /// first.
    pub fn due_deletions<'a>(&'a self, tenant_id: &'a str) -> Vec<DueDeletion<'a>> {
        let mut deletions = Vec::new();
        for meter in self.market.meters.rented_by(tenant_id) {
            if let Some(grace) = &meter.grace
                && let Ok(owned) = self.resource(&meter.charge.resource_id)
            {
                let time_ms = self.clock().wall_ms.saturating_add_unsigned(grace.left_ms);
                deletions.push(DueDeletion { owned, time_ms, cause: &grace.cause });
            }
        }
        for job in self.compute.jobs.in_scope(tenant_id, "").filter(|job| job.is_deletion_announced) {
            let time_ms = job.delete_time_ms.unwrap_or(0);
            deletions.push(DueDeletion { owned: self.compute.owned_job(job), time_ms, cause: JOB_CAUSE });
        }
        deletions.sort_by_key(|deletion| deletion.time_ms);
        deletions
    }
}
