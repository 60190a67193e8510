//! The volumes and shares of a VM: bringing them to its host, and attaching and detaching volumes as it runs.

use gpucloud_api::link::storage_order::Kind;
use gpucloud_api::link::{ShareOrder, VolumeOrder, VolumeOutcome};
use gpucloud_api::mounts::{MAX_MOUNTS, check_apart};
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_common::Rejection;

use crate::store::attachment::Phase;
use crate::store::vm::Claim;
use crate::store::{AttachVolume, Attachment, Host, Store, Task, Vm};
use crate::{Applied, State, StoreKind};

impl Vm {
    pub fn store_ids(&self) -> impl Iterator<Item = &str> {
        let shares = self.spec().shares.iter().map(|mount| mount.share.as_str());
        shares.chain(self.volumes.iter().map(|attachment| attachment.volume_id.as_str()))
    }

    pub fn attachment(&self, volume_id: &str) -> Option<&Attachment> {
        self.volumes.iter().find(|attachment| attachment.volume_id == volume_id)
    }

    fn entering(mut self, volume_id: &str, phase: Phase, serial: u64) -> Self {
        for attachment in self.volumes.iter_mut().filter(|attachment| attachment.volume_id == volume_id) {
            (attachment.phase, attachment.serial) = (phase.into(), serial);
        }
        self
    }

    /// The outcomes that somebody waits for.
    pub(crate) fn awaited<'a>(&'a self, outcomes: &'a [VolumeOutcome]) -> impl Iterator<Item = &'a VolumeOutcome> {
        let awaits = |it: &Attachment, serial| it.phase() != Phase::Attached && it.serial == serial;
        outcomes.iter().filter(move |outcome| self.attachment(&outcome.id).is_some_and(|it| awaits(it, outcome.serial)))
    }

    /// A volume that could not be mounted or let go of is attached all the same.
    pub(crate) fn settle(&mut self, outcome: &VolumeOutcome) {
        let is_gone = |it: &Attachment| it.phase() == Phase::Detaching && outcome.error.is_empty();
        self.volumes.retain(|it| it.volume_id != outcome.id || !is_gone(it));
        self.volumes.iter_mut().filter(|it| it.volume_id == outcome.id).for_each(|it| it.set_phase(Phase::Attached));
    }

    /// Once it no longer runs, nothing needs the guest's consent.
    pub(crate) fn settle_all(&mut self) {
        self.volumes.retain(|attachment| attachment.phase() != Phase::Detaching);
        self.volumes.iter_mut().for_each(|attachment| attachment.set_phase(Phase::Attached));
    }
}

impl State {
    pub fn stores_of<'a>(&'a self, vm: &'a Vm) -> impl Iterator<Item = &'a Store> {
        vm.store_ids().filter_map(|id| self.storage.stores.get(id))
    }

    /// The first piece of work that keeps a VM from starting, and what that is on.
    pub fn awaited_by<'a>(&'a self, vm: &'a Vm) -> Option<(&'a Task, Option<&'a Store>)> {
        let own = self.storage.tasks.get(&vm.host_id, &vm.id).map(|task| (task, None));
        own.or_else(|| self.stores_of(vm).find_map(|it| Some((self.storage.tasks.get(&it.host_id, &it.id)?, Some(it)))))
    }

    /// For a VM that gets volumes or shares. `vm` has them already.
    pub fn check_mounts(&self, vm: &Vm) -> Result<(), Rejection> {
        if vm.volumes.len().max(vm.spec().shares.len()) > MAX_MOUNTS {
            return Err(Rejection::invalid(format!("a VM can have {MAX_MOUNTS} volumes and {MAX_MOUNTS} shares")));
        }
        for (position, id) in vm.store_ids().enumerate() {
            let store = self.storage.stores.require(id)?;
            let rival = self.compute.vms.using(id).find(|other| other.id != vm.id && store.kind() == StoreKind::Volume);
            if vm.store_ids().take(position).any(|earlier| earlier == id) {
                return Err(Rejection::invalid(format!("{} is given twice", store.title())));
            }
            if let Some(Vm { name, .. }) = rival {
                return Err(Rejection::wrong_state(format!(
                    "{} is attached to {name}; detach it first",
                    store.title()
                )));
            }
            if self.storage.tasks.get(&store.host_id, id).is_some_and(|task| task.kind() == Kind::Discard) {
                self.check_no_task(store)?;
            }
        }
        let shares = vm.spec().shares.iter().map(|mount| mount.path.as_str());
        Ok(check_apart(shares.chain(vm.volumes.iter().map(|attachment| attachment.path.as_str())))?)
    }

    /// The host that its shares tie it to. Fails if no host would do.
    pub fn host_of_shares<'a>(&'a self, vm: &'a Vm) -> Result<Option<&'a Store>, Rejection> {
        self.stores_of(vm).try_for_each(Store::check_not_lost)?;
        let is_placed =
            |it: &&Store| it.kind() == StoreKind::Share && it.filesystem_id.is_empty() && !it.host_id.is_empty();
        let mut placed = self.stores_of(vm).filter(is_placed);
        let Some(first) = placed.next() else { return Ok(None) };
        match placed.find(|other| other.host_id != first.host_id) {
            None => Ok(Some(first)),
            Some(other) => Err(Rejection::wrong_state(format!(
                "{} is on {} and {} on {}, but a VM's shares must be on one host or on a filesystem; see `gcloudctl share move`",
                first.title(),
                self.host_name(&first.host_id),
                other.title(),
                self.host_name(&other.host_id)
            ))),
        }
    }

    /// What the stores that are not on that host would take there.
    pub fn luggage_mib(&self, vm: &Vm, host_id: Option<&str>) -> u32 {
        let away = self.stores_of(vm).filter(|store| host_id.is_none_or(|id| !store.is_at(id)));
        away.fold(0, |sum, store| store.footprint_mib().saturating_add(sum))
    }

    fn check_may_bring(&self, store: &Store, host: &Host) -> Result<(), Rejection> {
        store.check_not_lost()?;
        if store.is_at(&host.id) { Ok(()) } else { self.check_may_go(&store.id, host, false) }
    }

    /// Whether its disk and its stores can be brought to `host`, room apart.
    pub(crate) fn check_may_gather(&self, vm: &Vm, host: &Host) -> Result<(), Rejection> {
        if self.host_of_shares(vm)?.is_some_and(|share| share.host_id != host.id) {
            return Err(Rejection::stale("one of its shares has just moved; try again"));
        }
        if vm.has_disk() && vm.host_id != host.id {
            self.check_may_go(&vm.id, host, false)?;
        }
        self.stores_of(vm).try_for_each(|store| self.check_may_bring(store, host))
    }

    pub(crate) fn bring(&mut self, id: &str, host_id: &str) {
        match self.storage.stores.get(id) {
            Some(store) if store.is_at(host_id) => {}
            Some(store) if !store.has_disk() => {
                self.work_on(Store { host_id: host_id.to_owned(), ..store.clone() }, Kind::Make, None, 0);
            }
            _ if self.home_of(id).is_some_and(|home| home.id != host_id) => self.send(id, host_id),
            _ => {}
        }
    }

    pub(crate) fn attach_volume(&mut self, AttachVolume { volume_id, vm_id, path }: AttachVolume) -> Applied {
        let (volume, mut vm) =
            (self.storage.stores.require(&volume_id)?.clone(), self.compute.vms.require(&vm_id)?.clone());
        volume.check_not_lost()?;
        match vm.attachment(&volume_id) {
            _ if vm.state() == VmState::Deleting => return Err(vm.wrong_state("given a volume", "choose another")),
            Some(old) if old.path == path && old.phase() != Phase::Detaching => return Ok(volume_id),
            Some(_) => return Err(Rejection::wrong_state(format!("{} has it already; detach it first", vm.name))),
            None => {}
        }
        let phase = if vm.claim() == Claim::Held { Phase::Attaching } else { Phase::Attached }.into();
        vm.volumes.push(Attachment { volume_id: volume_id.clone(), path, phase, serial: self.cloud.revision });
        self.check_mounts(&vm)?;
        if let Some(rental) = vm.rental.as_ref().filter(|_| self.market.meters.get(&volume_id, true).is_none()) {
            self.check_disk_budget(&vm.tenant_id, volume.footprint_mib(), rental.disk_price_micros)?;
        }
        if vm.claim() != Claim::None {
            let host = self.fleet.hosts.require(&vm.host_id)?;
            self.check_may_bring(&volume, host)?;
            self.check_room(host, if volume.is_at(&host.id) { 0 } else { volume.footprint_mib() })?;
        }
        self.put_store(Store { error: String::new(), ..volume });
        if vm.claim() != Claim::None {
            self.bring(&volume_id, &vm.host_id);
        }
        self.put_vm(vm);
        Ok(volume_id)
    }

    pub(crate) fn detach_volume(&mut self, id: &str) -> Applied {
        let volume = self.storage.stores.require(id)?.clone();
        self.check_no_cluster_needs(&volume)?;
        let Some(vm) = self.compute.vms.using(id).next().cloned() else { return Ok(id.to_owned()) };
        if volume.lost_host_id.is_empty() {
            self.put_store(Store { error: String::new(), ..volume });
        }
        let mut vm = vm.entering(id, Phase::Detaching, self.cloud.revision);
        if vm.claim() != Claim::Held {
            vm.settle_all();
        }
        let host_id = vm.host_id.clone();
        self.put_vm(vm);
        self.start_those_that_fit(&host_id);
        Ok(id.to_owned())
    }

    /// A running guest is to grow its file system into a volume that has grown.
    pub(crate) fn refit(&mut self, id: &str) {
        let keeps_it = |vm: &&Vm| vm.attachment(id).is_some_and(|it| it.phase() != Phase::Detaching);
        let Some(vm) = self.compute.vms.using(id).filter(keeps_it).find(|vm| vm.claim() == Claim::Held).cloned() else {
            return;
        };
        self.put_vm(vm.entering(id, Phase::Attaching, self.cloud.revision));
    }

    /// One that is still being made or copied is left out.
    pub(crate) fn volume_orders(&self, vm: &Vm) -> Vec<VolumeOrder> {
        let order = |attachment: &Attachment| {
            let Attachment { volume_id: id, path, serial, .. } = attachment.clone();
            let (volume, detach) = (self.storage.stores.get(&id)?, attachment.phase() == Phase::Detaching);
            let is_ready = self
                .storage
                .tasks
                .get(&vm.host_id, &id)
                .is_none_or(|it| matches!(it.kind(), Kind::Grow | Kind::DropSnapshot));
            (detach || (is_ready && volume.is_at(&vm.host_id))).then_some(VolumeOrder {
                id,
                path,
                size_mib: volume.made_mib,
                serial,
                detach,
            })
        };
        vm.volumes.iter().filter_map(order).collect()
    }

    pub(crate) fn share_orders(&self, vm: &Vm) -> Vec<ShareOrder> {
        let order = |mount: &gpucloud_api::v1::ShareMount| {
            let (share, path) = (self.storage.stores.get(&mount.share)?, mount.path.clone());
            let read_only = mount.read_only || share.read_only;
            Some(ShareOrder { id: share.id.clone(), path, read_only, directory: self.directory_of(share) })
        };
        vm.spec().shares.iter().filter_map(order).collect()
    }
}
