//! What a VM needs of a host besides room. The scheduler sees both sides as opaque keys.

use std::collections::BTreeSet;

use gpucloud_api::SIMULATED_VMM;

use super::State;
use super::store::{Host, Vm};

const ROUTED: &str = "routed";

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

    pub fn offers(&self) -> BTreeSet<String> {
        let bridges = self.inventory().bridges.iter().map(|name| format!("bridge {name}"));
        bridges.chain((self.is_routed() || self.is_simulated()).then(|| ROUTED.to_owned())).collect()
    }
}

impl State {
    pub fn needs_of(&self, vm: &Vm) -> Vec<Need> {
        let mut needs = Vec::new();
        if !vm.spec().ports.is_empty() || self.limits_of(vm).net_mbit_per_s.is_some() {
            needs.push(need(ROUTED, "without --net routed, which published ports and a network limit need"));
        }
        if let Some(bridge) = self.bridge_of(vm) {
            needs.push(need(format!("bridge {bridge}"), format!("without its tenant's bridge {bridge}")));
        }
        needs
    }

    pub(super) fn unmet_need(&self, host: &Host, vm: &Vm) -> Option<Need> {
        self.needs_of(vm).into_iter().find(|need| !host.offers().contains(&need.key))
    }
}
