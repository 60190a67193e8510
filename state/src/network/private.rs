//! Tenants' private networks, as each host is told of them.
//!
//! A tenant's VMs in another party's pool have a network of their own there, unless they trust that provider.

use std::collections::{BTreeMap, BTreeSet};

use gpucloud_api::link::Network;
use gpucloud_api::link::network::{Guest, Peer};
use gpucloud_api::v1::IoLimits;
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_common::ids::TenantId;

use crate::store::vm::Claim;
use crate::store::{Host, Tenant, Vm};
use crate::{DEFAULT_POOL, Object, State};

/// Hosts know a network by a tenant's id, so one that is apart has the like.
pub(crate) fn network_id(number: u32) -> String {
    TenantId::from_entropy(u64::from(number).to_be_bytes()).to_string()
}

impl Host {
    pub fn is_routed(&self) -> bool {
        self.inventory().net == "routed"
    }
}

impl Vm {
    /// All of it that other hosts' networks depend on.
    pub(crate) fn presence(&self) -> Option<(&str, bool)> {
        (self.claim() == Claim::Held).then(|| (self.host_id.as_str(), self.state() == VmState::Running))
    }
}

impl State {
    pub fn limits_of(&self, vm: &Vm) -> IoLimits {
        let most = self.access.tenants.get(&(&vm.tenant_id).into()).and_then(|tenant| tenant.vm_limits);
        let least =
            |field: fn(IoLimits) -> Option<u32>| [vm.spec().limits, most].into_iter().flatten().filter_map(field).min();
        IoLimits {
            net_mbit_per_s: least(|limits| limits.net_mbit_per_s),
            disk_mib_per_s: least(|limits| limits.disk_mib_per_s),
            disk_iops: least(|limits| limits.disk_iops),
        }
    }

    pub(crate) fn bridge_of(&self, vm: &Vm) -> Option<&str> {
        let tenant = self.access.tenants.get(&(&vm.tenant_id).into());
        let may_be_bridged = ["", DEFAULT_POOL].contains(&vm.spec().pool_id.as_str());
        tenant.map(|tenant| tenant.bridge.as_str()).filter(|name| !name.is_empty() && may_be_bridged)
    }

    /// Those that a VM of that tenant could be on, on that host.
    pub(crate) fn number_networks_of(&mut self, tenant_id: &str, host_id: &str) {
        let foreign = self.fleet.hosts.get(&host_id.into()).filter(|host| self.is_foreign(host, tenant_id));
        let pool_id = foreign.map(|host| self.pool_of(host).id.clone());
        let Some(tenant) = self.access.tenants.get_mut(&tenant_id.into()) else { return };
        let apart = pool_id.map(|id| tenant.pool_network_numbers.entry(id).or_default());
        for number in [&mut tenant.network_number].into_iter().chain(apart).filter(|number| **number == 0) {
            self.cloud.last_network_number += 1;
            *number = self.cloud.last_network_number;
        }
    }

    /// Its number, if the VM is kept apart from its tenant's network.
    pub(crate) fn apart_network_of(&self, vm: &Vm) -> Option<u32> {
        let is_apart = |host: &&Host| self.is_foreign(host, &vm.tenant_id) && !vm.spec().trusts_provider;
        let pool = self.pool_of(self.fleet.hosts.get(&(&vm.host_id).into()).filter(is_apart)?);
        self.access.tenants.get(&(&vm.tenant_id).into())?.pool_network_numbers.get(&pool.id).copied()
    }

    pub fn network_id_of(&self, vm: &Vm) -> String {
        self.apart_network_of(vm).map_or_else(|| vm.tenant_id.clone(), network_id)
    }

    /// Each as its tenant, and its number if it is apart.
    fn networks_on(&self, host: &Host) -> BTreeSet<(&str, Option<u32>)> {
        let running = self.compute.vms.on_host(&host.id).filter(|vm| host.is_routed() && vm.claim() == Claim::Held);
        running.map(|vm| (vm.tenant_id.as_str(), self.apart_network_of(vm))).collect()
    }

    /// For a change to what its peers know of it.
    pub(crate) fn renew_networks_around(&mut self, host: &Host) {
        for tenant_id in self.networks_on(host).into_iter().map(|(id, _)| id.to_owned()).collect::<Vec<_>>() {
            self.renew_orders_of(&tenant_id);
        }
    }

    pub fn networks_for<'a>(&'a self, host: &'a Host) -> impl Iterator<Item = Network> {
        let networks = self.networks_on(host).into_iter();
        networks.filter_map(|(id, apart)| Some(self.network(self.access.tenants.get(&id.into())?, apart, host)))
    }

    fn network(&self, tenant: &Tenant, apart: Option<u32>, own: &Host) -> Network {
        let (mut guests, mut peers) = (Vec::new(), BTreeMap::new());
        for vm in self.compute.vms.in_scope(&tenant.id, "") {
            let Some((host_id, is_up)) = vm.presence().filter(|_| self.apart_network_of(vm) == apart) else { continue };
            let Some(host) = self.fleet.hosts.get(&host_id.into()).filter(|host| host.is_routed()) else { continue };
            let mut guest =
                Guest { name: vm.name.clone(), address: vm.ip_address, host_number: host.number, ..Guest::default() };
            if host.id == own.id {
                (guest.ports, guest.mbit_per_s) = (vm.spec().ports.clone(), self.limits_of(vm).net_mbit_per_s());
            } else {
                let peer = peers.entry(host.number).or_insert_with(|| Peer {
                    number: host.number,
                    name: host.name().to_owned(),
                    address: host.inventory().address.clone(),
                    overlay: host.inventory().overlay.clone(),
                    is_up: false,
                });
                peer.is_up |= is_up;
            }
            guests.push(guest);
        }
        Network {
            tenant_id: apart.map_or_else(|| tenant.id.clone(), network_id),
            number: apart.unwrap_or(tenant.network_number),
            own_host_number: own.number,
            guests,
            peers: peers.into_values().collect(),
            // On another party's host they would open that party's LAN.
            allowed_ranges: if self.is_foreign(own, &tenant.id) { Vec::new() } else { tenant.allowed_ranges.clone() },
        }
    }
}
