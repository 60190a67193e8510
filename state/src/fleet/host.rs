//! Hosts.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use gpucloud_api::gpu::Catalogue;
use gpucloud_api::link::{HostGpu, Inventory};
use gpucloud_api::v1::GpuModel;
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_common::ids::{HostId, TenantId};

use crate::store::vm::Claim;
use crate::store::{Happening, Host, UpdateHost, Vm};
use crate::table::object;
use crate::{Applied, CLOUD, Object, State, Topic};

object!(Host, HostId, "host", "host list", |it| (&it.inventory().name, CLOUD));

impl Host {
    pub fn inventory(&self) -> &Inventory {
        static EMPTY: LazyLock<Inventory> = LazyLock::new(Inventory::default);
        self.inventory.as_ref().unwrap_or(&EMPTY)
    }

    pub fn gpu(&self, address: &str) -> Option<&HostGpu> {
        self.inventory().gpus.iter().find(|gpu| gpu.address == address)
    }

    pub fn model_of(&self, gpu: &HostGpu) -> Option<&GpuModel> {
        self.inventory().models.iter().find(|model| model.name == gpu.model)
    }

    /// That of the first of those.
    pub(crate) fn model_name(&self, addresses: &[String]) -> String {
        addresses.first().and_then(|address| self.gpu(address)).map(|gpu| gpu.model.clone()).unwrap_or_default()
    }

    fn stray_addresses(&self) -> impl Iterator<Item = (u32, TenantId, HostId)> {
        self.orphans.iter().map(|orphan| (orphan.order().ip_address, (&orphan.order().tenant_id).into(), self.id()))
    }

    fn as_peer(&self) -> impl PartialEq {
        let Inventory { name, address, overlay, .. } = self.inventory();
        (self.number, name, address, overlay)
    }

    /// What placements rest on, as opposed to the cards' passing condition.
    fn layout(&self) -> impl Iterator<Item = [&String; 4]> {
        self.inventory().gpus.iter().map(|gpu| [&gpu.address, &gpu.model, &gpu.unit, &gpu.nvlink])
    }
}

impl State {
    /// Whether it would change anything. Others stay out of the log, so a failover writes nothing for its hosts.
    pub fn is_news_of_host(&self, update: &UpdateHost) -> bool {
        let Ok(host) = self.fleet.hosts.require(&update.id) else { return true };
        host.unreachable
            || host.unreconciled
            || Some(&self.with_usable_name(host, update.inventory.clone().unwrap_or_default()))
                != host.inventory.as_ref()
            || update.holdings.as_ref().is_some_and(|holdings| !self.agrees_with(host, holdings))
    }

    /// A host keeps its name if another has the one that it wants.
    fn with_usable_name(&self, host: &Host, inventory: Inventory) -> Inventory {
        match self.fleet.hosts.find(CLOUD, &inventory.name) {
            Ok(_) => Inventory { name: host.name().to_owned(), ..inventory },
            Err(_) => inventory,
        }
    }

    /// Takes the host's own word. The operator's orders stay as they are.
    pub(crate) fn update_host(&mut self, UpdateHost { id, inventory, holdings }: UpdateHost) -> Applied {
        let old = self.fleet.hosts.require(&id)?.clone();
        let mut inventory = self.with_usable_name(&old, inventory.unwrap_or_default());
        if !self.runs_protocol(2) {
            inventory.gpus.iter_mut().for_each(|gpu| gpu.is_lost = false);
        }
        let orphans = holdings.map_or_else(|| old.orphans.clone(), |holdings| self.reconcile(&old, &holdings));
        let mut host = Host {
            inventory: Some(inventory.clone()),
            orphans,
            unreachable: false,
            unreconciled: false,
            ..old.clone()
        };
        let reshaped = !old.layout().eq(host.layout()) || old.inventory().capacity != inventory.capacity;
        if host.number == 0 && host.is_routed() {
            self.cloud.last_host_number += 1;
            host.number = self.cloud.last_host_number;
        }
        if old.as_peer() != host.as_peer() {
            self.renew_networks_around(&host);
            // Its VMs may have been placed before networks had numbers.
            for tenant_id in self.compute.vms.on_host(&id).map(|vm| vm.tenant_id.clone()).collect::<Vec<_>>() {
                self.number_networks_of(&tenant_id, &id);
            }
        }
        self.observe_quarantines(&old, &host);
        self.put_host(host);
        if old.inventory().models.iter().any(|model| !inventory.models.contains(model)) {
            self.rebuild_catalogue();
        }
        self.follow_images(&old, &inventory);
        self.changes.push(Topic::Orders((&id).into()));
        self.learn_fingerprints();
        self.release_reservations(&id, |host, vm| reshaped || !host.offers_gpus_of(vm));
        Ok(id)
    }

    /// Silence frees nothing that a VM holds. Only those that still wait to start are placed again.
    pub(crate) fn lose_host(&mut self, id: &str) -> Applied {
        let host = self.fleet.hosts.require(id)?.clone();
        let running = self.compute.vms.on_host(id).filter(|vm| vm.claim() == Claim::Held && !host.unreachable);
        let cause = format!("its host {} does not answer", host.name());
        for happening in Vec::from_iter(running.map(|vm| Happening::to(&vm.owned(), "unreachable").because(&cause))) {
            self.observe(happening);
        }
        self.put_host(Host { unreachable: true, ..host });
        self.release_reservations(id, |_, _| true);
        Ok(id.to_owned())
    }

    pub(crate) fn release_reservations(&mut self, host_id: &str, is_void: impl Fn(&Host, &Vm) -> bool) {
        let Ok(host) = self.fleet.hosts.require(host_id) else { return };
        let waiting = self.compute.vms.on_host(host_id).filter(|vm| vm.claim() == Claim::Reserved && is_void(host, vm));
        let waiting: Vec<_> = waiting.cloned().collect();
        for vm in waiting {
            self.put_vm(vm.released(VmState::Queued, "its host changed or fell silent; looking for a place again"));
            self.changes.push(Topic::Unplaced);
        }
    }

    pub(crate) fn put_host(&mut self, host: Host) {
        host.inventory().models.iter().for_each(|model| self.fleet.catalogue.learn(model));
        self.changes.extend(self.compute.vms.on_host(&host.id).map(|vm| Topic::Vm(vm.id())));
        self.market.stirred_meters.extend(self.compute.vms.on_host(&host.id).map(|vm| vm.id.as_str().into()));
        self.take_host(&host.id());
        self.market.pool_hosts.insert(((&host.pool).into(), host.id()));
        *self.fleet.host_keys.entry(host.public_key.clone()).or_default() += 1;
        self.compute.vms.stray_addresses.extend(host.stray_addresses());
        self.fleet.wiring.extend(host.circuit().map(|name| (name.to_owned(), host.id())));
        self.fleet.hosts.put(host);
        self.stir_queue();
    }

    pub(crate) fn take_host(&mut self, id: &HostId) {
        self.touch_host(id.as_str());
        let Some(host) = self.fleet.hosts.remove(id) else { return };
        host.stray_addresses().for_each(|address| _ = self.compute.vms.stray_addresses.remove(&address));
        self.market.pool_hosts.remove(&((&host.pool).into(), id.clone()));
        host.circuit().map(|name| self.fleet.wiring.remove(&(name.to_owned(), id.clone())));
        match self.fleet.host_keys.get_mut(&host.public_key) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.fleet.host_keys.remove(&host.public_key)),
        }
    }

    pub(crate) fn rebuild_catalogue(&mut self) {
        self.fleet.catalogue = Catalogue::with_models(&self.settings().models);
        self.fleet
            .hosts
            .all()
            .flat_map(|host| &host.inventory().models)
            .for_each(|model| self.fleet.catalogue.learn(model));
    }

    /// The hosts whose record or VMs have changed since the last call, for the one view that placement keeps.
    pub fn take_touched_hosts(&self) -> BTreeSet<HostId> {
        std::mem::take(&mut self.fleet.touched_hosts.lock().unwrap())
    }

    pub(crate) fn touch_host(&mut self, id: &str) {
        self.fleet.touched_hosts.get_mut().unwrap().extend((!id.is_empty()).then(|| id.into()));
    }
}
