//! The invariants of placement. On each host:
//!
//! - The VMs that hold a place fit, no two hold one GPU, and no NVLink bridge joins two tenants.
//! - The VMs that will stay fit too, counting reservations and leaving out those on their way out. So every
//!   reservation can start once those have left.
//!
//! Both hold for the power of each host and each circuit too, unless the operator has lowered a limit since.

use std::collections::BTreeSet;

use gpucloud_api::v1::vm::State as VmState;
use gpucloud_common::Rejection;

use crate::store::vm::Claim;
use crate::store::{Host, Placement, Store, Vm};
use crate::{Demand, Object, State};

pub(crate) fn stale() -> Rejection {
    Rejection::stale("the fleet changed while the VM was being placed; try again")
}

/// Whether `vm` fits on `host` beside `others`.
fn fits<'a>(host: &Host, vm: &Vm, others: impl Iterator<Item = &'a Vm>) -> bool {
    let capacity = host.room();
    let (mut vcpus, mut memory_mib) = (u64::from(vm.sizes().vcpus), u64::from(vm.sizes().memory_mib));
    for other in others {
        if other.gpus.iter().any(|gpu| vm.gpus.contains(gpu))
            || (other.tenant_id != vm.tenant_id && host.bridges(vm, other))
        {
            return false;
        }
        vcpus += u64::from(other.sizes().vcpus);
        memory_mib += u64::from(other.sizes().memory_mib);
    }
    vcpus <= capacity.vcpus.into() && memory_mib <= capacity.memory_mib.into()
}

/// Whether the VM's GPUs are whole units of the host, and its GPUs and sizes are those that its owner asked for.
pub(crate) fn is_as_asked(host: &Host, vm: &Vm) -> bool {
    let (spec, sizes) = (vm.spec(), vm.sizes());
    let gpus = || vm.gpus.iter().filter_map(|address| host.gpu(address));
    let units: BTreeSet<_> = gpus().map(|gpu| &gpu.unit).collect();
    let in_units: BTreeSet<_> =
        host.inventory().gpus.iter().filter(|gpu| units.contains(&gpu.unit)).map(|gpu| &gpu.address).collect();
    [in_units.len(), vm.gpus.len()] == [spec.gpu().count as usize; 2]
        && gpus().all(|gpu| host.model_of(gpu).is_some_and(|model| spec.gpu().accepts(model)))
        && in_units == vm.gpus.iter().collect()
        && [(spec.vcpus, sizes.vcpus), (spec.memory_mib, sizes.memory_mib), (spec.disk_mib, sizes.disk_mib)]
            .iter()
            .all(|(asked, given)| asked.is_none_or(|asked| asked == *given))
}

impl State {
    /// `None` where disk is unlimited.
    pub fn free_disk_mib(&self, host: &Host) -> Option<u32> {
        (!host.inventory().unlimited_disk).then(|| {
            let disks = self.compute.vms.on_host(&host.id).map(Vm::counted_disk_mib);
            let stores = self.storage.stores.on_host(&host.id).map(Store::footprint_mib);
            let copies = self.storage.tasks.on_host(&host.id).map(|task| task.reserved_mib);
            disks.chain(stores).chain(copies).fold(host.room().disk_mib, u32::saturating_sub)
        })
    }

    /// How much of a stopped VM's disk needs no room and no quota when it starts on its own host.
    ///
    /// An ended job's files must be reachable on a full host too, so one such VM at a time starts without room.
    pub fn present_disk_mib(&self, vm: &Vm) -> u32 {
        let is_fetched_from = |other: &Vm| other.is_job_over && other.claim() != Claim::None;
        let is_first = vm.is_job_over && vm.has_disk() && !self.compute.vms.on_host(&vm.host_id).any(is_fetched_from);
        if is_first { vm.sizes().disk_mib } else { vm.counted_disk_mib() }
    }

    /// The VM as it is to be. `earlier` are those that the same command places, and `stays` leaves its victims out.
    fn check_reservation(
        &self,
        old: Vm,
        placement: &Placement,
        stays: impl Fn(&Vm) -> bool,
        earlier: &[Vm],
    ) -> Result<Vm, Rejection> {
        let host = self.fleet.hosts.require(&placement.host_id).map_err(|_| stale())?;
        let least_disk_mib = if old.has_disk() { old.sizes().disk_mib } else { 0 };
        let present_mib = if old.host_id == host.id && old.has_disk() { self.present_disk_mib(&old) } else { 0 };
        let may_gather = self.check_may_gather(&old, host);
        let (host_id, gpus, sizes) = (host.id.clone(), placement.gpus.clone(), placement.sizes);
        let mut vm = Vm { host_id, gpus, sizes, claim_time_ms: self.now_ms, ..old };
        (vm.console_tail, vm.move_error, vm.gpu_model) = (String::new(), String::new(), host.model_name(&vm.gpus));
        vm.set_claim(Claim::Reserved);
        if vm.takes_any_image() {
            vm.image = placement.image.clone();
        }

        let mates = || earlier.iter().filter(|mate| mate.host_id == host.id);
        let growth =
            vm.sizes().disk_mib.saturating_sub(present_mib).saturating_add(self.luggage_mib(&vm, Some(&host.id)));
        let is_new_here = |mate: &&Vm| self.compute.vms.get(&mate.id()).is_none_or(|before| before.host_id != host.id);
        let growth = mates().filter(is_new_here).fold(growth, |sum, mate| sum.saturating_add(mate.sizes().disk_mib));
        if host.unreachable
            || host.cordoned
            || vm.sizes().disk_mib < least_disk_mib
            || !is_as_asked(host, &vm)
            || !host.offers_gpus_of(&vm)
            || self.unmet_need(host, &vm).is_some()
            || !fits(host, &vm, self.compute.vms.on_host(&host.id).filter(|other| stays(other)).chain(mates()))
            || !self.has_power_for(host, &vm, &stays, earlier)
            || self.free_disk_mib(host).is_some_and(|free| growth > free)
        {
            return Err(stale());
        }
        may_gather.map(|()| vm)
    }

    /// Of VMs that have one owner and one spec: all of them, or none.
    pub(crate) fn reserve(&mut self, members: Vec<(Vm, Placement)>) -> Result<(), Rejection> {
        let is_staying = |vm: &Vm| vm.claim() != Claim::None && !vm.is_leaving();
        let victim_ids: BTreeSet<_> = members.iter().flat_map(|(_, placement)| placement.victim_ids.clone()).collect();
        let victims: Vec<_> = victim_ids
            .iter()
            .filter_map(|id| self.compute.vms.get(&id.into()))
            .filter(|vm| is_staying(vm))
            .cloned()
            .collect();
        let displaced_bid = self.displaced_bid(members.iter().map(|(_, placement)| placement));
        let (mut placed, mut disk_mib, mut hourly_micros) = (Vec::<Vm>::new(), 0u32, 0i64);
        for (old, placement) in members {
            let (stays, had_mib) =
                (|other: &Vm| is_staying(other) && !victim_ids.contains(&other.id), self.present_disk_mib(&old));
            let mut vm = self.check_reservation(old, &placement, stays, &placed)?;
            vm.rental = self.terms_for(&vm, &placement, displaced_bid)?.map(Box::new);
            vm.accepted_prices = None;
            let costs = vm.rental.as_ref().map_or(0, |rental| rental.hourly_micros(vm.gpus.len(), vm.sizes().disk_mib));
            hourly_micros = hourly_micros.saturating_add(costs);
            disk_mib = disk_mib.saturating_add(vm.sizes().disk_mib.saturating_sub(had_mib));
            placed.push(vm);
        }
        let Some(first) = placed.first() else { return Ok(()) };
        let grounds = victims.iter().map(|victim| self.ground_for_eviction(first, victim).ok_or_else(stale));
        let grounds = grounds.collect::<Result<Vec<_>, _>>()?;
        let gpus: Vec<_> = placed.iter().map(|vm| (vm.gpu_model.as_str(), vm.gpus.len() as u32)).collect();
        self.check_quota(&first.owned(), Demand { spot: first.spec().spot, gpus: &gpus, disk_mib })?;
        if hourly_micros > 0 {
            self.check_funds(&first.tenant_id, hourly_micros, self.now_ms)?;
            let unmetered = self.stores_of(first).filter(|store| self.market.meters.get(&store.id, true).is_none());
            let rented_mib = unmetered.map(Store::footprint_mib).fold(disk_mib, u32::saturating_add);
            self.check_disk_budget(
                &first.tenant_id,
                rented_mib,
                first.rental.as_ref().map_or(0, |it| it.disk_price_micros),
            )?;
            self.reprieve(&first.tenant_id);
        }

        for (victim, ground) in victims.iter().zip(grounds) {
            self.evict(&victim.id, ground);
        }
        for mut vm in placed {
            let (id, host_id) = (vm.id.clone(), vm.host_id.clone());
            vm.rental.iter_mut().for_each(|rental| rental.id = self.next_rental_id());
            self.number_networks_of(&vm.tenant_id, &host_id);
            [id.as_str()].into_iter().chain(vm.store_ids()).for_each(|item| self.bring(item, &host_id));
            self.put_vm(vm.entered(VmState::Queued, "waiting for other VMs to leave its place"));
            self.compute.stirred_hosts.insert(host_id);
        }
        Ok(())
    }

    /// `earlier` start with it.
    fn can_start(&self, vm: &Vm, earlier: &[Vm]) -> bool {
        let (holds, Ok(host)) = (|other: &Vm| other.claim() == Claim::Held, self.fleet.hosts.require(&vm.host_id))
        else {
            return false;
        };
        let mates = earlier.iter().filter(|mate| mate.host_id == host.id);
        vm.claim() == Claim::Reserved
            && self.awaited_by(vm).is_none()
            && fits(host, vm, self.compute.vms.on_host(&host.id).filter(|other| holds(other)).chain(mates))
            && self.has_power_for(host, vm, holds, earlier)
    }

    /// Turns reservations into holds, oldest first, where the place has come free and the storage is ready.
    pub(crate) fn start_those_that_fit(&mut self, host_id: &str) {
        let reserved = self.compute.vms.on_host(host_id).filter(|vm| vm.claim() == Claim::Reserved);
        let mut waiting: Vec<_> = reserved.map(|vm| (vm.claim_time_ms, vm.id())).collect();
        waiting.sort();
        for (_, id) in waiting {
            let Some(vm) = self.compute.vms.get(&id) else { continue };
            let together: Vec<_> = [vm].into_iter().chain(self.compute.vms.mates_of(vm)).cloned().collect();
            if (0..together.len()).all(|position| self.can_start(&together[position], &together[..position])) {
                together.into_iter().for_each(|vm| self.put_vm(vm.started(self.now_ms)));
            }
        }
    }

    /// At the end of each command.
    pub(crate) fn start_those_stirred(&mut self) {
        while let Some(host_id) = self.compute.stirred_hosts.pop_first() {
            self.start_those_that_fit(&host_id);
        }
    }
}
