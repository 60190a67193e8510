//! What a VM needs of a host besides room. The scheduler sees both sides as opaque keys.

use std::collections::BTreeSet;

use gpucloud_api::SIMULATED_VMM;

use crate::market::pool::OPERATORS_TENANT;
use crate::store::{Host, Vm};
use crate::{CLOUD, State, StoreKind};

const ROUTED: &str = "routed";
const SHARES: &str = "shares";

pub struct Need {
    pub key: String,
    /// Completes "2 hosts".
    pub lack: String,
}

fn need(key: impl Into<String>, lack: impl Into<String>) -> Need {
    Need { key: key.into(), lack: lack.into() }
}

impl Host {
    pub fn is_simulated(&self) -> bool {
        self.inventory().vmm == SIMULATED_VMM
    }

    /// With `--net user` its guests reach the host's own network, and through that each other's ports.
    pub fn isolates_tenants(&self) -> bool {
        self.inventory().net != "user"
    }

    /// Disks move by themselves only among the hosts that have the same.
    fn realm(&self) -> String {
        format!("{} {}", if self.is_simulated() { "simulated pool" } else { "pool" }, self.pool)
    }
}

impl State {
    /// The id of the one tenant that a host without isolation serves. It is empty if that tenant does not exist.
    pub fn only_tenant_of<'a>(&'a self, host: &'a Host) -> Option<&'a str> {
        if host.isolates_tenants() || !self.runs_protocol(2) {
            return None;
        }
        Some(match self.pool_of(host) {
            pool if !pool.is_operators() => &pool.tenant_id,
            _ if !host.only_tenant_id.is_empty() => &host.only_tenant_id,
            _ => self.access.tenants.find(CLOUD, OPERATORS_TENANT).map_or("", |tenant| &tenant.id),
        })
    }

    pub fn offers_of(&self, host: &Host) -> BTreeSet<String> {
        let bridges = host.inventory().bridges.iter().map(|name| format!("bridge {name}"));
        let filesystems = self.storage.filesystems.all().filter(|it| host.has_mounted(it)).map(|it| it.id.clone());
        let abilities = [(host.is_routed() || host.is_simulated(), ROUTED), (host.inventory().serves_shares, SHARES)];
        let abilities = abilities.into_iter().filter(|(has, _)| *has).map(|(_, key)| key.to_owned());
        let firmware = host.inventory().firmware().map(|firmware| firmware.as_str_name().to_owned());
        bridges
            .chain(firmware)
            .chain(host.labels.clone())
            .chain(filesystems)
            .chain(abilities)
            .chain([host.realm()])
            .collect()
    }

    pub fn needs_of(&self, vm: &Vm) -> Vec<Need> {
        let mut needs: Vec<_> = vm.spec().labels.iter().map(|it| need(it, format!("without the label {it}"))).collect();
        if !vm.spec().ports.is_empty() || self.limits_of(vm).net_mbit_per_s.is_some() {
            needs.push(need(ROUTED, "without --net routed, which published ports and a network limit need"));
        }
        if vm.node.is_some() {
            needs.push(need(ROUTED, "without --net routed, which a cluster needs"));
        }
        if let Some(name) = vm.manifest().filter(|it| it.has_firmware()).map(|it| it.firmware().as_str_name()) {
            needs.push(need(name, format!("that cannot boot through {name}, which takes QEMU, and for UEFI ovmf")));
        }
        if let Some(bridge) = self.bridge_of(vm) {
            needs.push(need(format!("bridge {bridge}"), format!("without its tenant's bridge {bridge}")));
        }
        for share in self.stores_of(vm).filter(|store| store.kind() == StoreKind::Share) {
            needs.push(match self.storage.filesystems.get(&(&share.filesystem_id).into()) {
                Some(it) => need(&it.id, format!("without the filesystem {} in working order", it.name)),
                None => need(SHARES, "that cannot serve shares, which takes root and virtiofsd"),
            });
        }
        let homes = [vm.id.as_str()].into_iter().chain(vm.store_ids()).filter_map(|id| self.home_of(id));
        needs.extend(
            homes.map(|home| need(home.realm(), format!("outside the pool {}, which has its data", home.pool))),
        );
        needs
    }

    pub(crate) fn unmet_need(&self, host: &Host, vm: &Vm) -> Option<Need> {
        if self.only_tenant_of(host).is_some_and(|only| only != vm.tenant_id) {
            return Some(need(ROUTED, "that serves another tenant alone"));
        }
        self.needs_of(vm).into_iter().find(|need| !self.offers_of(host).contains(&need.key))
    }
}
