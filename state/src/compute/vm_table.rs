//! VMs with their indexes. Every change to a VM passes through here.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;

use gpucloud_common::Rejection;
use gpucloud_common::guest::{FIRST_ADDRESS, LAST_ADDRESS};
use gpucloud_common::ids::{HostId, TenantId, VmId};

use crate::store::vm::Claim;
use crate::store::{Host, Vm};
use crate::table::{object, unfile};
use crate::{Object, State, Table, Topic};

object!(Vm, VmId, "VM", "vm list", |it| (&it.name, &it.tenant_id));

#[derive(Default)]
pub struct VmTable {
    table: Table<Vm>,
    by_host: BTreeMap<HostId, BTreeSet<VmId>>,
    addresses: BTreeMap<TenantId, BTreeSet<u32>>,
    /// The ids of stores, each with a VM that has it.
    users: BTreeSet<(String, VmId)>,
    /// Those that wait in the queue, the oldest first.
    line: BTreeSet<(i64, VmId)>,
    pub(crate) by_host_port: BTreeMap<u32, VmId>,
    /// The addresses of orphans, with their tenants and hosts.
    pub(crate) stray_addresses: BTreeSet<(u32, TenantId, HostId)>,
}

impl Deref for VmTable {
    type Target = Table<Vm>;

    fn deref(&self) -> &Table<Vm> {
        &self.table
    }
}

impl VmTable {
    pub fn on_host<'a>(&'a self, host_id: &str) -> impl Iterator<Item = &'a Vm> + use<'a> {
        self.by_host.get(&host_id.into()).into_iter().flatten().filter_map(|id| self.table.get(id))
    }

    /// Those that have a store, running or not. With a VM's id, that VM.
    pub fn using<'a>(&'a self, id: &'a str) -> impl Iterator<Item = &'a Vm> {
        let users = self.users.range((id.to_owned(), VmId::from(""))..).take_while(move |(store, _)| store == id);
        self.get(&id.into()).into_iter().chain(users.filter_map(|(_, vm)| self.get(vm)))
    }

    pub fn in_line(&self) -> impl ExactSizeIterator<Item = &Vm> {
        self.line.iter().map(|(_, id)| self.get(id).expect("the index follows the table"))
    }

    /// Those that still wait to start with it.
    pub fn mates_of<'a>(&'a self, vm: &'a Vm) -> impl Iterator<Item = &'a Vm> {
        vm.mate_ids.iter().filter_map(|id| self.get(&id.into())).filter(|mate| mate.mate_ids.contains(&vm.id))
    }

    fn free_address(&self, tenant_id: &str, kept: &[u32]) -> Option<u32> {
        let (first, last) = (FIRST_ADDRESS.to_bits(), LAST_ADDRESS.to_bits());
        let (tenant, none) = (TenantId::from(tenant_id), BTreeSet::new());
        let used = self.addresses.get(&tenant).unwrap_or(&none);
        let is_stray = |address: u32| {
            let next = self.stray_addresses.range((address, tenant.clone(), "".into())..).next();
            next.is_some_and(|(found, owner, _)| *found == address && *owner == tenant)
        };
        let next = used.last().map_or(first, |highest| highest.saturating_add(1));
        (next..=last)
            .chain(first..next)
            .find(|address| !used.contains(address) && !kept.contains(address) && !is_stray(*address))
    }
}

impl State {
    /// A cluster keeps its control plane's from one VM to the next.
    pub(crate) fn free_address(&self, tenant_id: &str) -> Result<u32, Rejection> {
        let kept = self.kubernetes.clusters.in_scope(tenant_id, "").flat_map(|cluster| &cluster.control_plane);
        self.compute
            .vms
            .free_address(tenant_id, &Vec::from_iter(kept.map(|vm| vm.ip_address)))
            .ok_or_else(|| Rejection::exhausted("the tenant's network has no address left; delete some of its VMs"))
    }

    pub(crate) fn put_vm(&mut self, mut vm: Vm) {
        let id = vm.id();
        if vm.gpu_model.is_empty() && !vm.gpus.is_empty() {
            vm.gpu_model =
                self.fleet.hosts.get(&(&vm.host_id).into()).map(|host| host.model_name(&vm.gpus)).unwrap_or_default();
        }
        self.touch_host(&vm.host_id);
        self.stir_job_of(&vm);
        self.stir_meters_of(&vm);
        self.changes.push(Topic::Orders((&vm.host_id).into()));
        // Its name, tenant and address never change.
        self.changes.push(Topic::Vm(id.clone()));
        self.tell_peers(self.compute.vms.get(&id).and_then(Vm::presence) != vm.presence(), &vm);
        let is_indexed_alike = |old: &Vm| {
            old.host_id == vm.host_id && old.spec().ports == vm.spec().ports && old.store_ids().eq(vm.store_ids())
        };
        match self.compute.vms.table.get_mut(&id) {
            Some(old)
                if is_indexed_alike(old) && old.charge() == vm.charge() && !old.is_waiting() && !vm.is_waiting() =>
            {
                let has_begun_to_leave = vm.is_leaving() && !old.is_leaving();
                *old = vm;
                if has_begun_to_leave {
                    self.stir_queue();
                }
                return;
            }
            Some(_) => self.take_vm(&id, vm.claim() == Claim::None),
            None => {}
        }
        self.account_for_vm(&vm, 1);
        if vm.is_in_line() {
            self.compute.vms.line.insert((vm.queue_time_ms, id.clone()));
            self.changes.push(Topic::Queue);
        }
        self.compute.vms.users.extend(vm.store_ids().map(|store| (store.to_owned(), id.clone())));
        self.compute.vms.by_host_port.extend(vm.spec().ports.iter().map(|port| (port.host_port, id.clone())));
        self.compute.vms.by_host.entry((&vm.host_id).into()).or_default().insert(id);
        self.compute.vms.addresses.entry((&vm.tenant_id).into()).or_default().insert(vm.ip_address);
        self.compute.vms.table.put(vm);
    }

    pub(crate) fn remove_vm(&mut self, id: &VmId) {
        self.changes.push(Topic::Vm(id.clone()));
        if let Some(vm) = self.compute.vms.get(id).filter(|vm| vm.presence().is_some()).cloned() {
            self.tell_peers(true, &vm);
        }
        self.take_vm(id, true);
    }

    fn stir_job_of(&mut self, vm: &Vm) {
        self.compute.stirred_jobs.extend((!vm.job_id.is_empty()).then(|| (&vm.job_id).into()));
    }

    /// For a change that may let a VM out of the queue.
    pub(crate) fn stir_queue(&mut self) {
        self.changes.extend((!self.compute.vms.line.is_empty()).then_some(Topic::Queue));
    }

    /// Out of the table and its indexes. With `makes_room`, others may have waited for what it had.
    fn take_vm(&mut self, id: &VmId, makes_room: bool) {
        let Some(vm) = self.compute.vms.table.remove(id) else { return };
        self.account_for_vm(&vm, -1);
        self.stir_job_of(&vm);
        self.stir_meters_of(&vm);
        if makes_room || vm.is_in_line() {
            self.stir_queue();
            let circuit = self.fleet.hosts.get(&(&vm.host_id).into()).and_then(Host::circuit).map(String::from);
            let neighbours = circuit.iter().flat_map(|name| self.hosts_on(name)).map(|host| &host.id);
            let hosts: Vec<_> =
                self.compute.vms.mates_of(&vm).map(|mate| &mate.host_id).chain(neighbours).cloned().collect();
            self.compute.stirred_hosts.extend(hosts.into_iter().filter(|id| !id.is_empty()));
        }
        self.compute.vms.line.remove(&(vm.queue_time_ms, id.clone()));
        self.touch_host(&vm.host_id);
        unfile(&mut self.compute.vms.by_host, (&vm.host_id).into(), id);
        unfile(&mut self.compute.vms.addresses, (&vm.tenant_id).into(), &vm.ip_address);
        vm.store_ids().for_each(|store| _ = self.compute.vms.users.remove(&(store.to_owned(), id.clone())));
        vm.spec().ports.iter().for_each(|port| drop(self.compute.vms.by_host_port.remove(&port.host_port)));
        self.changes.push(Topic::Orders((&vm.host_id).into()));
    }

    /// It takes time for each of the tenant's VMs, so it is skipped for hosts that have no such network.
    fn tell_peers(&mut self, has_changed: bool, vm: &Vm) {
        if has_changed && self.fleet.hosts.get(&(&vm.host_id).into()).is_none_or(Host::is_routed) {
            self.renew_orders_of(&vm.tenant_id);
        }
    }
}
