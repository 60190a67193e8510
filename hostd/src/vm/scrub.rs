//! Scrub VMs: where no BAR reaches a card's memory, its own driver does, in a VM that boots a public image afresh.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use gpucloud_agent::{Scrub, Settings};
use gpucloud_api::files::{self, if_present};
use gpucloud_api::guest::FIRST_ADDRESS;
use gpucloud_api::link::VmOrder;
use gpucloud_api::units::{GIB, format_duration};
use rustix::process::Signal;
use tokio::sync::{Semaphore, watch};

use super::handover::Handover;
use super::launch::{keeper_for, user_for};
use super::{Process, agent};
use crate::Platform;
use crate::gpu::cards::Taken;
use crate::gpu::sysfs;
use crate::keeper::{VMM_LOG, cgroup, log};
use crate::library::Library;
use crate::run::blocking;
use crate::storage::{Storage, VmDir, names_in};
use crate::vmm::layout::Layout;
use crate::vmm::memory::HostMemory;
use crate::vmm::{DiskLimits, Kind, Machine, Nic};

const MEMORY_MIB: u32 = 768;
/// A host keeps a twentieth of its memory for itself, and half of that is for these.
const HOST_MEMORY_MIB_FOR_EACH: u32 = 40 * MEMORY_MIB;
const TIME_PER_GIB: Duration = Duration::from_secs(10);

pub struct ScrubVms {
    storage: Storage,
    images: Arc<Library>,
    platform: Platform,
    boot_timeout: Duration,
    turns: Semaphore,
}

impl ScrubVms {
    /// Ends those of an earlier daemon, whose cards are cleaned again from the start.
    pub async fn new(
        storage: &Storage,
        images: &Arc<Library>,
        platform: &Platform,
        boot_timeout: Duration,
    ) -> Result<Self> {
        for id in names_in(storage.scrub_dir("").path())? {
            let dir = storage.scrub_dir(&id);
            remove(&id, &dir, Process::adopt(&dir)?).await?;
        }
        let at_once = (crate::capacity::measure(0).memory_mib / HOST_MEMORY_MIB_FOR_EACH).max(1);
        let (storage, images, platform) = (storage.clone(), images.clone(), platform.clone());
        Ok(Self { storage, images, platform, boot_timeout, turns: Semaphore::new(at_once as usize) })
    }

    /// Of one unit's cards.
    pub async fn scrub(&self, cards: &[Taken]) -> Scrub {
        let _turn = self.turns.acquire().await;
        let id = format!("scrub_{}", cards[0].id);
        let (dir, mut process) = (self.storage.scrub_dir(&id), None);
        let outcome = self.run(&id, &dir, cards, &mut process).await;
        let removed = remove(&id, &dir, process).await;
        removed.and(outcome).unwrap_or_else(|error| Scrub::Impossible(format!("{error:#}")))
    }

    async fn run(&self, id: &str, dir: &VmDir, cards: &[Taken], process: &mut Option<Process>) -> Result<Scrub> {
        let program = self.platform.qemu.clone().context("QEMU is not installed, or the host is going down")?;
        let model = &cards[0].card.model;
        let parts = self.images.with_driver_for(model).context("this host has no public image with its driver")?;
        let _in_use = self.images.in_use.read().await;
        let (image, disk_mib) = (self.images.pin(&parts).await?, parts.min_disk_mib());
        files::create_private_dir(dir.path())?;
        dir.ensure_disk(&image, disk_mib).await?;
        let order = VmOrder {
            id: id.to_owned(),
            name: "scrub".to_owned(),
            ip_address: FIRST_ADDRESS.into(),
            ..VmOrder::default()
        };
        let handover =
            Handover { order, image: image.clone(), real_gpus: cards.len(), scrubs: true, ..Handover::default() };
        let home = dir.clone();
        blocking(move || handover.write(&home)).await?;

        let memory = HostMemory { root: Path::new(sysfs::ROOT), promised: Vec::new() };
        let machine = Machine {
            id: id.to_owned(),
            kind: Kind::Qemu,
            program,
            accel: self.platform.accel,
            // Above those of tenants' VMs, and of the converter.
            user: self.platform.has_jails.then(|| user_for(id, 0) + crate::keeper::jail::USERS + 1),
            has_limits: self.platform.has_limits,
            vcpus: 1,
            disk_mib,
            disk_limits: DiskLimits::default(),
            // Hugepages are the tenants'.
            layout: Layout { hugepage_mib: None, ..Layout::plan(cards, 1, MEMORY_MIB, &memory) },
            image,
            nic: Nic::User { egress: false },
            address: FIRST_ADDRESS,
            shares: Vec::new(),
            tenant_shares: Vec::new(),
            volumes: Vec::new(),
        };
        let process = process.insert(Process::spawn(dir, keeper_for(dir, &machine)?)?);
        tracing::info!(gpu = cards[0].card.address, image = parts.name, "booting a scrub VM");

        let (_settings, wanted) = watch::channel(Some(agent::revised(Settings::default())));
        let (confirmed, readings, never) =
            (watch::Sender::<agent::Confirmed>::default(), Default::default(), watch::Sender::new(false));
        let mut heard = confirmed.subscribe();
        let vram_gib: u32 = cards.iter().map(|taken| taken.card.model.vram_mib.div_ceil(GIB)).sum();
        let limit = self.boot_timeout + TIME_PER_GIB * vram_gib;
        tokio::select! {
            () = agent::converse(dir, wanted, never.subscribe(), &confirmed, &readings) => unreachable!("it never returns"),
            Some(outcome) = async { heard.wait_for(|guest| guest.scrub.is_some()).await.ok()?.scrub.clone() } => Ok(outcome),
            _ = process.exit() => bail!("it went off: {}", log::tail(&dir.file(VMM_LOG))),
            () = tokio::time::sleep(limit) => bail!("it did not finish within {}", format_duration(limit)),
        }
    }
}

async fn remove(id: &str, dir: &VmDir, process: Option<Process>) -> Result<()> {
    if let Some(process) = process {
        process.signal(Signal::TERM);
        tokio::time::timeout(super::supervise::EXIT_PATIENCE, process.exit())
            .await
            .context("it hangs in the kernel")?;
    }
    let (id, path) = (id.to_owned(), dir.path().to_owned());
    blocking(move || Ok(cgroup::remove(&id).and(if_present(fs::remove_dir_all(path))).map(drop)?)).await
}
