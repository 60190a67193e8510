//! Published ports. Each host port belongs to one VM of the cloud, running or not, so that a VM keeps it on any host.

use gpucloud_api::net::TENANTS_PORTS;
use gpucloud_api::v1::Port;
use gpucloud_common::Rejection;

use crate::store::Vm;
use crate::{Object, State};

const MAX_PER_TENANT: usize = 1000;

impl State {
    /// `wanted`, each with its host port. `vm` is as it was before.
    pub(crate) fn assign_ports(&self, vm: &Vm, mut wanted: Vec<Port>) -> Result<Vec<Port>, Rejection> {
        if wanted.is_empty() {
            return Ok(wanted);
        }
        let others = self.compute.vms.in_scope(&vm.tenant_id, "").filter(|other| other.id != vm.id);
        if others.map(|other| other.spec().ports.len()).sum::<usize>() + wanted.len() > MAX_PER_TENANT {
            return Err(Rejection::exhausted(format!("a tenant can publish at most {MAX_PER_TENANT} ports")));
        }
        let is_free = |number: u32| self.compute.vms.by_host_port.get(&number).is_none_or(|holder| *holder == vm.id());
        if let Some(taken) = wanted.iter().find(|port| !is_free(port.host_port)) {
            return Err(Rejection::already_exists(format!(
                "the host port {} is taken; give only the VM's port, and a free one is picked",
                taken.host_port
            )));
        }
        for position in 0..wanted.len() {
            let port = &wanted[position];
            let is_same = |old: &&Port| (old.port, old.protocol) == (port.port, port.protocol);
            let before = vm.spec().ports.iter().filter(is_same).map(|old| old.host_port);
            let is_unused = |number: &u32| wanted.iter().all(|other| other.host_port != *number);
            // One that it is giving up must not pass to another of its ports, whose clients would not expect that.
            let fresh = TENANTS_PORTS.filter(|number| !self.compute.vms.by_host_port.contains_key(number));
            if port.host_port == 0 {
                let number = before.chain(fresh).find(is_unused);
                wanted[position].host_port =
                    number.ok_or_else(|| Rejection::exhausted("the cloud has no host port left"))?;
            }
        }
        Ok(wanted)
    }
}
