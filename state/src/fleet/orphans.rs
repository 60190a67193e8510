//! Orphans: VMs and stores that are on a host but unknown to the controllers. `reconcile` finds them.
//!
//! An orphan keeps its GPUs and its disk space until an operator deletes it.

use gpucloud_api::link::vm_report::Phase;
use gpucloud_api::link::{HostGpu, VmReport};
use gpucloud_api::v1::Sizes;
use gpucloud_common::Rejection;
use gpucloud_common::ids::is_store_id;

use crate::proto::DeleteOrphan;
use crate::{Applied, Host, Object, Orphan, State, Topic};

impl Host {
    pub fn orphan(&self, id: &str) -> Option<&Orphan> {
        self.orphans.iter().find(|orphan| orphan.order.id == id)
    }

    /// Whether a running orphan has this GPU, or a GPU that is bridged to it.
    pub fn orphans_hold(&self, gpu: &HostGpu) -> bool {
        let held = self.orphans.iter().filter(|orphan| orphan.active).flat_map(|orphan| &orphan.order.gpu_addresses);
        held.filter_map(|address| self.gpu(address))
            .any(|theirs| theirs.address == gpu.address || (!gpu.nvlink.is_empty() && theirs.nvlink == gpu.nvlink))
    }

    /// Returns the host's capacity, less what its orphans take.
    pub fn usable_capacity(&self) -> Sizes {
        let mut capacity = self.inventory.capacity.unwrap_or_default();
        for orphan in &self.orphans {
            let taken = orphan.order.sizes.unwrap_or_default();
            capacity.disk_mib = capacity.disk_mib.saturating_sub(taken.disk_mib);
            if orphan.active {
                capacity.vcpus = capacity.vcpus.saturating_sub(taken.vcpus);
                capacity.memory_mib = capacity.memory_mib.saturating_sub(taken.memory_mib);
            }
        }
        capacity
    }

    /// Returns the changed host, if the report is about one of its orphans and changes anything.
    pub(crate) fn with_orphan_report(&self, report: &VmReport) -> Option<Self> {
        let position = self.orphans.iter().position(|orphan| orphan.order.id == report.id)?;
        let mut host = self.clone();
        match report.phase() {
            Phase::Deleted => drop(host.orphans.remove(position)),
            Phase::Stopped | Phase::Failed if host.orphans[position].active => host.orphans[position].active = false,
            _ => return None,
        }
        Some(host)
    }
}

impl State {
    pub(crate) fn delete_orphan(&mut self, DeleteOrphan { host_id, vm_id }: DeleteOrphan) -> Applied {
        let mut host = self.fleet.hosts.require(&host_id)?.clone();
        let orphan = host.orphans.iter_mut().find(|orphan| orphan.order.id == vm_id);
        orphan.ok_or_else(|| Rejection::not_found("that orphan has gone"))?.deleting = true;
        if is_store_id(&vm_id) {
            self.discard_copy(&host.id, &vm_id, 0);
        }
        self.changes.push(Topic::Orders(host.id()));
        self.put_host(host);
        Ok(host_id)
    }
    pub(crate) fn forget_orphan(&mut self, host_id: &str, id: &str) {
        let has_it = |host: &&Host| host.orphans.iter().any(|orphan| orphan.order.id == id);
        if let Some(mut host) = self.fleet.hosts.get(&host_id.into()).filter(has_it).cloned() {
            host.orphans.retain(|orphan| orphan.order.id != id);
            self.put_host(host);
        }
    }

    /// The host has refused to delete this orphan, so it is no longer being deleted.
    pub(crate) fn cancel_orphan_deletion(&mut self, host_id: &str, id: &str) {
        let Some(mut host) = self.fleet.hosts.get(&host_id.into()).cloned() else { return };
        if let Some(orphan) = host.orphans.iter_mut().find(|orphan| orphan.deleting && orphan.order.id == id) {
            orphan.deleting = false;
            self.put_host(host);
        }
    }
}
