//! The invariants of placement. On each host:
//!
//! - The VMs that hold a place fit, no two hold one GPU, and no NVLink bridge joins two tenants.
//! - The VMs that will stay fit too, counting reservations and leaving out those on their way out. So every
//!   reservation can start once those have left.

use std::collections::BTreeSet;

use gpucloud_api::v1::vm::State as VmState;
use tonic::Status;

use super::store::vm::Claim;
use super::store::{Host, Placement, Store, Vm};
use super::{Applied, State};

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
pub(super) fn is_as_asked(host: &Host, vm: &Vm) -> bool {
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
            let disks = self.vms.on_host(&host.id).map(|vm| vm.sizes().disk_mib);
            let stores = self.stores.on_host(&host.id).map(Store::footprint_mib);
            let copies = self.tasks.on_host(&host.id).map(|task| task.reserved_mib);
            disks.chain(stores).chain(copies).fold(host.room().disk_mib, u32::saturating_sub)
        })
    }

    pub(super) fn reserve(&mut self, old: Vm, placement: Placement) -> Applied {
        let Placement { host_id, gpus, sizes, victim_ids } = placement;
        let stale = || Status::aborted("the fleet changed while the VM was being placed; try again");
        let host = self.hosts.require(&host_id).map_err(|_| stale())?;
        let least_disk_mib = if old.has_disk() { old.sizes().disk_mib } else { 0 };
        let present_mib = if old.host_id == host_id { least_disk_mib } else { 0 };
        let may_gather = self.check_may_gather(&old, host);
        let mut vm = Vm { host_id, gpus, sizes, claim_time_ms: self.now_ms, ..old };
        (vm.console_tail, vm.move_error) = Default::default();
        vm.set_claim(Claim::Reserved);

        let staying = self.vms.on_host(&host.id).filter(|other| other.claim() != Claim::None && !other.is_leaving());
        let (victims, others): (Vec<_>, Vec<_>) = staying.partition(|other| victim_ids.contains(&other.id));
        let growth =
            vm.sizes().disk_mib.saturating_sub(present_mib).saturating_add(self.luggage_mib(&vm, Some(&host.id)));
        if host.unreachable
            || host.cordoned
            || vm.sizes().disk_mib < least_disk_mib
            || victims.iter().any(|victim| vm.spec().spot || !victim.spec().spot)
            || !is_as_asked(host, &vm)
            || !host.offers_gpus_of(&vm)
            || self.unmet_need(host, &vm).is_some()
            || !fits(host, &vm, others.into_iter())
            || self.free_disk_mib(host).is_some_and(|free| growth > free)
        {
            return Err(stale());
        }
        may_gather?;

        for victim in victims.into_iter().cloned().collect::<Vec<_>>() {
            self.evict(victim, "preempted by an on-demand VM");
        }
        let (id, host_id) = (vm.id.clone(), vm.host_id.clone());
        self.number_network_of(&vm.tenant_id);
        [id.as_str()].into_iter().chain(vm.store_ids()).for_each(|item| self.bring(item, &host_id));
        self.put_vm(vm.entered(VmState::Queued, "waiting for other VMs to leave its place"));
        self.start_those_that_fit(&host_id);
        Ok(id)
    }

    /// Turns reservations into holds, oldest first, where the place has come free and the storage is ready.
    pub(super) fn start_those_that_fit(&mut self, host_id: &str) {
        let is_due = |vm: &&Vm| vm.claim() == Claim::Reserved && self.awaited_by(vm).is_none();
        let mut waiting: Vec<_> = self.vms.on_host(host_id).filter(is_due).cloned().collect();
        waiting.sort_by_key(|vm| vm.claim_time_ms);
        for mut vm in waiting {
            let holders = self.vms.on_host(host_id).filter(|other| other.claim() == Claim::Held);
            if self.hosts.require(host_id).is_ok_and(|host| fits(host, &vm, holders)) {
                vm.set_claim(Claim::Held);
                let vm = Vm { run: vm.run + 1, claim_time_ms: self.now_ms, force_stop: false, notice_s: 0, ..vm };
                self.put_vm(vm.entered(VmState::Starting, ""));
            }
        }
    }
}
