//! A host as the API shows it.
//!
//! Whoever manages the host's pool sees everything. Any other tenant sees the hardware, and only its own VMs and disks.

use std::collections::BTreeSet;

use gpucloud_api::link::overlay;
use gpucloud_api::v1::{Host, Sizes, host};
use gpucloud_state::{self as records, CLOUD, Orphan, State, StoreKind};

use crate::services::request::Call;

impl<T> Call<T> {
    pub(super) fn host_view(&self, state: &State, host: &records::Host) -> Host {
        let inventory = &host.inventory;
        let is_manager = self.manages_pool(state.market.pool_of(host));
        let sees_tenant = |tenant_id: &str| is_manager || tenant_id == self.tenant_id().as_str();
        let vms = || state.compute.vms.on_host(&host.id).filter(|vm| sees_tenant(&vm.tenant_id));
        let active_vms = || vms().filter(|vm| vm.holds_placement());
        let count_stores = |kind| {
            let stores = state.storage.stores.on_host(&host.id);
            stores.filter(|store| store.kind() == kind && sees_tenant(&store.tenant_id)).count() as u32
        };
        let troubles = inventory.troubles.iter().filter(|trouble| sees_tenant(&trouble.tenant_id));
        let warnings: BTreeSet<_> = troubles.map(|trouble| trouble.text.clone()).collect();
        let only_tenant_id = state.only_tenant_of(host).filter(|tenant_id| sees_tenant(tenant_id));

        let mut view = Host {
            id: host.id.to_string(),
            name: inventory.name.clone(),
            state: host_state(host).into(),
            cordoned: host.cordoned,
            draining: host.draining,
            labels: host.labels.clone(),
            power: Some(host.power()),
            power_watts: state.held_watts(host),
            volumes: count_stores(StoreKind::Volume),
            shares: count_stores(StoreKind::Share),
            vms: vms().filter(|vm| vm.has_disk()).count() as u32,
            active_vms: active_vms().count() as u32,
            active_spot_vms: active_vms().filter(|vm| vm.spec.spot).count() as u32,
            version: inventory.release.clone(),
            overlay: describe_overlay(host),
            warnings: warnings.into_iter().collect(),
            pool: host.pool_name.clone(),
            gpus: self.gpu_views(state, host),
            capacity: inventory.capacity,
            free: Some(free_sizes(state, host)),
            vmm: inventory.vmm.clone(),
            vmm_reason: inventory.vmm_reason.clone(),
            confinement: inventory.confinement.clone(),
            accel: inventory.accel.clone(),
            net: inventory.net.clone(),
            only_tenant: only_tenant_id.map(|tenant_id| state.access.tenant_name(tenant_id)).unwrap_or_default(),
            images: image_names(state, host),
            ..Host::default()
        };
        if is_manager {
            view.findings = inventory.findings.clone();
            view.departures = state.count_drain_work(host) as u32;
            view.orphans = host.orphans.iter().map(|orphan| self.orphan_view(orphan)).collect();
        }
        // The address of a provider's host may be that of somebody's home.
        if is_manager || !host.belongs_to_provider() {
            view.address = inventory.address.clone();
        }
        view
    }

    fn orphan_view(&self, orphan: &Orphan) -> host::Orphan {
        let order = &orphan.order;
        // A provider does not learn the names of its renters' VMs.
        let may_see_name = self.caller.is_operator() || order.tenant_id == self.tenant_id().as_str();
        host::Orphan {
            id: order.id.clone(),
            name: if may_see_name { order.name.clone() } else { String::new() },
            running: orphan.active,
            gpus: if orphan.active { order.gpu_addresses.clone() } else { Vec::new() },
            disk_mib: order.sizes.unwrap_or_default().disk_mib,
            deleting: orphan.deleting,
        }
    }
}

fn host_state(host: &records::Host) -> host::State {
    if host.unreachable {
        host::State::Unreachable
    } else if host.cordoned {
        host::State::Cordoned
    } else {
        host::State::Ready
    }
}

fn describe_overlay(host: &records::Host) -> String {
    let Some(overlay) = &host.inventory.overlay else { return String::new() };
    match overlay.kind() {
        overlay::Kind::None => format!("none: {}", overlay.reason),
        kind => kind.as_str_name().to_lowercase(),
    }
}

/// The vCPUs, memory and disk that no VM holds or has reserved.
fn free_sizes(state: &State, host: &records::Host) -> Sizes {
    let mut free = Sizes { disk_mib: state.free_disk_mib(host).unwrap_or(0), ..host.usable_capacity() };
    for vm in state.compute.vms.on_host(&host.id).filter(|vm| vm.has_claim()) {
        free.vcpus = free.vcpus.saturating_sub(vm.sizes().vcpus);
        free.memory_mib = free.memory_mib.saturating_sub(vm.sizes().memory_mib);
    }
    free
}

/// The images that the host can boot: its own, and the public images, which any real host can fetch.
fn image_names(state: &State, host: &records::Host) -> Vec<String> {
    let mut names: BTreeSet<_> = host.inventory.images.iter().cloned().collect();
    if !host.is_simulated() {
        names.extend(state.compute.images_of(CLOUD).map(|image| image.name.clone()));
    }
    names.into_iter().collect()
}
