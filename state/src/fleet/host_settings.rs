//! The command with which an operator changes a host's labels, its only tenant and its power settings.

use gpucloud_api::v1::{PowerSettings, UpdateHostRequest};
use gpucloud_common::Rejection;
use gpucloud_common::ids::TenantId;
use gpucloud_common::labels::{MAX_LABELS, key_of};

use crate::convert::non_empty;
use crate::{Applied, Host, State, Vm};

impl Host {
    fn change_labels(&mut self, added: Vec<String>, removed: &[String]) -> Result<(), Rejection> {
        self.labels.retain(|old| added.iter().chain(removed).all(|label| key_of(label) != key_of(old)));
        self.labels.extend(added);
        self.labels.sort();
        if self.labels.len() > MAX_LABELS {
            return Err(Rejection::invalid(format!("a host can have at most {MAX_LABELS} labels; remove some first")));
        }
        Ok(())
    }

    /// A limit of 0 and an empty circuit each remove that setting.
    fn change_power_settings(&mut self, new: PowerSettings) {
        let old = self.power_settings.take().unwrap_or_default();
        self.power_settings = Some(PowerSettings {
            limit_watts: new.limit_watts.or(old.limit_watts).filter(|watts| *watts > 0),
            base_watts: new.base_watts.or(old.base_watts),
            idle_gpu_watts: new.idle_gpu_watts.or(old.idle_gpu_watts),
            busy_gpu_watts: new.busy_gpu_watts.or(old.busy_gpu_watts).filter(|watts| *watts > 0),
            circuit: new.circuit.or(old.circuit).filter(|name| !name.is_empty()),
        });
    }
}

impl State {
    pub(crate) fn configure_host(&mut self, update: UpdateHostRequest) -> Applied {
        let mut host = self.fleet.hosts.require(&update.host)?.clone();
        if let Some(tenant_id) = non_empty::<TenantId>(update.only_tenant) {
            let is_of_another_tenant = |vm: &Vm| vm.tenant_id != tenant_id && vm.has_claim();
            if !host.isolates_tenants() && self.compute.vms.on_host(&host.id).any(is_of_another_tenant) {
                return Err(Rejection::wrong_state("VMs of another tenant run on that host; stop them first"));
            }
            host.only_tenant_id = Some(tenant_id);
        }
        host.change_labels(update.add_labels, &update.remove_labels)?;
        let power = update.power.unwrap_or_default();
        if let Some(circuit) = &power.circuit
            && !circuit.is_empty()
        {
            self.check_circuit(circuit)?;
            if let Some(other) = self.fleet.hosts_on_circuit(circuit).find(|other| other.pool_name != host.pool_name) {
                return Err(Rejection::wrong_state(format!(
                    "that circuit has hosts of the pool {}; choose another",
                    other.pool_name
                )));
            }
        }
        host.change_power_settings(power);
        let circuit = host.circuit().map(String::from);
        self.put_host(host);
        self.release_all_reservations(&update.host);
        if let Some(circuit) = circuit {
            self.update_hosts_on_circuit(&circuit, |_| {});
        }
        Ok(update.host)
    }
}
