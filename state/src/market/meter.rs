//! The arithmetic of one meter: from stretches of time to charges.
//!
//! Time is measured on the cloud's [`Clock`], and a meter never counts a moment of that twice. The wall clock only says
//! which hour, day and month a second belongs to.

use std::sync::LazyLock;

use gpucloud_api::timestamp;
use gpucloud_api::v1::ledger_entry::Kind;
use gpucloud_api::v1::{Charge, LedgerEntry};
use gpucloud_common::money::{ALL_BP, scaled};
use gpucloud_common::period::DAY_MS;

use super::ledger::{Account, postings};
use crate::store::{Clock, Conduct, Entry, Meter, Span};

pub const HOUR_MS: i64 = 3_600_000;

impl Entry {
    pub fn entry(&self) -> &LedgerEntry {
        static EMPTY: LazyLock<LedgerEntry> = LazyLock::new(LedgerEntry::default);
        self.entry.as_ref().unwrap_or(&EMPTY)
    }

    pub fn charge(&self) -> Option<&Charge> {
        self.entry().charge.as_ref()
    }
}

impl Meter {
    pub fn charge(&self) -> &Charge {
        static EMPTY: LazyLock<Charge> = LazyLock::new(Charge::default);
        self.item.as_ref().and_then(Entry::charge).unwrap_or(&EMPTY)
    }

    pub fn pool_id(&self) -> &str {
        self.item.as_ref().map_or("", |item| &item.pool_id)
    }

    /// Such a one counts only the time in which its host is heard.
    pub fn is_rented(&self) -> bool {
        !self.charge().rental_id.is_empty()
    }

    /// Whether one charge could be for the time of both.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        fn terms(meter: &Meter) -> impl PartialEq {
            let Charge { user, rental_id, gpus, disk_mib, spot, .. } = meter.charge();
            (&meter.host_id, user, rental_id, gpus, disk_mib, spot)
        }
        terms(self) == terms(other)
    }

    /// The end of the hour or the day that a charge which begins then must stay within.
    fn period_end(&self, wall_ms: i64) -> i64 {
        let length = if self.is_rented() && !self.charge().is_for_disk() { HOUR_MS } else { DAY_MS };
        (wall_ms.div_euclid(length) + 1).saturating_mul(length)
    }

    /// From when it has yet to count, if it runs.
    fn cursor_ms(&self) -> Option<i64> {
        self.begin_ms.filter(|_| !self.is_paused).map(|begin| begin.max(self.since_ms))
    }

    /// Counts what is new of `span`, and adds the charges that this completes to `due`.
    pub(crate) fn count(&mut self, span: Span, clock: Clock, due: &mut Vec<Entry>) -> Conduct {
        let end = span.to_ms.min(self.until_ms.unwrap_or(i64::MAX)).min(clock.now_ms);
        let Some(cursor) = self.cursor_ms().filter(|cursor| *cursor < end) else { return Conduct::default() };
        let start = span.from_ms.clamp(cursor, end);
        self.since_ms = end;
        match &mut self.grace {
            Some(grace) => grace.left_ms = grace.left_ms.saturating_sub(end.abs_diff(start)),
            None => self.add(clock.wall_at(start), clock.wall_at(end), due),
        }
        // A host is not to blame for the time without a leader.
        let silent_ms = (start - cursor.max(clock.origin_ms)).max(0).unsigned_abs();
        Conduct { heard_ms: end.abs_diff(start), silent_ms, faults: 0 }
    }

    /// For one that is not rented.
    pub(crate) fn catch_up(&mut self, clock: Clock, due: &mut Vec<Entry>) {
        if !self.is_rented() {
            self.count(Span { from_ms: self.since_ms, to_ms: clock.now_ms }, clock, due);
        }
    }

    fn add(&mut self, mut from_ms: i64, end_ms: i64, due: &mut Vec<Entry>) {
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

    /// Whether it has time from an hour or a day that is over.
    pub fn is_overdue(&self, clock: Clock) -> bool {
        let uncounted = self.cursor_ms().filter(|from| !self.is_rented() && self.until_ms.is_none_or(|it| *from < it));
        let first = self.open.map(|open| open.from_ms).or(uncounted.map(|from| clock.wall_at(from)));
        first.is_some_and(|wall_ms| self.period_end(wall_ms) <= clock.wall_ms)
    }

    /// The cost and the fee of what it has counted and not posted. Each is rounded down on the meter's whole run, so
    /// that the sum does not depend on where its charges were cut.
    pub(crate) fn unposted_micros(&self) -> (i64, i64) {
        let [before, now] = [self.posted_s, self.counted_ms / 1000].map(|seconds| self.charge().cost_of(seconds));
        let fee = |cost| scaled(cost, self.fee_bp.into(), ALL_BP.into());
        (now - before, fee(now) - fee(before))
    }

    /// A part of a second waits for the next charge.
    pub(crate) fn post(&mut self) -> Option<Entry> {
        let (open, (cost, fee)) = (self.open.take()?, self.unposted_micros());
        let seconds = Some(self.counted_ms / 1000 - self.posted_s).filter(|seconds| *seconds > 0)?;
        self.posted_s += seconds;
        let (start_time, end_time) = (Some(timestamp(open.from_ms)), Some(timestamp(open.to_ms)));
        let charge =
            Charge { start_time, end_time, seconds: seconds as u32, cost_micros: cost, ..self.charge().clone() };
        let earned = if self.provider_id.is_empty() { 0 } else { cost - fee };
        let entry = LedgerEntry {
            kind: Kind::Charge.into(),
            time: start_time,
            tenant: charge.tenant.clone(),
            amount_micros: cost,
            postings: postings([
                (Account::Credit(&charge.tenant_id), -cost),
                (Account::Earnings(&self.provider_id), earned),
                (Account::Platform, cost - earned),
            ]),
            charge: Some(charge),
            ..LedgerEntry::default()
        };
        Some(Entry { entry: Some(entry), fee_micros: fee, ..self.item.clone()? })
    }

    /// What it would post if it stopped now.
    pub fn open_entries(&self, clock: Clock) -> Vec<Entry> {
        let (mut copy, mut entries) = (self.clone(), Vec::new());
        copy.catch_up(clock, &mut entries);
        entries.extend(copy.post());
        entries.iter_mut().flat_map(|it| &mut it.entry).flat_map(|it| &mut it.charge).for_each(|it| it.is_open = true);
        entries
    }
}
