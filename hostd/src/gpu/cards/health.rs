//! What the host can see of a card that VFIO owns: whether it is there, its PCIe errors and its link.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gpucloud_agent::Reading;
use gpucloud_api::v1::GpuHealth;

use super::Cards;
use super::entry::CardEntry;
use crate::command::blocking;
use crate::gpu::survey::Card;
use crate::records::card_record::Step;
use crate::sysfs::value;

pub const GONE: &str = "it is gone from the PCI bus";
const OFF_THE_BUS: &str = "it has fallen off the bus; power the machine off and on";
const INTERVAL: Duration = Duration::from_secs(5);
/// A guest's own reset of its card blocks reads for a while.
const READ_DEADLINE: Duration = Duration::from_secs(90);
const MAX_CORRECTED_PER_MINUTE: u32 = 1000;
const MAX_XIDS: usize = 8;

#[derive(Debug, Clone, Copy, Default)]
struct Sample {
    is_gone: bool,
    is_silent: bool,
    link_width: Option<u32>,
    corrected: Option<u32>,
    uncorrected: u32,
}

impl Sample {
    fn of(card: &Card) -> Self {
        // Errors may be counted on the port above it alone.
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
    let text = value(dir, file)?;
    let count: u64 = text.lines().find(|line| line.starts_with("TOTAL_ERR_"))?.rsplit(' ').next()?.parse().ok()?;
    Some(count.try_into().unwrap_or(u32::MAX))
}

pub fn check_width(before: Option<u32>, now: Option<u32>) -> Result<()> {
    let Some((before, now)) = before.zip(now) else { return Ok(()) };
    ensure!(now >= before, "its PCIe link has narrowed from x{before} to x{now}; reseat it, or release it as it is");
    Ok(())
}

/// A card's samples since it was last cleaned. A reset itself causes errors.
struct History {
    last: (Instant, Sample),
    minute: (Instant, Sample),
}

impl History {
    fn new(first: Sample, now: Instant) -> Self {
        Self { last: (now, first), minute: (now, first) }
    }

    /// `width` is what the link must have. A card in a reset is silent for a moment, so that takes two samples,
    /// some seconds apart.
    fn judge(&mut self, sample: Sample, width: Option<u32>, now: Instant) -> Result<()> {
        ensure!(!sample.is_gone, GONE);
        if now - self.last.0 < INTERVAL {
            return Ok(());
        }
        let (_, last) = std::mem::replace(&mut self.last, (now, sample));
        ensure!(!(sample.is_silent && last.is_silent), OFF_THE_BUS);
        let errors = sample.uncorrected.saturating_sub(last.uncorrected);
        ensure!(errors == 0, "uncorrected PCIe errors: {errors}");
        let corrected = sample.corrected.unwrap_or(0).saturating_sub(self.minute.1.corrected.unwrap_or(0));
        ensure!(corrected < MAX_CORRECTED_PER_MINUTE, "{corrected} corrected PCIe errors within a minute; reseat it");
        if now - self.minute.0 >= Duration::from_secs(60) {
            self.minute = (now, sample);
        }
        check_width(width, last.link_width).or_else(|_| check_width(width, sample.link_width))
    }
}

impl Cards {
    pub(super) async fn run_health_loop(self: Arc<Self>) {
        // A quarantined card is left alone, because config reads of a dead one are where hosts lock up. A card that a VM
        // holds is watched all the same, since that VM pays for it for as long as it answers.
        let is_watched = |entry: &CardEntry| match entry.record.step() {
            Step::Free => entry.is_real() && !entry.is_quarantined(),
            step => entry.is_real() && step == Step::Assigned,
        };
        let mut histories = HashMap::new();
        let mut changes = self.entries.subscribe();
        loop {
            let watched: Vec<_> = changes.borrow_and_update().iter().filter(|e| is_watched(e)).cloned().collect();
            histories.retain(|id, _| watched.iter().any(|entry| entry.record.id == *id));
            for CardEntry { record, card } in watched {
                let Some(card) = card else { continue };
                let sample = tokio::time::timeout(READ_DEADLINE, blocking(move || Ok(Sample::of(&card)))).await;
                let answers = matches!(sample, Ok(Ok(Sample { is_gone: false, is_silent: false, .. })));
                let verdict = sample.unwrap_or_else(|_| Err(anyhow::anyhow!("reading it hangs"))).and_then(|sample| {
                    self.change_health(&record.id, |health| {
                        health.link_width = sample.link_width;
                        health.corrected_errors = sample.corrected;
                    });
                    // A guest's driver may narrow the link to save power. The cleaning after it checks again.
                    let width = record.link_width.filter(|_| record.step() == Step::Free);
                    let now = Instant::now();
                    histories
                        .entry(record.id.clone())
                        .or_insert_with(|| History::new(sample, now))
                        .judge(sample, width, now)
                });
                let is_it = |entry: &CardEntry| entry.record.id == record.id && is_watched(entry);
                match verdict {
                    Err(fault) if !answers && !record.is_lost => {
                        self.change_each(is_it, |entry| {
                            entry.record.is_lost = true;
                            entry.quarantine_for_errors(&fault.to_string());
                        })
                        .await;
                    }
                    Err(fault) if record.quarantine.is_empty() => {
                        self.change_each(is_it, |entry| entry.quarantine_for_errors(&fault.to_string())).await
                    }
                    _ if answers && record.is_lost => {
                        self.change_each(is_it, |entry| entry.record.is_lost = false).await
                    }
                    _ => {}
                }
            }
            // Changes wake it too, so that it sees each cleaning begin.
            tokio::time::timeout(INTERVAL, changes.changed()).await.ok();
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

    /// Shows what a guest says of a card. It is never a reason for quarantine.
    pub fn set_guest_reading(&self, id: &str, reading: Reading) {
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
        let mut judge =
            |(index, sample)| history.judge(sample, Some(16), start + Duration::from_secs(40 * index as u64));
        let verdicts: Vec<_> = samples.iter().copied().enumerate().map(&mut judge).collect();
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
