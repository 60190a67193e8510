//! The backlog: cards that need a scrub VM and have not had one. A loop gets the image for each such card, and then
//! sends the card to be cleaned again.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::Cards;
use super::entry::CardEntry;
use super::scrub_vm::root_digest;
use crate::records::card_record::{Backlog, Step};

const INTERVAL: Duration = Duration::from_secs(1);

impl Cards {
    pub(super) async fn run_backlog_loop(self: Arc<Self>) {
        loop {
            // Try the change on a copy first, so that the GPU state file is written only if something changes.
            let mut preview = self.entries.borrow().clone();
            if self.advance_backlog(&mut preview) {
                self.change(|all| {
                    self.advance_backlog(all);
                })
                .await;
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    /// Updates what each card waits for, and marks the units that can be scrubbed now as dirty. Returns whether
    /// anything changed.
    fn advance_backlog(&self, all: &mut [CardEntry]) -> bool {
        let mut has_changed = false;
        for entry in all.iter_mut().filter(|entry| entry.record.wanted) {
            let before = (entry.record.backlog(), entry.record.waits_for.clone());
            self.update_backlog(entry);
            has_changed |= before != (entry.record.backlog(), entry.record.waits_for.clone());
        }
        let ready = all.iter().filter(|entry| self.can_start_scrub(all, entry));
        let units: BTreeSet<_> = ready.map(|entry| entry.unit().to_owned()).collect();
        for entry in all.iter_mut().filter(|entry| units.contains(entry.unit())) {
            entry.record.set_step(Step::Dirty);
        }
        has_changed || !units.is_empty()
    }

    /// Whether the card's image has arrived, and nothing else has its unit.
    pub(super) fn can_start_scrub(&self, all: &[CardEntry], entry: &CardEntry) -> bool {
        let is_idle = |member: &CardEntry| {
            member.record.step() == Step::Free && member.record.holder_vm_id.is_empty() && !member.is_quarantined()
        };
        entry.is_ready_to_scrub() && all.iter().filter(|member| member.unit() == entry.unit()).all(is_idle)
    }

    /// Looks for the image of a card that lacks its scrub, starts to build it if need be, and says what the card waits
    /// for.
    pub(super) fn update_backlog(&self, entry: &mut CardEntry) {
        let record = &mut entry.record;
        let Some(card) = &entry.card else { return };
        if record.backlog() == Backlog::NoBacklog {
            return;
        }
        let (backlog, awaited) = match self.scrub_vms.image_for(&card.model) {
            None => (Backlog::WaitsForImage, self.scrub_vms.request_image_for(&card.model)),
            Some(image) if record.backlog() == Backlog::ScrubFailed && record.failed_image == root_digest(&image) => {
                (Backlog::ScrubFailed, format!("a new build of the image {}, or for `gpu release`", image.name))
            }
            Some(_) => (Backlog::ReadyToScrub, "a scrub VM, which starts as soon as the card is free".to_owned()),
        };
        record.set_backlog(backlog);
        record.waits_for = awaited;
    }
}
