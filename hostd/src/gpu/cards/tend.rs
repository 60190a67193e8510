//! Does what the ledger calls for, one unit at a time and units side by side.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use gpucloud_api::v1::gpu::Cleaned;
use tokio::task::JoinSet;

use super::entry::{Entry, recognise};
use super::{Cards, health};
use crate::gpu::survey::{Card, refuse_if_held};
use crate::gpu::sysfs::VFIO_DRIVER;
use crate::gpu::worker::{Job, Move};
use crate::run::blocking;
use crate::stored::card_record::Step;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    Clean,
    /// Look at the machine again, then clean.
    Retest,
    Return,
}

/// The ids of a unit's cards.
type Unit = Vec<String>;

pub(super) async fn reset(cards: &[Card]) -> Result<()> {
    let dirs = |functions: fn(&Card) -> Vec<&String>| {
        cards.iter().flat_map(|card| functions(card).into_iter().map(|f| card.device_dir(f))).collect()
    };
    let devices = dirs(|card| [&card.address].into_iter().chain(&card.nvswitches).collect());
    let unit = dirs(|card| card.functions.iter().chain(&card.nvswitches).collect());
    Job::Reset { devices, unit }.run().await.map(drop).context("the reset failed")
}

impl Cards {
    /// A need lasts until the last step of its work is in the ledger.
    pub(super) fn need(&self, all: &[Entry], unit: &str) -> Option<Need> {
        let any = |test: fn(&Entry) -> bool| all.iter().filter(|entry| entry.unit() == unit).any(test);
        let is_leaving = self.is_closing || any(|e| e.record.reclaimed || !e.record.wanted);
        match () {
            () if any(|entry| entry.record.step() == Step::Assigned) => None,
            () if any(|entry| entry.record.retest) => Some(Need::Retest),
            // Touching a faulty card can hang the machine, so only the operator's word does.
            () if any(Entry::is_quarantined) && !any(|entry| entry.record.reclaimed) => None,
            () if is_leaving => any(|entry| entry.record.step() != Step::Returned).then_some(Need::Return),
            () => any(|entry| entry.record.step() != Step::Free).then_some(Need::Clean),
        }
    }

    pub(super) async fn tend(self: Arc<Self>) {
        let mut changes = self.entries.subscribe();
        let (mut jobs, mut busy) = (JoinSet::new(), BTreeSet::new());
        loop {
            let all = changes.borrow_and_update().clone();
            for name in all.iter().map(Entry::unit).collect::<BTreeSet<_>>() {
                let unit: Unit = all.iter().filter(|e| e.unit() == name).map(|e| e.record.id.clone()).collect();
                if let Some(need) = self.need(&all, name).filter(|_| unit.iter().all(|id| !busy.contains(id))) {
                    busy.extend(unit.clone());
                    let cards = self.clone();
                    jobs.spawn(async move {
                        cards.meet(need, &unit).await;
                        unit
                    });
                }
            }
            tokio::select! {
                _ = changes.changed() => {}
                Some(done) = jobs.join_next() => {
                    let unit = done.expect("the work does not panic");
                    busy.retain(|id| !unit.contains(id));
                }
            }
        }
    }

    fn members(&self, unit: &Unit) -> Vec<Entry> {
        self.entries.borrow().iter().filter(|entry| unit.contains(&entry.record.id)).cloned().collect()
    }

    async fn change_unit(&self, unit: &Unit, change: impl FnMut(&mut Entry)) {
        self.change_each(|entry| unit.contains(&entry.record.id), change).await;
    }

    async fn meet(&self, need: Need, unit: &Unit) {
        let cleaned = match need {
            Need::Return if self.members(unit).iter().all(|entry| entry.record.step() == Step::Free) => Ok(()),
            Need::Retest => {
                async {
                    self.look_again(unit).await?;
                    self.clean(unit).await
                }
                .await
            }
            _ => self.clean(unit).await,
        };
        let returned = if need == Need::Return { self.return_to_host(unit).await } else { Ok(()) };
        self.change_unit(unit, |entry| {
            // A quarantine that the operator ordered meanwhile has cleared this flag, and stands.
            if need == Need::Retest && std::mem::take(&mut entry.record.retest) {
                entry.record.quarantine.clear();
            }
            if let Err(error) = &cleaned {
                entry.quarantine(&format!("{error:#}"));
                entry.record.set_cleaned(Cleaned::Unspecified);
            }
            if let Err(error) = &returned {
                (entry.record.reclaimed, entry.record.quarantine) = (false, String::new());
                entry.quarantine(&format!("{error:#}"));
            }
            entry.record.set_step(match need {
                // The operator may want a faulty card back to examine it.
                Need::Return if returned.is_ok() => Step::Returned,
                Need::Clean | Need::Retest if cleaned.is_ok() => Step::Free,
                _ => Step::Dirty,
            });
            if entry.is_real() && cleaned.is_ok() && returned.is_ok() {
                let level = entry.record.cleaned().as_str_name().to_lowercase();
                let whose = if need == Need::Return { ", and the host's again" } else { "" };
                tracing::info!(gpu = entry.record.address, "clean ({level}){whose}");
            }
        })
        .await;
    }

    /// The card may have come back, at another address or in another group. Other units are left as they are.
    async fn look_again(&self, unit: &Unit) -> Result<()> {
        if !self.members(unit).iter().any(Entry::is_real) {
            return Ok(());
        }
        let (wish, mut seen) = (self.wish.clone(), self.entries.borrow().clone());
        let known: Vec<_> = seen.iter().map(|entry| entry.record.clone()).collect();
        let survey = blocking(move || wish.survey(&known)).await?;
        recognise(&mut seen, &survey.cards);
        self.change_unit(unit, |entry| {
            entry.card = seen.iter().find(|now| now.record.id == entry.record.id).and_then(|now| now.card.clone());
            entry.record.link_width = None;
            entry.note_description();
        })
        .await;
        let members = self.members(unit);
        for card in members.iter().filter_map(|entry| entry.card.as_ref()) {
            if let Some(obstacle) = survey.problems.first() {
                bail!("{obstacle}");
            }
            let is_member =
                |other: &Card| members.iter().any(|entry| entry.record.wanted && entry.is_at(&other.address));
            if let Some(other) = survey.cards.iter().find(|other| other.unit == card.unit && !is_member(other)) {
                bail!(Entry::tied_to(other));
            }
        }
        Ok(())
    }

    async fn clean(&self, unit: &Unit) -> Result<()> {
        let members = self.members(unit);
        if !members.iter().any(Entry::is_real) {
            return Ok(());
        }
        let cards: Vec<_> = members.iter().map(|e| e.card.clone().context(health::GONE)).collect::<Result<_>>()?;
        if let Some(obstacle) = cards.iter().find_map(|card| card.problems.first()) {
            bail!("{obstacle}");
        }
        self.enter(unit, Step::Resetting).await?;
        self.bind(unit, &cards).await?;
        reset(&cards).await?;
        if self.hygiene.scrub {
            self.enter(unit, Step::Scrubbing).await?;
        }
        self.scrub(&members, &cards).await
    }

    /// Puts the step on disk, with how to undo the binding that may follow.
    async fn enter(&self, unit: &Unit, step: Step) -> Result<()> {
        self.try_change(|all| {
            for Entry { record, card } in all.iter_mut().filter(|entry| unit.contains(&entry.record.id)) {
                record.set_step(step);
                let plan = |address: &String| {
                    let earlier = record.bindings.iter().find(|old| old.address == *address && !old.has_host_driver());
                    earlier.cloned().unwrap_or_else(|| Move::plan(address))
                };
                record.bindings = card.iter().flat_map(Card::to_bind).map(plan).collect();
            }
            Ok(())
        })
        .await?;
        for entry in self.members(unit) {
            tracing::info!(gpu = entry.record.address, "{}", step.as_str_name().to_lowercase());
        }
        Ok(())
    }

    fn moves(&self, unit: &Unit) -> Vec<Move> {
        self.members(unit).into_iter().flat_map(|entry| entry.record.bindings).collect()
    }

    /// All functions, or none.
    async fn bind(&self, unit: &Unit, cards: &[Card]) -> Result<()> {
        let moves = self.moves(unit);
        if moves.iter().all(Move::is_ready) {
            return Ok(());
        }
        let cards = cards.to_vec();
        blocking(move || cards.iter().try_for_each(refuse_if_held)).await?;
        let bound = Job::Bind(moves.clone()).run().await;
        if bound.is_err()
            && let Err(error) = Job::Return(moves).run().await
        {
            tracing::warn!("cannot undo a failed binding: {error:#}");
        }
        bound.map(drop).with_context(|| format!("it cannot be bound to {VFIO_DRIVER}"))
    }

    async fn return_to_host(&self, unit: &Unit) -> Result<()> {
        let mut moves = self.moves(unit);
        // A card that was on vfio-pci from the start stays there, unless the operator asks for it.
        if self.members(unit).iter().any(|entry| entry.record.reclaimed) {
            moves.iter_mut().filter(|m| m.previous_driver == VFIO_DRIVER).for_each(|m| m.previous_driver.clear());
        }
        if !moves.is_empty() {
            Job::Return(moves).run().await.context("it cannot be given back to the host's driver")?;
        }
        self.change_unit(unit, |entry| entry.record.bindings.clear()).await;
        Ok(())
    }
}
