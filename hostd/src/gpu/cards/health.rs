//! Watches the health of the cards, and quarantines a card that fails.
//!
//! While VFIO has a card, the host can see only whether the card is there, its PCIe errors, and the width of its link.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gpucloud_agent::GpuReading;
use gpucloud_api::v1::GpuHealth;

use super::Cards;
use super::entry::CardEntry;
use crate::command::blocking;
use crate::gpu::survey::Card;
use crate::records::card_record::Step;
use crate::sysfs::read_value;

pub const GONE: &str = "it is gone from the PCI bus";
const OFF_THE_BUS: &str = "it has fallen off the bus; power the machine off and on";
const INTERVAL: Duration = Duration::from_secs(5);
/// A guest's own reset of its card blocks reads for a while.
const READ_DEADLINE: Duration = Duration::from_secs(90);
const MAX_CORRECTED_PER_MINUTE: u32 = 1000;
const MAX_XIDS: usize = 8;

/// One reading of a card.
#[derive(Debug, Clone, Copy, Default)]
struct Sample {
    is_gone: bool,
    /// The card's config space reads as all ones.
    is_silent: bool,
    link_width: Option<u32>,
    corrected: Option<u32>,
    uncorrected: u32,
}

impl Sample {
    fn of(card: &Card) -> Self {
        // Some errors are counted only on the port above the card.
        let port = card.physical.bridges().into_iter().next();
        let total = |file| {
            let counts =
                [&card.physical].into_iter().chain(&port).filter_map(|function| aer_total(&function.dir, file));
            counts.reduce(u32::saturating_add)
        };
        Self {
            is_gone: !card.dir.exists(),
            is_silent: card.physical.is_off_the_bus(),
            link_width: card.physical.link_widths().map(|(now, _)| now),
            corrected: total("aer_dev_correctable"),
            uncorrected: ["aer_dev_nonfatal", "aer_dev_fatal"]
                .into_iter()
                .filter_map(total)
                .fold(0, u32::saturating_add),
        }
    }
}

fn aer_total(dir: &Path, file: &str) -> Option<u32> {
    let text = read_value(dir, file)?;
    let count: u64 = text.lines().find(|line| line.starts_with("TOTAL_ERR_"))?.rsplit(' ').next()?.parse().ok()?;
    Some(count.try_into().unwrap_or(u32::MAX))
}

pub fn check_width(before: Option<u32>, now: Option<u32>) -> Result<()> {
    let Some((before, now)) = before.zip(now) else { return Ok(()) };
    ensure!(now >= before, "its PCIe link has narrowed from x{before} to x{now}; reseat it, or release it as it is");
    Ok(())
}

/// A card's samples since its last cleaning. Earlier samples do not count, because a reset itself causes errors.
struct History {
    last: (Instant, Sample),
    /// The sample at the start of the current minute.
    minute: (Instant, Sample),
}

impl History {
    fn new(first: Sample, now: Instant) -> Self {
        Self { last: (now, first), minute: (now, first) }
    }

    /// Takes in a sample, and fails if the card is faulty. `width` is the width that the link must have.
    ///
    /// A card that is being reset is silent for a moment, so silence or a narrow link counts only in two samples some
    /// seconds apart.
    fn check(&mut self, sample: Sample, width: Option<u32>, now: Instant) -> Result<()> {
        ensure!(!sample.is_gone, GONE);
        if now - self.last.0 < INTERVAL {
            return Ok(());
        }
        let (_, last) = std::mem::replace(&mut self.last, (now, sample));
        ensure!(!(sample.is_silent && last.is_silent), OFF_THE_BUS);
        let errors = sample.uncorrected.saturating_sub(last.uncorrected);
        ensure!(errors == 0, "uncorrected PCIe errors: {errors}; reseat it");
        let corrected = sample.corrected.unwrap_or(0).saturating_sub(self.minute.1.corrected.unwrap_or(0));
        ensure!(corrected < MAX_CORRECTED_PER_MINUTE, "{corrected} corrected PCIe errors within a minute; reseat it");
        if now - self.minute.0 >= Duration::from_secs(60) {
            self.minute = (now, sample);
        }
        check_width(width, last.link_width).or_else(|_| check_width(width, sample.link_width))
    }
}

/// A quarantined card is left alone, because reading the config space of a dead card is where hosts lock up. A card
/// that a VM holds is watched all the same, since that VM pays for the card for as long as it answers.
fn is_watched(entry: &CardEntry) -> bool {
    entry.is_real()
        && match entry.record.step() {
            Step::Free => !entry.is_quarantined(),
            Step::Assigned => true,
            _ => false,
        }
}

impl Cards {
    /// Never returns.
    pub(super) async fn run_health_loop(self: Arc<Self>) {
        let mut histories = HashMap::new();
        let mut changes = self.entries.subscribe();
        loop {
            let watched: Vec<_> =
                changes.borrow_and_update().iter().filter(|entry| is_watched(entry)).cloned().collect();
            histories.retain(|id, _| watched.iter().any(|entry| entry.record.id == *id));
            for entry in watched {
                self.check_health(entry, &mut histories).await;
            }
            // A change also wakes this loop, so that it drops a card's history as soon as a cleaning begins.
            tokio::time::timeout(INTERVAL, changes.changed()).await.ok();
        }
    }

    /// Samples one card, and quarantines it or marks it as lost if need be.
    async fn check_health(&self, CardEntry { record, card }: CardEntry, histories: &mut HashMap<String, History>) {
        let Some(card) = card else { return };
        let sample = tokio::time::timeout(READ_DEADLINE, blocking(move || Ok(Sample::of(&card)))).await;
        let sample = sample.unwrap_or_else(|_| Err(anyhow::anyhow!("reading it hangs; power the machine off and on")));
        let responds = matches!(sample, Ok(Sample { is_gone: false, is_silent: false, .. }));
        let verdict = sample.and_then(|sample| {
            self.change_health(&record.id, |health| {
                health.link_width = sample.link_width;
                health.corrected_errors = sample.corrected;
            });
            // A guest's driver may narrow the link to save power. The cleaning after that VM checks the width again.
            let width = if record.step() == Step::Free { record.link_width } else { None };
            let now = Instant::now();
            let history = histories.entry(record.id.clone()).or_insert_with(|| History::new(sample, now));
            history.check(sample, width, now)
        });
        let is_this_card = |entry: &CardEntry| entry.record.id == record.id && is_watched(entry);
        match verdict {
            Err(fault) if !responds && !record.is_lost => {
                self.change_each(is_this_card, |entry| {
                    entry.record.is_lost = true;
                    entry.quarantine_for_errors(&fault.to_string());
                })
                .await;
            }
            Err(fault) if record.quarantine.is_empty() => {
                self.change_each(is_this_card, |entry| entry.quarantine_for_errors(&fault.to_string())).await;
            }
            _ if responds && record.is_lost => {
                self.change_each(is_this_card, |entry| entry.record.is_lost = false).await
            }
            _ => {}
        }
    }

    fn change_health(&self, id: &str, change: impl FnOnce(&mut GpuHealth)) {
        self.health.send_if_modified(|report| {
            let health = report.gpus.entry(id.to_owned()).or_default();
            let before = health.clone();
            change(health);
            *health != before
        });
    }

    /// Shows a guest's reading in the card's health. A guest is not trusted, so a reading is never a reason for
    /// quarantine.
    pub fn set_guest_reading(&self, id: &str, reading: GpuReading) {
        self.change_health(id, |health| {
            health.temperature_c = reading.temperature_c;
            health.power_watts = reading.power_watts;
            health.utilization_percent = reading.utilization_percent;
            health.xids = reading.xids.into_iter().take(MAX_XIDS).collect();
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdict on the last of `samples`, which are 40 s apart.
    fn verdict(samples: &[Sample]) -> String {
        let start = Instant::now();
        let mut history = History::new(samples[0], start);
        let mut check =
            |(index, sample)| history.check(sample, Some(16), start + Duration::from_secs(40 * index as u64));
        let verdicts: Vec<_> = samples.iter().copied().enumerate().map(&mut check).collect();
        verdicts.last().unwrap().as_ref().map_or_else(ToString::to_string, |()| "fine".to_owned())
    }

    #[test]
    fn growth_and_lasting_faults_condemn_a_card_but_old_counts_and_blips_do_not() {
        let good = Sample { link_width: Some(16), corrected: Some(50_000), uncorrected: 3, ..Sample::default() };
        let silent = Sample { is_silent: true, ..good };
        let narrow = Sample { link_width: Some(4), ..good };
        let corrected = |more: u32| Sample { corrected: Some(50_000 + more), ..good };
        for (samples, expected) in [
            (vec![good, good], "fine"),
            (vec![good, silent], "fine"),
            (vec![good, narrow], "fine"),
            (vec![good, corrected(400), corrected(800), corrected(1200)], "fine"),
            (vec![good, silent, silent], "off the bus"),
            (vec![good, narrow, narrow], "from x16 to x4"),
            (vec![good, Sample { uncorrected: 4, ..good }], "uncorrected PCIe errors: 1"),
            (vec![good, corrected(1200)], "1200 corrected"),
            (vec![good, Sample { is_gone: true, ..good }], "gone"),
        ] {
            assert!(verdict(&samples).contains(expected), "{expected}: {}", verdict(&samples));
        }
    }
}
