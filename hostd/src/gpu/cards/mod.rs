//! The cards that this host offers, and the condition of each.
//!
//! ```text
//! RETURNED ─► RESETTING ─► SCRUBBING ─► FREE ─► ASSIGNED ─► DIRTY ─► RESETTING ...
//!    ▲            └─ any failure: DIRTY and quarantined, until `gpu release`
//!    └─ from FREE: reclaimed, no longer named, or the host goes down
//! ```
//!
//! A card stays ASSIGNED while its VM reboots. A FREE card that still lacks its scrub becomes DIRTY again as soon as
//! the host has an image for a scrub VM.
//!
//! Callers only change the ledger. `run_cleaning_loop` does what the ledger then calls for, so it resumes after any crash.

mod backlog;
mod cleaning;
mod entry;
mod health;
mod scrub;
mod scrub_vm;
mod selection;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use gpucloud_api::link::{GpuOrder, HealthReport, HostGpu};
use gpucloud_api::v1::GpuModel;
use gpucloud_api::v1::gpu::Cleaned;
use gpucloud_common::ids::VmId;
use tokio::sync::{Mutex, watch};

use self::entry::CardEntry;
pub use self::scrub_vm::{ScrubRequest, ScrubVmRunner};
pub use self::selection::{GpuWish, Gpus};
use super::survey::{Card, CardType};
use crate::records::GpuStateFile;
use crate::records::card_record::{Backlog, Step};

#[derive(Debug, Clone, Copy)]
pub struct Hygiene {
    pub scrub: bool,
    /// What a card must have had before it changes tenant.
    pub required: Cleaned,
}

pub struct Cards {
    directory: PathBuf,
    wish: GpuWish,
    hygiene: Hygiene,
    scrub_vms: Box<dyn ScrubVmRunner>,
    entries: watch::Sender<Vec<CardEntry>>,
    /// Held from reading the entries until their change is on disk.
    writing: Mutex<()>,
    /// Every card goes back to the host.
    is_closing: bool,
    pub health: watch::Sender<HealthReport>,
    _locks: Vec<File>,
}

/// A card as a VM gets it.
#[derive(Debug, Clone, Default)]
pub struct VmCard {
    pub id: String,
    pub card: Card,
    pub has_bus_reset: bool,
}

impl VmCard {
    fn of(entry: &CardEntry) -> Option<Self> {
        Some(Self { id: entry.record.id.clone(), card: entry.card.clone()?, has_bus_reset: entry.record.has_bus_reset })
    }
}

impl Cards {
    /// `holders` are the VMs that have a run to finish. Work on the cards starts at once.
    pub async fn start(
        directory: &Path,
        gpus: Gpus,
        hygiene: Hygiene,
        scrub_vms: Box<dyn ScrubVmRunner>,
        holders: &[VmId],
    ) -> Result<Arc<Self>> {
        let cards = Arc::new(Self {
            directory: directory.to_owned(),
            wish: gpus.wish,
            hygiene,
            scrub_vms,
            entries: watch::Sender::new(gpus.entries),
            writing: Mutex::default(),
            is_closing: gpus.is_closing,
            health: watch::Sender::default(),
            _locks: gpus.locks,
        });
        let recover = |entries: &mut Vec<CardEntry>| {
            for entry in entries {
                entry.record.kept_because.clear();
                if !holders.contains(&(&entry.record.holder_vm_id).into()) {
                    entry.release_from_vm();
                    entry.record.holder_vm_id.clear();
                }
                // The operator may have mended what kept a scrub VM from working.
                if entry.record.backlog() != Backlog::NoBacklog {
                    entry.record.set_backlog(Backlog::WaitsForImage);
                }
                if entry.card.is_none() && entry.record.wanted && entry.is_real() {
                    entry.quarantine(health::GONE);
                }
            }
        };
        cards.change(recover).await;
        tokio::spawn(cards.clone().run_cleaning_loop());
        tokio::spawn(cards.clone().run_health_loop());
        tokio::spawn(cards.clone().run_backlog_loop());
        Ok(cards)
    }

    /// Takes effect only if it is on disk.
    async fn try_change<T>(&self, change: impl FnOnce(&mut Vec<CardEntry>) -> Result<T>) -> Result<T> {
        let _writing = self.writing.lock().await;
        let mut entries = self.entries.borrow().clone();
        let outcome = change(&mut entries)?;
        self.save(&entries).await?;
        self.entries.send_replace(entries);
        Ok(outcome)
    }

    /// Takes effect even if the disk is full. What stays on disk is then no cleaner than the card.
    async fn change(&self, change: impl FnOnce(&mut Vec<CardEntry>)) {
        let _writing = self.writing.lock().await;
        let mut entries = self.entries.borrow().clone();
        change(&mut entries);
        if let Err(error) = self.save(&entries).await {
            tracing::warn!("cannot save the GPUs' ledger: {error:#}");
        }
        self.entries.send_replace(entries);
    }

    async fn change_each(&self, is_selected: impl Fn(&CardEntry) -> bool, change: impl FnMut(&mut CardEntry)) {
        if self.entries.borrow().iter().any(&is_selected) {
            self.change(|entries| entries.iter_mut().filter(|entry| is_selected(entry)).for_each(change)).await;
        }
    }

    async fn save(&self, entries: &[CardEntry]) -> Result<()> {
        let cards = entries.iter().map(|entry| entry.record.clone()).collect();
        let selection = self.wish.real.clone();
        let nvlinks = self.wish.nvlinks.clone();
        GpuStateFile { cards, selection, nvlinks, ..GpuStateFile::default() }.save(&self.directory).await
    }

    /// Waits until there is no more to do for any card that `is_selected`.
    async fn wait_until_settled(&self, is_selected: impl Fn(&CardEntry) -> bool) {
        let is_settled = |all: &Vec<CardEntry>| {
            all.iter().filter(|e| is_selected(e)).all(|e| self.pending_work(all, e.unit()).is_none())
        };
        self.entries.subscribe().wait_for(is_settled).await.expect("the sender is ours");
    }

    /// Wakes whenever a card changes.
    pub fn changes(&self) -> watch::Receiver<impl Sized + use<>> {
        self.entries.subscribe()
    }

    pub fn inventory(&self) -> (Vec<HostGpu>, Vec<GpuModel>) {
        let all = self.entries.borrow();
        let offered = || all.iter().filter(|entry| entry.record.wanted);
        let mut models: Vec<_> = offered().filter_map(|entry| entry.record.model.clone()).collect();
        // Of two cards of one model, only one may have learned its memory size yet.
        models.sort_by(|a, b| a.name.cmp(&b.name).then(b.vram_mib.cmp(&a.vram_mib)));
        models.dedup_by(|a, b| a.name == b.name);
        (offered().map(|entry| entry.to_host_gpu(&all, self.hygiene.required)).collect(), models)
    }

    /// Waits until the cards at these addresses are as clean as they will get for this tenant, and holds them for the VM
    /// until [`give_back`](Self::give_back). A card's last tenant does not wait for a scrub that has yet to start.
    pub async fn reserve_when_clean(&self, vm: &VmId, tenant_id: &str, addresses: &[String]) -> Result<Vec<VmCard>> {
        let is_selected =
            |entry: &CardEntry| entry.record.wanted && addresses.iter().any(|address| entry.is_at(address));
        let must_wait = |all: &Vec<CardEntry>| {
            let will_be_scrubbed = |entry: &CardEntry| {
                let is_others = entry.restricted_tenant(self.hygiene.required).is_some_and(|only| only != tenant_id);
                is_others && self.can_start_scrub(all, entry)
            };
            let mut meant = all.iter().filter(|entry| is_selected(entry));
            meant.any(|entry| self.pending_work(all, entry.unit()).is_some() || will_be_scrubbed(entry))
        };
        loop {
            self.entries.subscribe().wait_for(|all| !must_wait(all)).await.expect("the sender is ours");
            let _writing = self.writing.lock().await;
            if must_wait(&self.entries.borrow()) {
                continue;
            }
            // A hold only keeps a scrub from starting, so it need not be on disk.
            self.entries.send_if_modified(|all| {
                for entry in all.iter_mut().filter(|entry| is_selected(entry) && entry.record.holder_vm_id.is_empty()) {
                    entry.record.holder_vm_id = vm.to_string();
                }
                !addresses.is_empty()
            });
            break;
        }
        let all = self.entries.borrow();
        let find = |address: &String| {
            let entry = all.iter().find(|entry| entry.record.wanted && entry.is_at(address));
            entry.and_then(VmCard::of).with_context(|| format!("this host no longer has the GPU {address}"))
        };
        addresses.iter().map(find).collect()
    }

    /// The controller has checked all this, but it does not know of a VM that is missing from its state, or of what
    /// has just happened to a card.
    pub async fn assign(&self, vm: &VmId, tenant_id: &str, cards: &[VmCard]) -> Result<()> {
        if cards.is_empty() {
            return Ok(());
        }
        self.try_change(|all| {
            for VmCard { id, card, .. } in cards {
                let index = all.iter().position(|entry| entry.record.id == *id).context("a GPU has vanished")?;
                self.check_assignable(all, &all[index], vm, tenant_id)
                    .with_context(|| format!("cannot have the GPU {}", card.address))?;
                let record = &mut all[index].record;
                record.set_step(Step::Assigned);
                record.is_lost = false;
                record.holder_vm_id = vm.to_string();
                record.last_tenant_id = tenant_id.to_owned();
            }
            Ok(())
        })
        .await?;
        for VmCard { card, .. } in cards.iter().filter(|taken| taken.card.card_type != CardType::Emulated) {
            tracing::info!(gpu = card.address, %vm, "assigned");
        }
        Ok(())
    }

    fn check_assignable(&self, all: &[CardEntry], entry: &CardEntry, vm: &VmId, tenant_id: &str) -> Result<()> {
        let record = &entry.record;
        let is_held = |entry: &CardEntry| ![vm.as_str(), ""].contains(&entry.record.holder_vm_id.as_str());
        let is_bridged = |other: &&CardEntry| !record.nvlink.is_empty() && other.record.nvlink == record.nvlink;
        if entry.is_quarantined() && !record.is_on_probation {
            bail!("it is quarantined: {}", record.quarantine);
        }
        ensure!(!record.reclaimed && !record.retest, "the operator has reclaimed it, or is testing it");
        // A VM that reboots has kept its cards.
        let is_available = matches!(record.step(), Step::Free | Step::Assigned) && !is_held(entry);
        ensure!(is_available, "another VM on its host still has it");
        let is_theirs = entry.restricted_tenant(self.hygiene.required).is_none_or(|only| only == tenant_id);
        ensure!(is_theirs, "it could not be cleaned as far as its host requires: {}", record.note);
        // A VM that only waits for its turn has not touched a FREE card.
        let is_strangers = |other: &CardEntry| {
            is_held(other) && other.record.step() != Step::Free && other.record.last_tenant_id != tenant_id
        };
        ensure!(!all.iter().filter(is_bridged).any(is_strangers), "NVLink joins it to another tenant's");
        Ok(())
    }

    /// Returns once each card of the VM is clean or quarantined. Its VMM must have exited.
    pub async fn release(&self, vm: &VmId) {
        let is_its = |entry: &CardEntry| entry.record.holder_vm_id == vm.as_str();
        self.change_each(is_its, CardEntry::release_from_vm).await;
        self.wait_until_settled(is_its).await;
        self.change_each(is_its, |entry| entry.record.holder_vm_id.clear()).await;
    }

    /// Keeps the VM's cards as they are, and from other VMs, until [`give_back`](Self::give_back).
    pub async fn keep_for(&self, vm: &VmId, reason: &str) {
        let is_its = |entry: &CardEntry| entry.record.holder_vm_id == vm.as_str();
        self.change_each(is_its, |entry| entry.record.kept_because = reason.to_owned()).await;
    }

    pub async fn quarantine_cards_of(&self, vm: &VmId, reason: &str) {
        self.change_each(|entry| entry.record.holder_vm_id == vm.as_str(), |entry| entry.quarantine(reason)).await;
    }

    /// What the VM's owner should hear about its cards.
    pub fn warnings_for(&self, vm: &VmId) -> Vec<String> {
        let all = self.entries.borrow();
        let bad = all.iter().filter(|entry| entry.record.holder_vm_id == vm.as_str() && entry.is_quarantined());
        bad.map(|CardEntry { record, .. }| format!("the GPU {} is quarantined: {}", record.address, record.quarantine))
            .collect()
    }

    pub async fn apply_orders(&self, orders: &[GpuOrder]) {
        let new_order = |entry: &CardEntry| {
            orders.iter().find(|o| o.gpu_id == entry.record.id && o.serial != entry.record.order_seen)
        };
        self.change_each(
            |entry| new_order(entry).is_some(),
            |entry| new_order(entry).into_iter().for_each(|order| entry.apply_order(order)),
        )
        .await;
    }

    pub async fn wait_until_idle(&self) {
        self.wait_until_settled(|_| true).await;
    }
}
