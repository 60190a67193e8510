//! Which VM may have a GPU, and the operator's orders for GPUs. The host knows a card's condition, and reports it.

use gpucloud_api::link::gpu_order::Goal;
use gpucloud_api::link::{GpuOrder, HostGpu};
use gpucloud_api::v1::GpuModel;
use gpucloud_api::v1::gpu::State as GpuState;
use gpucloud_common::Rejection;
use gpucloud_common::text::quoted;

use crate::compute::vm_table::VmTable;
use crate::convert::non_empty;
use crate::proto::{AuditEvent, OrderGpu};
use crate::{Applied, Claim, Fleet, Host, Object, State, Topic, Vm};

impl Host {
    pub fn gpu(&self, address: &str) -> Option<&HostGpu> {
        self.inventory.gpus.iter().find(|gpu| gpu.address == address)
    }

    pub fn model_of(&self, gpu: &HostGpu) -> Option<&GpuModel> {
        self.inventory.models.iter().find(|model| model.name == gpu.model)
    }

    /// Returns those of the VM's GPUs that the host still has.
    pub fn gpus_of<'a>(&'a self, vm: &Vm) -> impl Iterator<Item = &'a HostGpu> {
        vm.gpus().iter().filter_map(|address| self.gpu(address))
    }

    /// Returns the model of the first of those GPUs.
    pub(crate) fn model_name(&self, addresses: &[String]) -> Option<String> {
        non_empty(self.gpu(addresses.first()?)?.model.clone())
    }

    pub fn unit_of<'a>(&'a self, gpu: &'a HostGpu) -> impl Iterator<Item = &'a HostGpu> {
        self.inventory.gpus.iter().filter(|other| other.unit == gpu.unit)
    }

    /// Returns the GPU's order, if the host has not confirmed it yet.
    pub fn pending_order(&self, gpu: &HostGpu) -> Option<&GpuOrder> {
        self.gpu_orders.iter().find(|order| order.gpu_id == gpu.id && order.serial != gpu.order_seen)
    }

    /// A GPU is withheld from the moment of an order, so that no VM lands on it before its host has heard of the order.
    pub fn withholds(&self, gpu: &HostGpu) -> bool {
        gpu.withheld
            || self.orphans_hold(gpu)
            || self.pending_order(gpu).is_some_and(|order| order.goal() != Goal::Release)
    }

    pub(crate) fn may_assign_gpus_of(&self, vm: &Vm) -> bool {
        let is_assignable = |gpu: &HostGpu| {
            !self.withholds(gpu) && (gpu.only_for_tenant_id.is_empty() || vm.tenant_id == gpu.only_for_tenant_id)
        };
        vm.gpus().iter().all(|address| self.gpu(address).is_some_and(is_assignable))
    }

    /// Whether an NVLink bridge joins a GPU of one VM to a GPU of the other.
    pub(crate) fn has_nvlink_between(&self, a: &Vm, b: &Vm) -> bool {
        let mut bridged = self.gpus_of(a).filter(|gpu| !gpu.nvlink.is_empty());
        bridged.any(|gpu| self.gpus_of(b).any(|other| other.nvlink == gpu.nvlink))
    }
}

impl VmTable {
    /// Returns the VM that has that kind of claim on the GPU.
    pub fn claimant_of(&self, host: &Host, gpu: &HostGpu, claim: Claim) -> Option<&Vm> {
        self.on_host(&host.id).find(|vm| vm.claim() == Some(claim) && vm.gpus().contains(&gpu.address))
    }
}

impl Fleet {
    /// Looks up `HOST/GPU`, or `GPU` if only one visible host has it. `GPU` is a PCI address or an id.
    pub fn find_gpu(&self, text: &str, is_visible: impl Fn(&Host) -> bool) -> Result<(&Host, &HostGpu), Rejection> {
        let typed = text.trim().to_ascii_lowercase();
        let (host_name, key) = typed.split_once('/').map_or((None, typed.as_str()), |(host, key)| (Some(host), key));
        let is_meant = |gpu: &&HostGpu| {
            // lspci leaves the domain out where it is 0.
            !key.is_empty() && (gpu.id == key || gpu.address == key || gpu.address.strip_prefix("0000:") == Some(key))
        };
        let hosts = self.hosts.all().filter(|host| host_name.is_none_or(|name| name == host.name() || host.id == name));
        let mut found = hosts
            .filter(|host| is_visible(host))
            .filter_map(|host| Some((host, host.inventory.gpus.iter().find(is_meant)?)));
        match (found.next(), found.next()) {
            (Some(one), None) => Ok(one),
            (Some((host, _)), Some(_)) => Err(Rejection::invalid(format!(
                "several hosts have a GPU {key}; name the host too, as {}/{key}",
                host.name()
            ))),
            _ => {
                Err(Rejection::not_found(format!("there is no GPU {}; `gcloudctl gpu list` shows them", quoted(text))))
            }
        }
    }
}

impl State {
    pub fn gpu_state(&self, host: &Host, gpu: &HostGpu) -> GpuState {
        match self.compute.vms.claimant_of(host, gpu, Claim::Held) {
            _ if host.unreachable => GpuState::Unknown,
            _ if host.pending_order(gpu).is_some_and(|order| order.goal() == Goal::Quarantine) => GpuState::Quarantined,
            Some(_) if gpu.condition() == GpuState::Reclaimed => GpuState::Assigned,
            _ if gpu.condition() != GpuState::Unspecified => gpu.condition(),
            Some(_) => GpuState::Assigned,
            None if host.orphans_hold(gpu) => GpuState::Assigned,
            None if host.withholds(gpu) || self.compute.vms.claimant_of(host, gpu, Claim::Reserved).is_some() => {
                GpuState::Reserved
            }
            None => GpuState::Free,
        }
    }

    /// Counts the GPUs that [`gpu_state`](Self::gpu_state) calls free, faster than calling it for each.
    pub fn count_free_gpus(&self, host: &Host) -> usize {
        let taken: Vec<_> = self.compute.vms.on_host(&host.id).flat_map(Vm::gpus).collect();
        let is_free = |gpu: &&HostGpu| {
            gpu.condition() == GpuState::Unspecified && !host.withholds(gpu) && !taken.contains(&&gpu.address)
        };
        if host.unreachable { 0 } else { host.inventory.gpus.iter().filter(is_free).count() }
    }

    /// Records each new quarantine, whether it comes from an order or from the host's own finding.
    pub(crate) fn record_quarantines(&mut self, old: &Host, new: &Host) {
        let is_quarantined = |gpu: &&HostGpu| gpu.condition() == GpuState::Quarantined;
        let was_quarantined = |id: &str| old.inventory.gpus.iter().filter(is_quarantined).any(|gpu| gpu.id == id);
        for gpu in new.inventory.gpus.iter().filter(is_quarantined).filter(|gpu| !was_quarantined(&gpu.id)) {
            let detail = format!("{}: {}", gpu.address, gpu.reason);
            let scope = self.market.audit_scope_of(&new.pool_name);
            self.record_event(AuditEvent::new("host.gpu-quarantined", scope, &new.id, new.name()).with_detail(&detail));
            if let Some(vm) = self.compute.vms.claimant_of(new, gpu, Claim::Held) {
                self.record_event(AuditEvent::on(&vm.owned(), "gpu-quarantined").with_detail(detail));
            }
        }
    }

    /// Gives the order to the GPU's whole unit. Returns `HOST/GPU`.
    pub(crate) fn order_gpu(&mut self, OrderGpu { host_id, order }: OrderGpu) -> Applied {
        let order = order.unwrap_or_default();
        let key = format!("{host_id}/{}", order.gpu_id);
        let (host, gpu) = self.fleet.find_gpu(&key, |_| true)?;
        let unit: Vec<_> = host.unit_of(gpu).cloned().collect();
        let reclaimer = if host.belongs_to_provider() { "its provider" } else { "the operator" };
        let mut host = host.clone();
        host.gpu_orders.retain(|old| unit.iter().all(|gpu| gpu.id != old.gpu_id));
        let serial = self.cloud.revision;
        host.gpu_orders.extend(unit.iter().map(|gpu| GpuOrder { gpu_id: gpu.id.clone(), serial, ..order.clone() }));
        self.put_host(host);
        self.changes.push(Topic::Orders((&host_id).into()));
        self.release_reservations(&host_id, |host, vm| !host.may_assign_gpus_of(vm));

        let holds_unit = |vm: &&Vm| vm.holds_placement() && unit.iter().any(|gpu| vm.gpus().contains(&gpu.address));
        let holder = self.compute.vms.on_host(&host_id).find(holds_unit).cloned();
        if let Some(vm) = holder
            && order.goal() == Goal::Reclaim
            && !vm.is_leaving()
        {
            self.evict_vm(&vm.id, &format!("{reclaimer} reclaimed its GPU"));
        }
        Ok(key)
    }
}
