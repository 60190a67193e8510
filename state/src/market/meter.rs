//! The arithmetic of one meter, which turns spans of time into charges.
//!
//! Time is measured on the cloud's [`Clock`], and a meter never counts a moment of that clock twice. The wall clock only
//! says which hour, day and month a second belongs to.

use gpucloud_api::timestamp;
use gpucloud_api::v1::ledger_entry::Kind as EntryKind;
use gpucloud_api::v1::{Charge, LedgerEntry};
use gpucloud_common::ids::{HostId, PoolId, TenantId};
use gpucloud_common::money::{ALL_BP, scaled};
use gpucloud_common::period::DAY_MS;

use crate::CLOUD;
use crate::market::ledger::{LedgerAccount, postings};
use crate::proto::{Clock, Grace, HostReliability, LedgerRow, Span};

pub const HOUR_MS: i64 = 3_600_000;

/// Counts the time of a VM's GPUs, or of a rented disk.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Meter {
    /// The template for the meter's charges. It has no times and no cost.
    pub charge: Charge,
    pub pool_id: PoolId,
    /// What the GPUs are rated to draw, beyond what they draw when idle.
    pub watts: u32,
    pub host_id: HostId,
    /// The operator's pool has no provider.
    pub provider_id: Option<TenantId>,
    pub fee_bp: u32,
    /// The meter runs from `begin_ms` to `until_ms`, on the cloud's clock.
    pub begin_ms: Option<i64>,
    pub until_ms: Option<i64>,
    /// The meter never again counts a moment before this time.
    pub since_ms: i64,
    pub is_paused: bool,
    pub counted_ms: u64,
    pub posted_s: u64,
    /// The wall-clock time that has been counted but not posted.
    pub open: Option<Span>,
    pub grace: Option<Grace>,
}

impl Meter {
    /// A rented meter counts only the time in which its host is heard.
    pub fn is_rented(&self) -> bool {
        !self.charge.rental_id.is_empty()
    }

    /// Whether one charge could cover the time of both meters.
    pub(crate) fn has_same_terms(&self, other: &Self) -> bool {
        fn terms(meter: &Meter) -> impl PartialEq {
            let Charge { user, rental_id, gpus, disk_mib, spot, .. } = &meter.charge;
            (&meter.host_id, user, rental_id, gpus, disk_mib, spot)
        }
        terms(self) == terms(other)
    }

    /// Returns the end of the hour or the day that a charge which begins at `wall_ms` must stay within.
    fn period_end(&self, wall_ms: i64) -> i64 {
        let length = if self.is_rented() && !self.charge.is_for_disk() { HOUR_MS } else { DAY_MS };
        (wall_ms.div_euclid(length) + 1).saturating_mul(length)
    }

    /// Returns the time from which the meter has yet to count, if it runs.
    fn cursor_ms(&self) -> Option<i64> {
        if self.is_paused { None } else { Some(self.begin_ms?.max(self.since_ms)) }
    }

    /// Counts the part of `span` that is new, and adds the charges that this completes to `due`.
    pub(crate) fn count(&mut self, span: Span, clock: Clock, due: &mut Vec<LedgerRow>) -> HostReliability {
        let end = span.to_ms.min(self.until_ms.unwrap_or(i64::MAX)).min(clock.now_ms);
        let Some(cursor) = self.cursor_ms().filter(|cursor| *cursor < end) else { return HostReliability::default() };
        let start = span.from_ms.clamp(cursor, end);
        self.since_ms = end;
        match &mut self.grace {
            Some(grace) => grace.left_ms = grace.left_ms.saturating_sub(end.abs_diff(start)),
            None => self.add(clock.wall_time_of(start), clock.wall_time_of(end), due),
        }
        // A host is not to blame for the time without a leader.
        let silent_ms = (start - cursor.max(clock.origin_ms)).max(0).unsigned_abs();
        HostReliability { heard_ms: end.abs_diff(start), silent_ms, faults: 0 }
    }

    /// Counts up to the present. A rented meter is left alone, because it waits to hear from its host.
    pub(crate) fn catch_up(&mut self, clock: Clock, due: &mut Vec<LedgerRow>) {
        if !self.is_rented() {
            self.count(Span { from_ms: self.since_ms, to_ms: clock.now_ms }, clock, due);
        }
    }

    fn add(&mut self, mut from_ms: i64, end_ms: i64, due: &mut Vec<LedgerRow>) {
        while from_ms < end_ms {
            if self.open.is_some_and(|open| self.period_end(open.from_ms) != self.period_end(from_ms)) {
                due.extend(self.post());
            }
            let to_ms = end_ms.min(self.period_end(from_ms));
            let open = self.open.get_or_insert(Span { from_ms, to_ms });
            *open = Span { from_ms: open.from_ms.min(from_ms), to_ms: open.to_ms.max(to_ms) };
            self.counted_ms += to_ms.abs_diff(from_ms);
            from_ms = to_ms;
        }
    }

    /// Whether the meter has unposted time from an hour or a day that is over.
    pub fn is_overdue(&self, clock: Clock) -> bool {
        let uncounted =
            self.cursor_ms().filter(|from| !self.is_rented() && self.until_ms.is_none_or(|until| *from < until));
        let first = self.open.map(|open| open.from_ms).or(uncounted.map(|from| clock.wall_time_of(from)));
        first.is_some_and(|wall_ms| self.period_end(wall_ms) <= clock.wall_ms)
    }

    /// Returns the cost and the fee of the time that is counted but not posted. Each is rounded down on the meter's whole
    /// run, so that the sum does not depend on where the charges were cut.
    pub(crate) fn unposted_micros(&self) -> (i64, i64) {
        let [before, now] = [self.posted_s, self.counted_ms / 1000].map(|seconds| self.charge.cost_of(seconds));
        let fee = |cost| scaled(cost, self.fee_bp.into(), ALL_BP.into());
        (now - before, fee(now) - fee(before))
    }

    /// Returns a charge for the unposted time. A fraction of a second waits for the next charge.
    pub(crate) fn post(&mut self) -> Option<LedgerRow> {
        let open = self.open.take()?;
        let (cost, fee) = self.unposted_micros();
        let seconds = Some(self.counted_ms / 1000 - self.posted_s).filter(|seconds| *seconds > 0)?;
        self.posted_s += seconds;
        let start_time = Some(timestamp(open.from_ms));
        let end_time = Some(timestamp(open.to_ms));
        let charge = Charge { start_time, end_time, seconds: seconds as u32, cost_micros: cost, ..self.charge.clone() };
        let earned = if self.provider_id.is_none() { 0 } else { cost - fee };
        let entry = LedgerEntry {
            kind: EntryKind::Charge.into(),
            time: start_time,
            tenant: charge.tenant.clone(),
            amount_micros: cost,
            postings: postings([
                (LedgerAccount::Credit(&charge.tenant_id), -cost),
                (LedgerAccount::Earnings(self.provider_id.as_deref().unwrap_or(CLOUD)), earned),
                (LedgerAccount::Platform, cost - earned),
            ]),
            charge: Some(charge),
            ..LedgerEntry::default()
        };
        Some(LedgerRow { entry: Some(entry), fee_micros: fee, pool_id: self.pool_id.to_string(), watts: self.watts })
    }

    /// Returns what the meter would post if it stopped now.
    pub fn open_rows(&self, clock: Clock) -> Vec<LedgerRow> {
        let mut copy = self.clone();
        let mut rows = Vec::new();
        copy.catch_up(clock, &mut rows);
        rows.extend(copy.post());
        for charge in rows.iter_mut().filter_map(|row| row.entry.as_mut()?.charge.as_mut()) {
            charge.is_open = true;
        }
        rows
    }
}
