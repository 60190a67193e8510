//! The cards that this host offers, and the condition of each.
//!
//! ```text
//! RETURNED ─► RESETTING ─► SCRUBBING ─► FREE ─► ASSIGNED ─► DIRTY ─► RESETTING ...
//!    ▲            └─ any failure: DIRTY and quarantined, until `gpu release`
//!    └─ from FREE: reclaimed, no longer named, or the host goes down
//! ```
//!
//! Callers only change the ledger. `tend` does what the ledger then calls for, so it resumes after any crash.

mod entry;
mod health;
mod scrub;
mod selection;
mod tend;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use entry::Entry;
use gpucloud_api::ids::VmId;
use gpucloud_api::link::{GpuOrder, HealthReport, HostGpu};
use gpucloud_api::v1::GpuModel;
use gpucloud_api::v1::gpu::Cleaned;
pub use selection::{GpuWish, Gpus};
use tokio::sync::{Mutex, watch};

use super::survey::{Card, Form};
use crate::stored::Ledger;
use crate::stored::card_record::Step;
use crate::vm::ScrubVms;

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
    scrub_vms: ScrubVms,
    entries: watch::Sender<Vec<Entry>>,
    /// Held from reading the entries until their change is on disk.
    writing: Mutex<()>,
    /// Every card goes back to the host.
    is_closing: bool,
    pub health: watch::Sender<HealthReport>,
    _locks: Vec<File>,
}

/// A card as a VM gets it.
pub struct Taken {
    pub id: String,
    pub card: Card,
}

impl Cards {
    /// `holders` are the VMs that have a run to finish. Work on the cards starts at once.
    pub async fn start(
        directory: &Path,
        gpus: Gpus,
        hygiene: Hygiene,
        scrub_vms: ScrubVms,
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
        let recover = |entries: &mut Vec<Entry>| {
            for entry in entries {
                if !holders.contains(&(&entry.record.holder_vm_id).into()) {
                    entry.let_go();
                    entry.record.holder_vm_id.clear();
                }
                if entry.card.is_none() && entry.record.wanted && entry.is_real() {
                    entry.quarantine(health::GONE);
                }
            }
        };
        cards.change(recover).await;
        tokio::spawn(cards.clone().tend());
        tokio::spawn(cards.clone().watch_health());
        Ok(cards)
    }

    /// Takes effect only if it is on disk.
    async fn try_change<T>(&self, change: impl FnOnce(&mut Vec<Entry>) -> Result<T>) -> Result<T> {
        let _writing = self.writing.lock().await;
        let mut entries = self.entries.borrow().clone();
        let outcome = change(&mut entries)?;
        self.save(&entries).await?;
        self.entries.send_replace(entries);
        Ok(outcome)
    }

    /// Takes effect even if the disk is full. What stays on disk is then no cleaner than the card.
    async fn change(&self, change: impl FnOnce(&mut Vec<Entry>)) {
        let _writing = self.writing.lock().await;
        let mut entries = self.entries.borrow().clone();
        change(&mut entries);
        if let Err(error) = self.save(&entries).await {
            tracing::warn!("cannot save the GPUs' ledger: {error:#}");
        }
        self.entries.send_replace(entries);
    }

    async fn change_each(&self, is_meant: impl Fn(&Entry) -> bool, change: impl FnMut(&mut Entry)) {
        if self.entries.borrow().iter().any(&is_meant) {
            self.change(|entries| entries.iter_mut().filter(|entry| is_meant(entry)).for_each(change)).await;
        }
    }

    async fn save(&self, entries: &[Entry]) -> Result<()> {
        let cards = entries.iter().map(|entry| entry.record.clone()).collect();
        let (selection, nvlinks) = (self.wish.real.clone(), self.wish.nvlinks.clone());
        Ledger { cards, selection, nvlinks, ..Ledger::default() }.save(&self.directory).await
    }

    /// Waits until there is no more to do for any card that `is_meant`.
    async fn until_settled(&self, is_meant: impl Fn(&Entry) -> bool) {
        let is_settled =
            |all: &Vec<Entry>| all.iter().filter(|e| is_meant(e)).all(|e| self.need(all, e.unit()).is_none());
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
        models.sort_by(|a, b| a.name.cmp(&b.name));
        models.dedup_by(|a, b| a.name == b.name);
        (offered().map(|entry| entry.to_host_gpu(&all, self.hygiene.required)).collect(), models)
    }

    /// Waits until nothing is being done to the cards at these addresses.
    pub async fn when_clean(&self, addresses: &[String]) -> Result<Vec<Taken>> {
        self.until_settled(|entry| addresses.iter().any(|address| entry.is_at(address))).await;
        let all = self.entries.borrow();
        let find = |address: &String| {
            let entry = all.iter().find(|entry| entry.record.wanted && entry.is_at(address));
            let taken = entry.and_then(|entry| Some(Taken { id: entry.record.id.clone(), card: entry.card.clone()? }));
            taken.with_context(|| format!("this host no longer has the GPU {address}"))
        };
        addresses.iter().map(find).collect()
    }

    /// The controller has checked all this, but it does not know of a VM that is missing from its state, or of what
    /// has just happened to a card.
    pub async fn assign(&self, vm: &VmId, tenant_id: &str, cards: &[Taken]) -> Result<()> {
        if cards.is_empty() {
            return Ok(());
        }
        self.try_change(|all| {
            for Taken { id, card } in cards {
                let index = all.iter().position(|entry| entry.record.id == *id).context("a GPU has vanished")?;
                self.check_open(all, &all[index], vm, tenant_id)
                    .with_context(|| format!("cannot have the GPU {}", card.address))?;
                let record = &mut all[index].record;
                record.set_step(Step::Assigned);
                (record.holder_vm_id, record.last_tenant_id) = (vm.to_string(), tenant_id.to_owned());
            }
            Ok(())
        })
        .await?;
        for Taken { card, .. } in cards.iter().filter(|taken| taken.card.form != Form::Emulated) {
            tracing::info!(gpu = card.address, %vm, "assigned");
        }
        Ok(())
    }

    fn check_open(&self, all: &[Entry], entry: &Entry, vm: &VmId, tenant_id: &str) -> Result<()> {
        let record = &entry.record;
        let is_held = |entry: &Entry| ![vm.as_str(), ""].contains(&entry.record.holder_vm_id.as_str());
        let is_bridged = |other: &&Entry| !record.nvlink.is_empty() && other.record.nvlink == record.nvlink;
        if entry.is_quarantined() {
            bail!("it is quarantined: {}", record.quarantine);
        }
        ensure!(!record.reclaimed && !record.retest, "the operator has reclaimed it, or is testing it");
        ensure!(record.step() == Step::Free && !is_held(entry), "another VM on its host still has it");
        let is_theirs = entry.only_for(self.hygiene.required).is_none_or(|only| only == tenant_id);
        ensure!(is_theirs, "it could not be cleaned as far as its host requires");
        let is_strangers = |other: &Entry| is_held(other) && other.record.last_tenant_id != tenant_id;
        ensure!(!all.iter().filter(is_bridged).any(is_strangers), "NVLink joins it to another tenant's");
        Ok(())
    }

    /// Returns once each card of the VM is clean or quarantined. Its VMM must have exited.
    pub async fn give_back(&self, vm: &VmId) {
        let is_its = |entry: &Entry| entry.record.holder_vm_id == vm.as_str();
        self.change_each(is_its, Entry::let_go).await;
        self.until_settled(is_its).await;
        self.change_each(is_its, |entry| entry.record.holder_vm_id.clear()).await;
    }

    pub async fn quarantine_those_of(&self, vm: &VmId, reason: &str) {
        self.change_each(|entry| entry.record.holder_vm_id == vm.as_str(), |entry| entry.quarantine(reason)).await;
    }

    /// What the VM's owner should hear about its cards.
    pub fn warnings_for(&self, vm: &VmId) -> Vec<String> {
        let all = self.entries.borrow();
        let bad = all.iter().filter(|entry| entry.record.holder_vm_id == vm.as_str() && entry.is_quarantined());
        bad.map(|Entry { record, .. }| format!("the GPU {} is quarantined: {}", record.address, record.quarantine))
            .collect()
    }

    pub async fn obey(&self, orders: &[GpuOrder]) {
        let news =
            |entry: &Entry| orders.iter().find(|o| o.gpu_id == entry.record.id && o.serial != entry.record.order_seen);
        self.change_each(
            |entry| news(entry).is_some(),
            |entry| news(entry).into_iter().for_each(|order| entry.obey(order)),
        )
        .await;
    }

    pub async fn until_idle(&self) {
        self.until_settled(|_| true).await;
    }
}
