//! Who may have a GPU, and the operator's orders about it. The host knows a card's condition, and reports it.

use gpucloud_api::link::gpu_order::Goal;
use gpucloud_api::link::{GpuOrder, HostGpu};
use gpucloud_api::v1::gpu::State as GpuState;
use gpucloud_common::Rejection;
use gpucloud_common::text::quoted;

use crate::store::vm::Claim;
use crate::store::{Happening, Host, OrderGpu, Vm};
use crate::{Applied, Object, State, Topic};

impl Host {
    pub fn unit_of<'a>(&'a self, gpu: &'a HostGpu) -> impl Iterator<Item = &'a HostGpu> {
        self.inventory().gpus.iter().filter(|other| other.unit == gpu.unit)
    }

    /// An order that the host has not yet confirmed.
    pub fn pending_order(&self, gpu: &HostGpu) -> Option<&GpuOrder> {
        self.gpu_orders.iter().find(|order| order.gpu_id == gpu.id && order.serial != gpu.order_seen)
    }

    /// From the moment of an order, so that nothing lands on a card before its host has heard.
    pub fn withholds(&self, gpu: &HostGpu) -> bool {
        gpu.withheld
            || self.orphans_hold(gpu)
            || self.pending_order(gpu).is_some_and(|order| order.goal() != Goal::Release)
    }

    pub(crate) fn offers_gpus_of(&self, vm: &Vm) -> bool {
        let is_open = |gpu: &HostGpu| {
            !self.withholds(gpu) && (gpu.only_for_tenant_id.is_empty() || gpu.only_for_tenant_id == vm.tenant_id)
        };
        vm.gpus.iter().all(|address| self.gpu(address).is_some_and(is_open))
    }

    /// Whether an NVLink bridge joins a GPU of one to a GPU of the other.
    pub(crate) fn bridges(&self, a: &Vm, b: &Vm) -> bool {
        let links = |vm: &Vm| -> Vec<&String> {
            let gpus = vm.gpus.iter().filter_map(|address| self.gpu(address));
            gpus.map(|gpu| &gpu.nvlink).filter(|link| !link.is_empty()).collect()
        };
        links(a).iter().any(|link| links(b).contains(link))
    }
}

impl State {
    pub fn user_of(&self, host: &Host, gpu: &HostGpu, claim: Claim) -> Option<&Vm> {
        self.compute.vms.on_host(&host.id).find(|vm| vm.claim() == claim && vm.gpus.contains(&gpu.address))
    }

    pub fn gpu_state(&self, host: &Host, gpu: &HostGpu) -> GpuState {
        match self.user_of(host, gpu, Claim::Held) {
            _ if host.unreachable => GpuState::Unknown,
            _ if host.pending_order(gpu).is_some_and(|order| order.goal() == Goal::Quarantine) => GpuState::Quarantined,
            Some(_) if gpu.condition() == GpuState::Reclaimed => GpuState::Assigned,
            _ if gpu.condition() != GpuState::Unspecified => gpu.condition(),
            Some(_) => GpuState::Assigned,
            None if host.orphans_hold(gpu) => GpuState::Assigned,
            None if host.withholds(gpu) || self.user_of(host, gpu, Claim::Reserved).is_some() => GpuState::Reserved,
            None => GpuState::Free,
        }
    }

    /// Those that [`gpu_state`](Self::gpu_state) calls free, at less cost.
    pub fn free_gpus(&self, host: &Host) -> usize {
        let taken: Vec<_> = self.compute.vms.on_host(&host.id).flat_map(|vm| &vm.gpus).collect();
        let is_free = |gpu: &&HostGpu| {
            gpu.condition() == GpuState::Unspecified && !host.withholds(gpu) && !taken.contains(&&gpu.address)
        };
        if host.unreachable { 0 } else { host.inventory().gpus.iter().filter(is_free).count() }
    }

    /// By `HOST/GPU`, or by `GPU` where only one host has it. `GPU` is an address or an id.
    pub fn find_gpu(&self, text: &str, is_seen: impl Fn(&Host) -> bool) -> Result<(&Host, &HostGpu), Rejection> {
        let typed = text.trim().to_ascii_lowercase();
        let (host_name, key) = typed.split_once('/').map_or((None, typed.as_str()), |(host, key)| (Some(host), key));
        let is_meant = |gpu: &&HostGpu| {
            // lspci leaves the domain out where it is 0.
            !key.is_empty() && (gpu.id == key || gpu.address == key || gpu.address.strip_prefix("0000:") == Some(key))
        };
        let hosts =
            self.fleet.hosts.all().filter(|host| host_name.is_none_or(|name| name == host.name() || name == host.id));
        let mut found = hosts
            .filter(|host| is_seen(host))
            .filter_map(|host| Some((host, host.inventory().gpus.iter().find(is_meant)?)));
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

    /// Whether by an order or by the host's own finding.
    pub(crate) fn observe_quarantines(&mut self, old: &Host, new: &Host) {
        let is_out = |gpu: &&HostGpu| gpu.condition() == GpuState::Quarantined;
        let was_out = |id: &str| old.inventory().gpus.iter().filter(is_out).any(|gpu| gpu.id == id);
        for gpu in new.inventory().gpus.iter().filter(is_out).filter(|gpu| !was_out(&gpu.id)) {
            let detail = format!("{}: {}", gpu.address, gpu.reason);
            let holder = self
                .user_of(new, gpu, Claim::Held)
                .map(|vm| Happening::to(&vm.owned(), "gpu-quarantined").because(&detail));
            self.observe_of_host("host.gpu-quarantined", new, detail);
            holder.into_iter().for_each(|happening| self.observe(happening));
        }
    }

    /// The order goes to the GPU's whole unit. Returns `HOST/GPU`.
    pub(crate) fn order_gpu(&mut self, OrderGpu { host_id, order }: OrderGpu) -> Applied {
        let order = order.unwrap_or_default();
        let key = format!("{host_id}/{}", order.gpu_id);
        let (host, gpu) = self.find_gpu(&key, |_| true)?;
        let unit: Vec<_> = host.unit_of(gpu).cloned().collect();
        let mut host = host.clone();
        host.gpu_orders.retain(|old| unit.iter().all(|gpu| gpu.id != old.gpu_id));
        let serial = self.cloud.revision;
        host.gpu_orders.extend(unit.iter().map(|gpu| GpuOrder { gpu_id: gpu.id.clone(), serial, ..order.clone() }));
        self.put_host(host);
        self.changes.push(Topic::Orders((&host_id).into()));
        self.release_reservations(&host_id, |host, vm| !host.offers_gpus_of(vm));

        let holds_it = |vm: &&Vm| vm.claim() == Claim::Held && unit.iter().any(|gpu| vm.gpus.contains(&gpu.address));
        let holder = self.compute.vms.on_host(&host_id).find(holds_it).cloned();
        if let Some(vm) = holder.filter(|vm| order.goal() == Goal::Reclaim && !vm.is_leaving()) {
            let by = if self.fleet.hosts.require(&host_id).is_ok_and(Host::is_providers) {
                "its provider"
            } else {
                "the operator"
            };
            self.evict(&vm.id, &format!("{by} reclaimed its GPU"));
        }
        Ok(key)
    }
}
