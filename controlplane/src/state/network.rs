//! Tenants' private networks, as each host is told of them.

use std::collections::{BTreeMap, BTreeSet};

use gpucloud_api::link::Network;
use gpucloud_api::link::network::{Guest, Peer};
use gpucloud_api::v1::IoLimits;
use gpucloud_api::v1::vm::State as VmState;

use super::store::vm::Claim;
use super::store::{Host, Tenant, Vm};
use super::{Object, State};

impl Host {
    pub fn is_routed(&self) -> bool {
        self.inventory().net == "routed"
    }
}

impl Vm {
    /// All of it that other hosts' networks depend on.
    pub(super) fn presence(&self) -> Option<(&str, bool)> {
        (self.claim() == Claim::Held).then(|| (self.host_id.as_str(), self.state() == VmState::Running))
    }
}

impl State {
    pub fn limits_of(&self, vm: &Vm) -> IoLimits {
        let most = self.tenants.get(&(&vm.tenant_id).into()).and_then(|tenant| tenant.vm_limits);
        let least =
            |field: fn(IoLimits) -> Option<u32>| [vm.spec().limits, most].into_iter().flatten().filter_map(field).min();
        IoLimits {
            net_mbit_per_s: least(|limits| limits.net_mbit_per_s),
            disk_mib_per_s: least(|limits| limits.disk_mib_per_s),
            disk_iops: least(|limits| limits.disk_iops),
        }
    }

    pub(super) fn bridge_of(&self, vm: &Vm) -> Option<&str> {
        self.tenants.get(&(&vm.tenant_id).into()).map(|tenant| tenant.bridge.as_str()).filter(|name| !name.is_empty())
    }

    pub(super) fn number_network_of(&mut self, tenant_id: &str) {
        if let Some(tenant) = self.tenants.get_mut(&tenant_id.into()).filter(|tenant| tenant.network_number == 0) {
            self.cloud.last_network_number += 1;
            tenant.network_number = self.cloud.last_network_number;
        }
    }

    fn tenants_on(&self, host: &Host) -> BTreeSet<&str> {
        let running = self.vms.on_host(&host.id).filter(|vm| host.is_routed() && vm.claim() == Claim::Held);
        running.map(|vm| vm.tenant_id.as_str()).collect()
    }

    /// For a change to what its peers know of it.
    pub(super) fn renew_networks_around(&mut self, host: &Host) {
        for tenant_id in self.tenants_on(host).into_iter().map(String::from).collect::<Vec<_>>() {
            self.renew_orders_of(&tenant_id);
        }
    }

    pub fn networks_for<'a>(&'a self, host: &'a Host) -> impl Iterator<Item = Network> {
        self.tenants_on(host).into_iter().filter_map(|id| Some(self.network(self.tenants.get(&id.into())?, host)))
    }

    fn network(&self, tenant: &Tenant, own: &Host) -> Network {
        let (mut guests, mut peers) = (Vec::new(), BTreeMap::new());
        for vm in self.vms.in_scope(&tenant.id, "") {
            let Some((host_id, is_up)) = vm.presence() else { continue };
            let Some(host) = self.hosts.get(&host_id.into()).filter(|host| host.is_routed()) else { continue };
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
            tenant_id: tenant.id.clone(),
            number: tenant.network_number,
            own_host_number: own.number,
            guests,
            peers: peers.into_values().collect(),
            allowed_ranges: tenant.allowed_ranges.clone(),
        }
    }
}
