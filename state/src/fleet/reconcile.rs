//! Squares the state with what a host says that it has, as it links. They differ after a restore, or a removal.
//!
//! The host is right about what runs. Nothing here starts or deletes anything, and a VM that the state does not know
//! becomes an orphan, which keeps what it has until an operator deletes it.

use gpucloud_api::link::vm_report::Phase;
use gpucloud_api::link::{Holding, Holdings, HostGpu, VmOrder, VmReport};
use gpucloud_api::v1::Sizes;
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_common::Rejection;
use gpucloud_common::ids::is_store_id;

use crate::store::vm::Claim;
use crate::store::{DeleteOrphan, Host, Orphan, Rental, Vm};
use crate::{Applied, Object, State, Topic};

impl Orphan {
    pub fn order(&self) -> &VmOrder {
        static EMPTY: std::sync::LazyLock<VmOrder> = std::sync::LazyLock::new(VmOrder::default);
        self.order.as_ref().unwrap_or(&EMPTY)
    }
}

impl Host {
    /// Also for a GPU that is bridged to one of theirs.
    pub fn orphans_hold(&self, gpu: &HostGpu) -> bool {
        let held = self.orphans.iter().filter(|orphan| orphan.active).flat_map(|orphan| &orphan.order().gpu_addresses);
        held.filter_map(|address| self.gpu(address))
            .any(|theirs| theirs.address == gpu.address || (!gpu.nvlink.is_empty() && theirs.nvlink == gpu.nvlink))
    }

    /// Its capacity, less what its orphans have.
    pub fn room(&self) -> Sizes {
        self.orphans.iter().fold(self.inventory().capacity.unwrap_or_default(), |room, orphan| {
            let (taken, running) = (orphan.order().sizes.unwrap_or_default(), u32::from(orphan.active));
            Sizes {
                vcpus: room.vcpus.saturating_sub(taken.vcpus * running),
                memory_mib: room.memory_mib.saturating_sub(taken.memory_mib * running),
                disk_mib: room.disk_mib.saturating_sub(taken.disk_mib),
            }
        })
    }

    /// The host after a report on one of its orphans, if that changes anything.
    pub(crate) fn after_orphans_report(&self, report: &VmReport) -> Option<Self> {
        let position = self.orphans.iter().position(|orphan| orphan.order().id == report.id)?;
        let mut host = self.clone();
        match report.phase() {
            Phase::Deleted => drop(host.orphans.remove(position)),
            Phase::Stopped | Phase::Failed if host.orphans[position].active => host.orphans[position].active = false,
            _ => return None,
        }
        Some(host)
    }
}

/// The VM as its host has it.
fn adopted(mut vm: Vm, host_id: &str, order: &VmOrder, active: bool) -> Vm {
    let is_same_run = vm.claim() == Claim::Held && vm.run == order.run;
    let was_down = vm.claim() == Claim::None && vm.run >= order.run && vm.has_disk();
    // A host's word alone neither starts a rental nor changes one.
    if let Some(rental) = vm.rental.as_mut().filter(|_| !is_same_run || vm.gpus != order.gpu_addresses) {
        rental.is_live = false;
    }
    (vm.host_id, vm.lost_host_id, vm.run) = (host_id.to_owned(), String::new(), vm.run.max(order.run).max(1));
    if let Some(sizes) = order.sizes.filter(|_| !was_down) {
        let spec = vm.spec.get_or_insert_default();
        spec.disk_mib = spec.disk_mib.map(|asked| asked.max(sizes.disk_mib));
        if vm.rental.is_none() {
            (spec.spot, spec.on_preempt) = (order.spot, order.on_preempt);
        }
        vm.sizes = Some(Sizes { disk_mib: sizes.disk_mib.max(vm.sizes().disk_mib), ..sizes });
        (vm.gpus, vm.gpu_model) = (order.gpu_addresses.clone(), String::new());
    }
    match () {
        () if is_same_run && active => vm,
        () if vm.is_deleted() && !active => vm.released(VmState::Deleting, ""),
        () if was_down && !active => vm,
        () if !active => vm.released(VmState::Stopped, "it was off when its host was heard from again"),
        () => {
            let state = if vm.is_deleted() { VmState::Deleting } else { VmState::Starting };
            (vm.claim, vm.force_stop, vm.notice_s) = (Claim::Held.into(), false, 0);
            vm.entered(state, "")
        }
    }
}

impl State {
    fn may_claim_vm(&self, host: &Host, vm: &Vm) -> bool {
        self.may_claim(host, &vm.tenant_id, &vm.lost_host_id) && self.may_have(host, vm)
    }

    fn may_have(&self, host: &Host, vm: &Vm) -> bool {
        self.has_used(host, &vm.tenant_id)
            && (!self.is_foreign(host, &vm.tenant_id) || self.pool_of(host).is_asked_by(vm))
    }

    /// The host's orphans, and the VMs that must change.
    fn compare(&self, host: &Host, holdings: &Holdings) -> (Vec<Orphan>, Vec<Vm>) {
        let (mut orphans, mut changed) = (Vec::new(), Vec::new());
        for Holding { order, active } in &holdings.vms {
            let Some(order) = order else { continue };
            let is_here = |vm: &Vm| vm.has_disk() && vm.host_id == host.id;
            match self.compute.vms.require(&order.id) {
                _ if self.storage.tasks.get(&host.id, &order.id).is_some() => {}
                Ok(vm) if is_here(vm) && order.run <= vm.run && !host.unreconciled => {}
                Ok(vm) if is_here(vm) || (!vm.has_disk() && self.may_claim_vm(host, vm)) => {
                    changed.push(adopted(vm.clone(), &host.id, order, *active));
                }
                _ => {
                    let deleting = host.orphans.iter().any(|known| known.deleting && known.order().id == order.id);
                    orphans.push(Orphan { order: Some(order.clone()), active: *active, deleting, store: None });
                }
            }
        }
        (orphans, changed)
    }

    pub(crate) fn agrees_with(&self, host: &Host, holdings: &Holdings) -> bool {
        let ((orphans, vms), (strays, stores)) = (self.compare(host, holdings), self.compare_stores(host, holdings));
        [orphans, strays].concat() == host.orphans && vms.is_empty() && stores.is_empty()
    }

    /// Returns the host's orphans.
    pub(crate) fn reconcile(&mut self, host: &Host, holdings: &Holdings) -> Vec<Orphan> {
        let ((orphans, vms), (strays, stores)) = (self.compare(host, holdings), self.compare_stores(host, holdings));
        let orphans = [orphans, strays].concat();
        if orphans != host.orphans || !vms.is_empty() || !stores.is_empty() {
            self.release_reservations(&host.id, |_, _| true);
        }
        vms.into_iter().for_each(|vm| self.put_adopted(vm, host.unreconciled || !host.is_providers()));
        stores.into_iter().for_each(|store| self.put_store(store));
        if host.unreconciled {
            self.lose_missing_stores(host, holdings);
            let is_there = |vm: &Vm| holdings.vms.iter().flat_map(|held| &held.order).any(|order| order.id == vm.id);
            for vm in self.compute.vms.on_host(&host.id).filter(|vm| !is_there(vm)).cloned().collect::<Vec<_>>() {
                self.give_up(vm, "its host no longer has it; it was probably deleted or moved after the backup");
            }
            self.claim_from_orphans(&host.id);
        }
        orphans
    }

    /// Stores a VM as its host has it. If it runs on GPUs that are for rent, it must not do so for free.
    ///
    /// A provider earns by its host's word, so that word starts a rental only right after a restore. Otherwise, and where
    /// there are no terms to rent on, the VM is stopped.
    fn put_adopted(&mut self, mut vm: Vm, may_start_rental: bool) {
        let runs_unpaid = vm.claim() == Claim::Held && !vm.gpus.is_empty() && vm.live_rental().is_none();
        let host = self.fleet.hosts.get(&(&vm.host_id).into()).filter(|_| runs_unpaid && self.runs_protocol(2));
        let Some(host) = host.filter(|host| !self.owns_pool(&vm.tenant_id, self.pool_of(host))) else {
            return self.put_vm(vm);
        };
        let pool = self.pool_of(host);
        let offer = vm.gpus.iter().find_map(|address| self.offer_for(host, host.gpu(address)?));
        if offer.is_none() && pool.is_operators() {
            return self.put_vm(vm);
        }
        let last_terms = vm.rental.as_deref().filter(|rental| rental.pool_id == pool.id).cloned();
        match last_terms.or_else(|| Some(self.terms_of(offer?, &vm, 0))) {
            Some(terms) if may_start_rental => {
                vm.rental = Some(Rental { id: self.next_rental_id(), is_live: true, ..terms }.into());
                self.put_vm(vm);
            }
            _ => {
                self.put_vm(vm.clone());
                self.stop_with_notice(vm, "its host runs it without a rental; start it again to rent its GPUs");
            }
        }
    }

    /// What that host has lost may have moved to one that linked before it, and be an orphan there.
    fn claim_from_orphans(&mut self, host_id: &str) {
        let orphans =
            self.fleet.hosts.all().flat_map(|host| host.orphans.iter().map(|it| (host.id.clone(), it.clone())));
        for (holder, orphan) in orphans.filter(|(holder, it)| holder != host_id && !it.deleting).collect::<Vec<_>>() {
            let id = &orphan.order().id;
            let may_have = |vm: &Vm| self.fleet.hosts.require(&holder).is_ok_and(|host| self.may_have(host, vm));
            if let Some(vm) = self.compute.vms.get(&id.into()).filter(|vm| vm.lost_host_id == host_id && may_have(vm)) {
                self.put_adopted(adopted(vm.clone(), &holder, orphan.order(), orphan.active), true);
            } else if !self.claim_store(host_id, &holder, &orphan) {
                continue;
            }
            self.forget_orphan(&holder, id);
        }
    }

    /// It stays as FAILED for its owner to see, and comes back if that host turns up with it.
    pub(crate) fn give_up(&mut self, vm: Vm, reason: &str) {
        if vm.is_deleted() {
            return self.remove_vm(&vm.id());
        }
        self.put_vm(Vm { lost_host_id: vm.host_id.clone(), run: 0, ..vm }.released(VmState::Failed, reason));
    }

    pub(crate) fn delete_orphan(&mut self, DeleteOrphan { host_id, vm_id }: DeleteOrphan) -> Applied {
        let mut host = self.fleet.hosts.require(&host_id)?.clone();
        let orphan = host.orphans.iter_mut().find(|orphan| orphan.order().id == vm_id);
        orphan.ok_or_else(|| Rejection::not_found("that orphan has gone"))?.deleting = true;
        if is_store_id(&vm_id) {
            self.discard(&host_id, &vm_id, 0);
        }
        self.changes.push(Topic::Orders(host.id()));
        self.put_host(host);
        Ok(host_id)
    }
}
