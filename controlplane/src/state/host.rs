//! Hosts, and the orders that they get.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use gpucloud_api::ids::{HostId, TenantId, is_store_id};
use gpucloud_api::link::vm_order::Goal;
use gpucloud_api::link::{HostGpu, Image, Inventory, VmOrder};
use gpucloud_api::v1::GpuModel;
use gpucloud_api::v1::vm::{OnPreempt, State as VmState};

use super::network::network_id;
use super::store::vm::Claim;
use super::store::{Happening, Host, UpdateHost, Vm};
use super::{Applied, CLOUD, Object, State, Topic, image_name};

impl Object for Host {
    type Id = HostId;
    const NOUN: &str = "host";
    const LISTED_BY: &str = "host list";

    fn id(&self) -> HostId {
        (&self.id).into()
    }
    fn name(&self) -> &str {
        &self.inventory().name
    }
    fn scope(&self) -> &str {
        CLOUD
    }
}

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
    pub(super) fn model_name(&self, addresses: &[String]) -> String {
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
        let Ok(host) = self.hosts.require(&update.id) else { return true };
        host.unreachable
            || host.unreconciled
            || Some(&self.with_usable_name(host, update.inventory.clone().unwrap_or_default()))
                != host.inventory.as_ref()
            || update.holdings.as_ref().is_some_and(|holdings| !self.agrees_with(host, holdings))
    }

    /// A host keeps its name if another has the one that it wants.
    fn with_usable_name(&self, host: &Host, inventory: Inventory) -> Inventory {
        match self.hosts.find(CLOUD, &inventory.name) {
            Ok(_) => Inventory { name: host.name().to_owned(), ..inventory },
            Err(_) => inventory,
        }
    }

    /// Takes the host's own word. The operator's orders stay as they are.
    pub(super) fn update_host(&mut self, UpdateHost { id, inventory, holdings }: UpdateHost) -> Applied {
        let old = self.hosts.require(&id)?.clone();
        let inventory = self.with_usable_name(&old, inventory.unwrap_or_default());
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
            for tenant_id in self.vms.on_host(&id).map(|vm| vm.tenant_id.clone()).collect::<Vec<_>>() {
                self.number_networks_of(&tenant_id, &id);
            }
        }
        self.observe_quarantines(&old, &host);
        self.put_host(host);
        self.follow_images(&old, &inventory);
        self.changes.push(Topic::Orders((&id).into()));
        self.learn_fingerprints();
        self.release_reservations(&id, |host, vm| reshaped || !host.offers_gpus_of(vm));
        Ok(id)
    }

    pub(super) fn register_host(&mut self, host: Host) -> Applied {
        self.hosts.check_name(&host)?;
        if self.hosts.get(&host.id()).is_none() {
            self.put_host(host.clone());
        }
        self.update_host(UpdateHost { id: host.id, inventory: host.inventory, holdings: None })
    }

    /// Silence frees nothing that a VM holds. Only those that still wait to start are placed again.
    pub(super) fn lose_host(&mut self, id: &str) -> Applied {
        let host = self.hosts.require(id)?.clone();
        let running = self.vms.on_host(id).filter(|vm| vm.claim() == Claim::Held && !host.unreachable);
        let cause = format!("its host {} does not answer", host.name());
        for happening in Vec::from_iter(running.map(|vm| Happening::to(&vm.owned(), "unreachable").because(&cause))) {
            self.observe(happening);
        }
        self.put_host(Host { unreachable: true, ..host });
        self.release_reservations(id, |_, _| true);
        Ok(id.to_owned())
    }

    pub(super) fn release_reservations(&mut self, host_id: &str, is_void: impl Fn(&Host, &Vm) -> bool) {
        let Ok(host) = self.hosts.require(host_id) else { return };
        let waiting = self.vms.on_host(host_id).filter(|vm| vm.claim() == Claim::Reserved && is_void(host, vm));
        let waiting: Vec<_> = waiting.cloned().collect();
        for vm in waiting {
            self.put_vm(vm.released(VmState::Queued, "its host changed or fell silent; looking for a place again"));
            self.changes.push(Topic::Unplaced);
        }
    }

    pub(super) fn put_host(&mut self, host: Host) {
        host.inventory().models.iter().for_each(|model| self.catalogue.learn(model));
        self.changes.extend(self.vms.on_host(&host.id).map(|vm| Topic::Vm(vm.id())));
        self.stirred_meters.extend(self.vms.on_host(&host.id).map(|vm| vm.id.as_str().into()));
        self.take_host(&host.id());
        self.pool_hosts.insert(((&host.pool).into(), host.id()));
        *self.host_keys.entry(host.public_key.clone()).or_default() += 1;
        self.vms.stray_addresses.extend(host.stray_addresses());
        self.wiring.extend(host.circuit().map(|name| (name.to_owned(), host.id())));
        self.hosts.put(host);
        self.stir_queue();
    }

    pub(super) fn take_host(&mut self, id: &HostId) {
        self.touch_host(id.as_str());
        let Some(host) = self.hosts.remove(id) else { return };
        host.stray_addresses().for_each(|address| _ = self.vms.stray_addresses.remove(&address));
        self.pool_hosts.remove(&((&host.pool).into(), id.clone()));
        host.circuit().map(|name| self.wiring.remove(&(name.to_owned(), id.clone())));
        match self.host_keys.get_mut(&host.public_key) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.host_keys.remove(&host.public_key)),
        }
    }

    /// For a change that may concern any of a tenant's running VMs.
    pub(super) fn renew_orders_of(&mut self, tenant_id: &str) {
        let running = self.vms.in_scope(tenant_id, "").filter(|vm| vm.claim() == Claim::Held);
        let hosts: BTreeSet<HostId> = running.map(|vm| (&vm.host_id).into()).collect();
        self.changes.extend(hosts.into_iter().map(Topic::Orders));
    }

    /// Their secrets are still sealed.
    pub fn orders_for<'a>(&'a self, host: &'a Host) -> impl Iterator<Item = VmOrder> {
        let doomed = host.orphans.iter().filter(|orphan| orphan.deleting && !is_store_id(&orphan.order().id));
        let doomed = doomed.map(|orphan| {
            let VmOrder { id, run, .. } = orphan.order();
            VmOrder { id: id.clone(), run: *run, goal: Goal::Delete.into(), ..VmOrder::default() }
        });
        let is_here = |vm: &&Vm| vm.has_disk() && self.tasks.get(&host.id, &vm.id).is_none();
        self.vms.on_host(&host.id).filter(is_here).map(|vm| self.order(host, vm)).chain(doomed)
    }

    fn order(&self, host: &Host, vm: &Vm) -> VmOrder {
        let goal = match vm.state() {
            VmState::Starting | VmState::Running => Goal::Run,
            VmState::Preempting if vm.node().is_drained => Goal::Stop,
            VmState::Preempting => Goal::Preempt,
            VmState::Deleting => Goal::Delete,
            _ if vm.force_stop => Goal::Kill,
            _ => Goal::Stop,
        };
        let bare = VmOrder { id: vm.id.clone(), run: vm.run, goal: goal.into(), ..VmOrder::default() };
        if vm.claim() != Claim::Held {
            return bare;
        }
        let spec = vm.spec();
        VmOrder {
            name: vm.name.clone(),
            tenant_id: vm.tenant_id.clone(),
            gpu_addresses: vm.gpus.clone(),
            sizes: vm.sizes,
            image: image_name(vm.image_key()).to_owned(),
            image_parts: self.image_needed_by(vm).or_else(|| host.own_image_for(vm)).map(Image::without_packages),
            user_data: spec.sealed_user_data.clone(),
            mig: spec.mig.clone(),
            job: self.job_order(vm),
            cluster: self.cluster_order(vm).filter(|_| vm.shelved.is_none()),
            ip_address: vm.ip_address,
            ssh_keys: self.keys_for(vm),
            spot: spec.spot,
            on_preempt: match spec.on_preempt() {
                _ if vm.is_deleted_on_preemption() => OnPreempt::Delete,
                OnPreempt::Requeue => OnPreempt::Requeue,
                _ => OnPreempt::Stop,
            }
            .into(),
            idle_timeout_s: self.timeouts_of(vm).idle_timeout_s(),
            cause: if vm.has_expired { &vm.reason } else { &vm.forewarning }.clone(),
            network_id: self.apart_network_of(vm).map(network_id).unwrap_or_default(),
            notice_s: vm.notice_s,
            instance_type: if vm.gpus.is_empty() {
                "cpu".to_owned()
            } else {
                format!("{}x{}", vm.gpu_model, vm.gpus.len())
            },
            limits: Some(self.limits_of(vm)),
            bridge: self.bridge_of(vm).unwrap_or_default().to_owned(),
            shares: self.share_orders(vm),
            volumes: self.volume_orders(vm),
            ..bare
        }
    }
}
