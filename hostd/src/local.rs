//! This machine as a host.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use gpucloud_api::link::*;
use gpucloud_api::v1::gpu::{Cleaned, Kind};
use gpucloud_common::files;
use gpucloud_common::ids::{self, HostId, VmId};
use gpucloud_images::Cache;
use tokio::sync::watch;

use crate::gpu::cards::{Cards, Hygiene};
use crate::gpu::survey::Form;
use crate::gpu::sysfs;
use crate::library::{Library, intake};
use crate::membership::Uplink;
use crate::net::Networks;
use crate::reports::Reports;
use crate::share::watch::Filesystems;
use crate::storage::Storage;
use crate::stored::Record;
use crate::stores::{self, Workers};
use crate::streams::Duplex;
use crate::vm::{Facilities, Handle, RecordOrDamage, ScrubVms, Vm, load_record};
use crate::vmm::memory;
use crate::{Backend, Gpus, NetConfig, Platform, Rules, capacity};

const IMAGE_SCAN_INTERVAL: Duration = Duration::from_secs(1);

pub struct LocalConfig {
    pub name: String,
    pub gpus: Gpus,
    pub hygiene: Hygiene,
    pub platform: Platform,
    pub rules: Rules,
    pub net: NetConfig,
    pub images: Cache,
}

pub struct LocalHost {
    id: HostId,
    /// Without its images and GPUs, which change.
    inventory: Inventory,
    pub(crate) facilities: Arc<Facilities>,
    vms: Mutex<HashMap<VmId, Handle>>,
    pub(crate) workers: Workers,
    filesystems: Filesystems,
}

impl LocalHost {
    /// Adopts the VMs that an earlier daemon left running.
    pub async fn start(directory: &Path, config: LocalConfig) -> Result<Self> {
        let (host, recovered) = Self::recover(directory, config).await?;
        for (vm, _) in recovered {
            tokio::spawn(vm.run());
        }
        let facilities = host.facilities.clone();
        tokio::spawn(capacity::report_vitals(directory.to_owned(), facilities.cards.health.clone()));
        tokio::spawn(async move { tokio::join!(facilities.networks.tend(), facilities.images.tend()) });
        Ok(host)
    }

    /// Shuts down the VMs of a daemon that is not running, and gives its cards back. Returns how many VMs were up.
    pub async fn shut_down(directory: &Path) -> Result<usize> {
        // Nothing is launched, and each record says how its own run was set up.
        let idle = LocalConfig {
            name: String::new(),
            gpus: Gpus::to_give_back(directory)?,
            hygiene: Hygiene { scrub: true, required: Cleaned::Reset },
            platform: Platform::idle(),
            rules: Rules { boot_timeout: Duration::from_secs(3600), ..Rules::default() },
            net: NetConfig::default(),
            images: Cache::at(directory)?,
        };
        let (host, recovered) = Self::recover(directory, idle).await?;
        let were_running = join_all(recovered.into_iter().map(|(vm, handle)| vm.shut_down(handle))).await;
        host.facilities.cards.until_idle().await;
        Ok(were_running.into_iter().filter(|was_running| *was_running).count())
    }

    async fn recover(directory: &Path, config: LocalConfig) -> Result<(Self, Vec<(Vm, Handle)>)> {
        let storage = Storage::open(directory)?;
        let id = load_or_create_id(&directory.join("id"))?;
        let load = |id: VmId| Ok((load_record(&storage.vm_dir(&id))?, id));
        let records: Vec<_> = storage.vm_ids()?.into_iter().map(load).collect::<Result<_>>()?;
        let may_run = |record: &RecordOrDamage| record.as_ref().ok().is_none_or(|record| record.active.is_some());
        let holders: Vec<_> = records.iter().filter(|(record, _)| may_run(record)).map(|(_, id)| id.clone()).collect();
        intake::clean_up(&storage)?;
        let (images, platform) = (Arc::new(Library::new(config.images, storage.clone())), config.platform);
        let real_gpus = config.gpus.offered().filter(|card| card.form != Form::Emulated).count();
        let scrub_vms = ScrubVms::new(&storage, &images, &platform, config.rules.boot_timeout, real_gpus).await?;
        let findings = config.gpus.findings.clone();
        let cards = Cards::start(directory, config.gpus, config.hygiene, scrub_vms, &holders).await?;

        let mut inventory = Inventory {
            name: config.name,
            findings,
            gpus: cards.inventory().0,
            vmm: platform.vmm.kind.name().to_owned(),
            vmm_reason: platform.vmm.reason.clone(),
            confinement: platform.confinement(),
            accel: platform.accel.name().to_owned(),
            net: platform.net.name().to_owned(),
            serves_shares: platform.has_jails && crate::find_virtiofsd().is_ok(),
            firmware: platform.firmware().map(Into::into).collect(),
            release: gpucloud_common::node::RELEASE.to_owned(),
            ..Inventory::default()
        };
        let is_emulated = inventory.gpus.iter().any(|gpu| gpu.kind() == Kind::Emulated);
        let machine = capacity::measure(storage.room_for_disks_mib()?);
        capacity::offer(machine, memory::pool_mib(Path::new(sysfs::ROOT)), is_emulated, &mut inventory);
        let facilities = Arc::new(Facilities {
            images,
            storage,
            networks: Networks::new(id.clone(), directory, config.net).await?,
            platform,
            rules: config.rules,
            cards,
            runs: Mutex::default(),
            reports: Reports::default(),
        });
        let (mut recovered, mut handles) = (Vec::new(), HashMap::new());
        for (record, id) in records {
            let (mut vm, handle) = Vm::new(&facilities, id.clone());
            vm.recover(record).await?;
            handles.insert(id, handle.clone());
            recovered.push((vm, handle));
        }
        let (workers, filesystems) = Default::default();
        Ok((Self { id, inventory, facilities, vms: handles.into(), workers, filesystems }, recovered))
    }

    fn handle_of(&self, id: &str) -> Handle {
        let mut vms = self.vms.lock().unwrap();
        vms.retain(|_, handle| !handle.is_gone());
        let start = |id: &VmId| {
            let (vm, handle) = Vm::new(&self.facilities, id.clone());
            tokio::spawn(vm.load_and_run());
            handle
        };
        vms.entry(id.into()).or_insert_with_key(start).clone()
    }

    /// Of one that belongs to another host now.
    pub(crate) async fn discard_vm(&self, id: &str) -> Result<()> {
        ensure!(Record::load_in(&self.facilities.storage.dir_of(id))?.active.is_none(), "the VM runs on this host");
        let handle = self.handle_of(id);
        handle.order(VmOrder { goal: vm_order::Goal::Delete.into(), ..VmOrder::default() });
        handle.until_gone().await;
        Ok(())
    }
}

fn load_or_create_id(path: &Path) -> Result<HostId> {
    files::write_private_once(path, || HostId::from_entropy(ids::random()).to_string())?;
    let id = HostId::from(fs::read_to_string(path)?.trim());
    Some(id).filter(HostId::is_well_formed).with_context(|| format!("{} is damaged", path.display()))
}

impl Backend for LocalHost {
    fn id(&self) -> &HostId {
        &self.id
    }

    fn inventory(&self) -> Inventory {
        let (gpus, models) = self.facilities.cards.inventory();
        let (images, (built_images, blobs)) = (self.facilities.images.cache.names(), self.facilities.images.offer());
        let mut inventory = Inventory { gpus, models, images, built_images, blobs, ..self.inventory.clone() };
        self.facilities.networks.describe(&mut inventory);
        inventory.filesystems = self.filesystems.sightings();
        inventory
    }

    async fn locate(&self, controllers: Vec<String>) {
        self.facilities.networks.locate(controllers).await;
    }

    fn ensure_networks(&self, networks: Vec<Network>, is_whole: bool) {
        self.facilities.networks.order(networks, is_whole);
    }

    async fn inventory_change(&self, known: &Inventory) {
        let mut cards = self.facilities.cards.changes();
        while self.inventory() == *known {
            tokio::time::timeout(IMAGE_SCAN_INTERVAL, cards.changed()).await.ok();
        }
    }

    fn reports(&self) -> &Reports {
        &self.facilities.reports
    }

    fn health(&self) -> Option<watch::Receiver<HealthReport>> {
        Some(self.facilities.cards.health.subscribe())
    }

    fn ensure(self: &Arc<Self>, order: VmOrder) {
        self.handle_of(&order.id).order(order);
    }

    fn ensure_storage(self: &Arc<Self>, orders: Vec<StorageOrder>, is_whole: bool) {
        self.workers.ensure(self, orders, is_whole);
    }

    fn watch_filesystems(&self, filesystems: Vec<Filesystem>) {
        if self.inventory.serves_shares {
            self.filesystems.watch(filesystems);
        }
    }

    async fn ensure_gpus(&self, orders: Vec<GpuOrder>) {
        let cards = self.facilities.cards.clone();
        // In a task, so that a link that breaks cannot cut a change to the ledger short.
        tokio::spawn(async move { cards.obey(&orders).await }).await.ok();
    }

    fn holdings(&self) -> Result<Option<Holdings>> {
        let storage = &self.facilities.storage;
        let holding = |id: VmId| {
            let record = load_record(&storage.vm_dir(&id))?.unwrap_or_default();
            let order = VmOrder { id: id.to_string(), run: record.run, ..record.order.unwrap_or_default() };
            Ok(Holding { order: Some(order), active: record.active.is_some() })
        };
        let vms = storage.vm_ids()?.into_iter().map(holding).collect::<Result<_>>()?;
        Ok(Some(Holdings { vms, stores: stores::disk::holdings(storage)? }))
    }

    fn supply(&self, uplink: &Uplink, stock: Option<Stock>) {
        self.facilities.images.reach_through(uplink.clone());
        stock.into_iter().for_each(|stock| self.facilities.images.follow(stock));
    }

    async fn open(&self, open: &Open) -> Result<Duplex> {
        if let Some(range) = &open.blob {
            return self.facilities.images.read(range).await;
        }
        if let Some(range) = &open.disk {
            return Ok(stores::send(self.facilities.storage.clone(), range.clone()));
        }
        if let Some(dial) = &open.dial {
            return self.facilities.networks.dial(dial).await;
        }
        if let Some(header) = &open.upload {
            return Ok(intake::upload(self.facilities.clone(), header.clone()));
        }
        let handle = self.vms.lock().unwrap().get(&(&open.vm_id).into()).cloned();
        handle.context("its host does not have this VM")?.open(open).await
    }
}
