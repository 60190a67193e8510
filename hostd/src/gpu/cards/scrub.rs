//! Scrubs a unit's cards through their BARs, and records how clean each card has become.

use anyhow::{Context, Result, bail};
use futures_util::future::join_all;
use gpucloud_agent::CardScrubResult;
use gpucloud_api::v1::gpu::Cleaned;
use gpucloud_common::units::format_mib;

use super::cleaning::{Unit, devices_of};
use super::entry::CardEntry;
use super::{Cards, VmCard, health};
use crate::gpu::survey::{Card, CardType};
use crate::gpu::worker::{self, BarScrub, BarScrubbed, Inspection, InspectionResult, is_kernel_locked_down};
use crate::records::card_record::Backlog;
use crate::sysfs::NVIDIA;

/// A scrub VM must overwrite at least this much of a card's memory. It cannot reach all of it: a driver keeps some
/// memory for itself, and ECC takes a sixteenth on many cards.
const MIN_SCRUB_VM_PERCENT: u64 = 85;

/// How far the cleaning of a unit's cards has come.
#[derive(Default)]
pub struct UnitProgress {
    pub cards: Vec<CardProgress>,
}

pub struct CardProgress {
    /// The card's entry as it was when the scrub began.
    pub entry: CardEntry,
    pub vm_card: VmCard,
    pub status: ScrubStatus,
    /// What the card's ECC register showed after the reset.
    pub ecc_in_register: Option<bool>,
    /// A tenant has changed one of the card's modes.
    pub has_changed_mode: bool,
    /// A scrub VM has had the card, so the card has been reset again.
    pub was_in_scrub_vm: bool,
}

/// How far the scrub of one card has come.
pub enum ScrubStatus {
    ZeroedThroughBar,
    /// The operator has turned scrubbing off.
    Skipped,
    /// `why` says why the host could not scrub it by itself.
    NeedsScrubVm {
        why: String,
    },
    /// `image` is the digest of the scrub VM's root disk.
    HadScrubVm {
        why: String,
        image: String,
        result: CardScrubResult,
    },
}

impl UnitProgress {
    pub fn needs_scrub_vm(&self) -> bool {
        self.cards.iter().any(|card| matches!(card.status, ScrubStatus::NeedsScrubVm { .. }))
    }
}

impl CardProgress {
    /// The ECC mode that a scrub VM is to set. `None` leaves it as it is.
    pub fn wanted_ecc(&self) -> Option<bool> {
        let record = &self.entry.record;
        let has_changed = record.ecc_in_register.zip(self.ecc_in_register).is_some_and(|(before, now)| before != now);
        let original_in_register = if has_changed { record.ecc_in_register } else { None };
        record.ecc_in_driver.or(original_in_register)
    }
}

/// Returns the level that a card has reached, and why it reached no higher level.
///
/// A card is taken to have at least the memory that the catalogue gives it, whatever its driver reports.
fn level_after_scrub_vm(result: &CardScrubResult, catalogue_mib: u32, why: &str) -> Result<(Cleaned, String)> {
    let (mib, total_mib) = match *result {
        CardScrubResult::Covered { mib, total_mib, .. } => (mib, total_mib.max(catalogue_mib)),
        CardScrubResult::Impossible(ref cause) => {
            return Ok((Cleaned::Reset, format!("not scrubbed: {why}, and no scrub VM could do it: {cause}")));
        }
        CardScrubResult::Faulty(ref cause) => bail!("its scrub VM found a fault: {cause}"),
    };
    let coverage = format!("a scrub VM overwrote and read back {} of {}", format_mib(mib), format_mib(total_mib));
    Ok(if mib == 0 || u64::from(mib) * 100 < u64::from(total_mib) * MIN_SCRUB_VM_PERCENT {
        (Cleaned::Reset, format!("not scrubbed: {why}, and {coverage}"))
    } else if mib < total_mib {
        (Cleaned::Scrubbed, format!("{coverage}; its driver keeps the rest"))
    } else {
        (Cleaned::Verified, String::new())
    })
}

/// Waits for the card's firmware and reads its modes. With `scrub` it also scrubs the card through its BAR.
async fn inspect(entry: &CardEntry, card: &Card, scrub: Option<BarScrub>) -> Result<InspectionResult> {
    let is_whole_nvidia_card = card.card_type == CardType::Whole && card.physical.id.starts_with(NVIDIA);
    if !is_whole_nvidia_card && scrub.is_none() {
        return Ok(InspectionResult::default());
    }
    let inspection = Inspection {
        device: card.device_dir(&card.address),
        is_whole_nvidia_card,
        has_bus_reset: entry.record.has_bus_reset,
        ecc: entry.record.ecc_in_register,
        scrub,
    };
    worker::inspect(inspection).await.with_context(|| format!("the scrub of {} failed", card.address))
}

impl Cards {
    /// Inspects and scrubs each card of a unit that has just been reset.
    pub(super) async fn scrub_through_bars(&self, unit: &Unit, cards: &[Card]) -> Result<UnitProgress> {
        let members = self.members(unit);
        let inspect_all = async || {
            let inspections =
                members.iter().zip(cards).map(|(entry, card)| inspect(entry, card, self.bar_scrub_for(card).ok()));
            join_all(inspections).await.into_iter().collect::<Result<Vec<_>>>()
        };
        let is_confidential = |all: &[InspectionResult]| all.iter().any(|result| result.modes.confidential);
        let mut results = inspect_all().await?;
        if is_confidential(&results) {
            tracing::info!(gpu = cards[0].address, "turning confidential-computing mode off");
            worker::reset(devices_of(cards)).await?;
            results = inspect_all().await?;
            if is_confidential(&results) {
                bail!("it stays in confidential-computing mode; turn that off through the server's BMC");
            }
        }
        let progress = |((entry, card), result): ((CardEntry, &Card), InspectionResult)| CardProgress {
            vm_card: VmCard {
                id: entry.record.id.clone(),
                card: card.clone(),
                has_bus_reset: entry.record.has_bus_reset,
            },
            ecc_in_register: result.modes.ecc,
            has_changed_mode: result.modes.changed(entry.record.ecc_in_register).is_some(),
            status: self.status_after_inspection(card, result.scrubbed),
            was_in_scrub_vm: false,
            entry,
        };
        Ok(UnitProgress { cards: members.into_iter().zip(cards).zip(results).map(progress).collect() })
    }

    /// Returns the scrub to try through the card's BAR. If none is to be tried, the error is the card's status.
    fn bar_scrub_for(&self, card: &Card) -> Result<BarScrub, ScrubStatus> {
        let needs_scrub_vm = |why: &str| Err(ScrubStatus::NeedsScrubVm { why: why.to_owned() });
        if !self.hygiene.scrub {
            Err(ScrubStatus::Skipped)
        } else if matches!(card.card_type, CardType::Mediated | CardType::VendorVirtual) {
            needs_scrub_vm("its memory is managed by its vendor's driver")
        } else if card.model.vram_mib == 0 {
            needs_scrub_vm("its memory size is unknown")
        } else {
            Ok(BarScrub { vram_mib: card.model.vram_mib, read_all: self.hygiene.required == Cleaned::Verified })
        }
    }

    fn status_after_inspection(&self, card: &Card, scrubbed: Option<BarScrubbed>) -> ScrubStatus {
        match scrubbed {
            None => self.bar_scrub_for(card).err().unwrap_or(ScrubStatus::Skipped),
            Some(BarScrubbed::Zeroed { mib, took }) => {
                tracing::info!(gpu = card.address, mib, ms = took.as_millis(), "zeroed through its BAR");
                ScrubStatus::ZeroedThroughBar
            }
            Some(BarScrubbed::Reached(mib)) => {
                let why = format!("its BAR reaches {} of {}", format_mib(mib), format_mib(card.model.vram_mib));
                ScrubStatus::NeedsScrubVm { why }
            }
            Some(BarScrubbed::NeedsDriver(why)) => ScrubStatus::NeedsScrubVm { why },
        }
    }

    /// Checks the cards once more, and notes the level that each has reached.
    pub(super) async fn record_cleaning(&self, progress: UnitProgress) -> Result<()> {
        if progress.cards.iter().any(|card| card.was_in_scrub_vm) {
            let cards: Vec<_> = progress.cards.iter().map(|card| card.vm_card.card.clone()).collect();
            worker::wait_for_closing_reset(devices_of(&cards)).await?;
        }
        join_all(progress.cards.iter().map(|card| self.record_card(card))).await.into_iter().collect()
    }

    async fn record_card(&self, progress: &CardProgress) -> Result<()> {
        let card = &progress.vm_card.card;
        let (level, note) = match &progress.status {
            ScrubStatus::ZeroedThroughBar if self.hygiene.required == Cleaned::Verified => {
                (Cleaned::Verified, String::new())
            }
            ScrubStatus::ZeroedThroughBar => (Cleaned::Scrubbed, String::new()),
            ScrubStatus::Skipped => (Cleaned::Reset, "not scrubbed: its host has --no-scrub".to_owned()),
            ScrubStatus::NeedsScrubVm { why } => (Cleaned::Reset, format!("not scrubbed: {why}")),
            ScrubStatus::HadScrubVm { why, result, .. } => level_after_scrub_vm(result, card.model.vram_mib, why)?,
        };
        // Under lockdown an inspection resets the card again, so there it is done only to check a changed mode.
        if progress.was_in_scrub_vm && (progress.has_changed_mode || !is_kernel_locked_down()) {
            let modes = inspect(&progress.entry, card, None).await?.modes;
            if level > Cleaned::Reset
                && let Some(mode) = modes.changed(progress.entry.record.ecc_in_register)
            {
                bail!(
                    "the {mode} mode of {} could not be restored; run `gcloudctl gpu reclaim`, restore the mode on the host, and run `gcloudctl gpu release`",
                    card.address
                );
            }
        }
        let width = card.physical.link_widths().map(|(now, _)| now);
        health::check_width(progress.entry.record.link_width, width).with_context(|| card.address.clone())?;

        let record_result = |entry: &mut CardEntry| {
            let record = &mut entry.record;
            record.set_cleaned(level);
            record.note = note.clone();
            record.reset_works = true;
            record.link_width = record.link_width.or(width);
            record.ecc_in_register = record.ecc_in_register.or(progress.ecc_in_register);
            record.waits_for.clear();
            record.set_backlog(Backlog::NoBacklog);
            match &progress.status {
                ScrubStatus::NeedsScrubVm { .. } => record.set_backlog(Backlog::WaitsForImage),
                ScrubStatus::HadScrubVm { image, .. } if level == Cleaned::Reset => {
                    record.set_backlog(Backlog::ScrubFailed);
                    record.failed_image = image.clone();
                }
                ScrubStatus::HadScrubVm { result: CardScrubResult::Covered { total_mib, ecc, .. }, .. } => {
                    record.ecc_in_driver = progress.wanted_ecc().or(*ecc);
                    entry.learn_memory_size(*total_mib);
                }
                _ => {}
            }
            self.update_backlog(entry);
        };
        self.change_each(|entry| entry.record.id == progress.vm_card.id, record_result).await;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scrub_vm_earns_a_card_only_the_level_that_it_has_shown() {
        let level = |result| level_after_scrub_vm(&result, 500, "").ok().map(|(level, _)| level);
        let levels =
            [1000, 850, 849].map(|mib| level(CardScrubResult::Covered { mib, total_mib: 1000, ecc: None }).unwrap());
        assert_eq!(levels, [Cleaned::Verified, Cleaned::Scrubbed, Cleaned::Reset]);
        assert_eq!(level(CardScrubResult::Covered { mib: 100, total_mib: 100, ecc: None }), Some(Cleaned::Reset));
        assert_eq!(level(CardScrubResult::Impossible(String::new())), Some(Cleaned::Reset));
        assert_eq!(level(CardScrubResult::Faulty(String::new())), None);
    }
}
