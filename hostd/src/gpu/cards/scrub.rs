//! How far a unit's cards can be scrubbed: through their BARs, and else by a scrub VM.

use anyhow::{Context, Result, bail};
use futures_util::future::join_all;
use gpucloud_agent::Scrub as VmScrub;
use gpucloud_api::units::format_mib;
use gpucloud_api::v1::gpu::Cleaned;

use super::entry::Entry;
use super::tend::reset;
use super::{Cards, Taken, health};
use crate::gpu::survey::{Card, Form};
use crate::gpu::worker::{Job, Scrub, Scrubbed};

/// A driver keeps some memory for itself, and ECC takes a sixteenth on many cards.
const LEAST_PERCENT_BY_DRIVER: u64 = 85;

enum ByBar {
    Done(Cleaned),
    /// These two say why.
    NotTried(&'static str),
    OutOfReach(String),
}

fn only_reset(why: &str) -> (Cleaned, String) {
    (Cleaned::Reset, format!("not scrubbed: {why}"))
}

fn after_vm(outcome: &VmScrub, vram_mib: u32, why: &str) -> Result<(Cleaned, String)> {
    let reach = |mib| format!("a scrub VM overwrote and read back {} of {}", format_mib(mib), format_mib(vram_mib));
    Ok(match *outcome {
        VmScrub::Covered { mib } if mib >= vram_mib => (Cleaned::Verified, String::new()),
        VmScrub::Covered { mib } if u64::from(mib) * 100 >= u64::from(vram_mib) * LEAST_PERCENT_BY_DRIVER => {
            (Cleaned::Scrubbed, format!("{}; its driver keeps the rest", reach(mib)))
        }
        VmScrub::Covered { mib } => only_reset(&format!("{why}, and {}", reach(mib))),
        VmScrub::Impossible(ref cause) => only_reset(&format!("{why}, and no scrub VM could do it: {cause}")),
        VmScrub::Faulty(ref cause) => bail!("its scrub VM found a fault: {cause}"),
    })
}

impl Cards {
    /// Notes the level that each card has reached, and checks its link.
    pub(super) async fn scrub(&self, members: &[Entry], cards: &[Card]) -> Result<()> {
        let by_bars = join_all(members.iter().zip(cards).map(|(entry, card)| self.scrub_by_bar(entry, card))).await;
        let (by_bars, mut by_vm) = (by_bars.into_iter().collect::<Result<Vec<_>>>()?, None);
        if by_bars.iter().any(|outcome| matches!(outcome, ByBar::OutOfReach(_))) {
            let take = |(entry, card): (&Entry, &Card)| Taken { id: entry.record.id.clone(), card: card.clone() };
            by_vm = Some(self.scrub_vms.scrub(&Vec::from_iter(members.iter().zip(cards).map(take))).await);
            reset(cards).await?;
        }
        for ((entry, card), by_bar) in members.iter().zip(cards).zip(by_bars) {
            let (level, note) = match (&by_bar, &by_vm) {
                (ByBar::Done(level), _) => (*level, String::new()),
                (ByBar::NotTried(why), _) => only_reset(why),
                (ByBar::OutOfReach(why), Some(outcome)) => after_vm(outcome, card.model.vram_mib, why)?,
                (ByBar::OutOfReach(why), None) => only_reset(why),
            };
            let width = card.physical.link_widths().map(|(now, _)| now);
            health::check_width(entry.record.link_width, width).with_context(|| card.address.clone())?;
            let note_it = |Entry { record, .. }: &mut Entry| {
                record.set_cleaned(level);
                record.note = note.clone();
                record.scrubbable |= matches!(by_bar, ByBar::Done(_));
                record.link_width = record.link_width.or(width);
            };
            self.change_each(|other| other.record.id == entry.record.id, note_it).await;
        }
        Ok(())
    }

    async fn scrub_by_bar(&self, entry: &Entry, card: &Card) -> Result<ByBar> {
        let (address, vram_mib) = (&card.address, card.model.vram_mib);
        match card.form {
            _ if !self.hygiene.scrub => return Ok(ByBar::NotTried("its host has --no-scrub")),
            Form::Mediated | Form::VendorVirtual => {
                return Ok(ByBar::NotTried("its memory is managed by its vendor's driver"));
            }
            _ if vram_mib == 0 => {
                return Ok(ByBar::NotTried("its memory size is unknown; add its model to gpu_models"));
            }
            _ => {}
        }
        let read_all = self.hygiene.required == Cleaned::Verified;
        let job = Job::Scrub(Scrub { device: card.device_dir(address), vram_mib, read_all });
        Ok(match job.run().await.with_context(|| format!("the scrub of {address} failed"))? {
            Some(Scrubbed::Verified) => ByBar::Done(Cleaned::Verified),
            Some(Scrubbed::Sampled) => ByBar::Done(Cleaned::Scrubbed),
            Some(Scrubbed::BarTooSmall(why)) => ByBar::OutOfReach(why),
            Some(Scrubbed::Reached(mib)) if !entry.record.scrubbable => {
                ByBar::OutOfReach(format!("its BAR reaches {} of {}", format_mib(mib), format_mib(vram_mib)))
            }
            _ => bail!("the scrub of {address} failed: part of its memory no longer holds what is written"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scrub_vm_earns_a_card_only_the_level_that_it_has_shown() {
        let level = |outcome| after_vm(&outcome, 1000, "").ok().map(|(level, _)| level);
        let levels = [1000, 850, 849].map(|mib| level(VmScrub::Covered { mib }).unwrap());
        assert_eq!(levels, [Cleaned::Verified, Cleaned::Scrubbed, Cleaned::Reset]);
        assert_eq!(level(VmScrub::Impossible(String::new())), Some(Cleaned::Reset));
        assert_eq!(level(VmScrub::Faulty(String::new())), None);
    }
}
