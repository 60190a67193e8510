//! The most power that hosts could draw, and the operator's limits for hosts and circuits. Nothing here is measured.

use gpucloud_api::link::HostGpu;
use gpucloud_api::v1::gpu::State as GpuState;
use gpucloud_api::v1::{PowerSettings, SetCircuitRequest};
use gpucloud_common::Rejection;
use gpucloud_common::ids::HostId;
use gpucloud_common::text::quoted;

use crate::convert::non_zero;
use crate::{Applied, Fleet, Host, State, Vm};

const DEFAULT_BASE_WATTS: u32 = 200;
const DEFAULT_IDLE_GPU_WATTS: u32 = 30;
/// A GPU without a rating counts as the common card that draws the most.
const UNKNOWN_GPU_WATTS: u32 = 700;
const MAX_CIRCUITS: usize = 10_000;

impl Host {
    /// Returns the host's power settings, with the defaults filled in.
    pub fn power(&self) -> PowerSettings {
        let own = self.power_settings.clone().unwrap_or_default();
        PowerSettings {
            base_watts: own.base_watts.or(Some(DEFAULT_BASE_WATTS)),
            idle_gpu_watts: own.idle_gpu_watts.or(Some(DEFAULT_IDLE_GPU_WATTS)),
            ..own
        }
    }

    pub fn circuit(&self) -> Option<&str> {
        self.power_settings.as_ref()?.circuit.as_deref()
    }

    /// Whether the host has a power limit of its own or is on a circuit.
    pub fn has_power_budget(&self) -> bool {
        self.power_settings.as_ref().is_some_and(|power| power.limit_watts.is_some() || power.circuit.is_some())
    }

    /// Returns what the GPU can draw in a VM, beyond what it draws when idle.
    pub fn extra_watts(&self, gpu: &HostGpu) -> u32 {
        let power = self.power();
        let rated = self.model_of(gpu).and_then(|model| non_zero(model.tdp_watts));
        power.busy_gpu_watts.or(rated).unwrap_or(UNKNOWN_GPU_WATTS).saturating_sub(power.idle_gpu_watts())
    }

    /// Returns what the host can draw without any VM. A card that an orphan or the host itself uses counts as busy.
    pub fn resting_watts(&self) -> u32 {
        let power = self.power();
        let gpus = &self.inventory.gpus;
        let elsewhere = gpus.iter().filter(|gpu| gpu.condition() == GpuState::Reclaimed || self.orphans_hold(gpu));
        power.base_watts()
            + power.idle_gpu_watts() * gpus.len() as u32
            + elsewhere.map(|gpu| self.extra_watts(gpu)).sum::<u32>()
    }

    pub(crate) fn extra_watts_of(&self, vm: &Vm) -> u32 {
        vm.gpus().iter().filter_map(|address| self.gpu(address)).map(|gpu| self.extra_watts(gpu)).sum()
    }
}

impl Fleet {
    pub fn hosts_on_circuit<'a>(&'a self, circuit: &'a str) -> impl Iterator<Item = &'a Host> {
        let from_circuit = self.circuit_hosts.range((circuit.to_owned(), HostId::default())..);
        from_circuit.take_while(move |(name, _)| name == circuit).filter_map(|(_, id)| self.hosts.get(id))
    }
}

impl State {
    /// Returns the most that the host could draw now.
    pub fn held_watts(&self, host: &Host) -> u32 {
        self.draw_watts(host, Vm::holds_placement)
    }

    /// Returns the most that the host could draw with the VMs that `counts` picks.
    pub fn draw_watts(&self, host: &Host, counts: impl Fn(&Vm) -> bool) -> u32 {
        host.resting_watts()
            + self.compute.vms.on_host(&host.id).filter(|vm| counts(vm)).map(|vm| host.extra_watts_of(vm)).sum::<u32>()
    }

    /// Whether `vm` could start on `host` beside the stored VMs that `counts` picks, and beside `others`, which are not
    /// stored yet.
    pub(crate) fn has_power_for(&self, host: &Host, vm: &Vm, counts: impl Fn(&Vm) -> bool, others: &[Vm]) -> bool {
        let more = if host.has_power_budget() { host.extra_watts_of(vm) } else { 0 };
        let draw = |host: &Host| {
            let others = others.iter().filter(|other| other.is_on(&host.id)).map(|other| host.extra_watts_of(other));
            u64::from(self.draw_watts(host, &counts) + others.sum::<u32>())
        };
        let circuit = host.circuit().and_then(|name| self.cloud.circuits.get_key_value(name));
        let is_within = |drawn: u64, limit: u32| drawn + u64::from(more) <= limit.into();
        more == 0
            || (host.power().limit_watts.is_none_or(|limit| is_within(draw(host), limit))
                && circuit
                    .is_none_or(|(name, limit)| is_within(self.fleet.hosts_on_circuit(name).map(draw).sum(), *limit)))
    }

    pub(crate) fn check_circuit(&self, name: &str) -> Result<(), Rejection> {
        let missing =
            || format!("there is no circuit {}; `gcloudctl circuit set NAME --limit WATTS` makes one", quoted(name));
        self.cloud.circuits.get(name).map(drop).ok_or_else(|| Rejection::not_found(missing()))
    }

    /// VMs that have only reserved GPUs on the circuit are placed again, because there may be no power for them now.
    pub(crate) fn update_hosts_on_circuit(&mut self, circuit: &str, change: impl Fn(&mut PowerSettings)) {
        for mut host in self.fleet.hosts_on_circuit(circuit).cloned().collect::<Vec<_>>() {
            change(host.power_settings.get_or_insert_default());
            self.release_reservations(&host.id, |_, vm| !vm.gpus().is_empty());
            self.put_host(host);
        }
    }

    pub(crate) fn set_circuit(&mut self, SetCircuitRequest { name, limit_watts }: SetCircuitRequest) -> Applied {
        if self.cloud.circuits.len() >= MAX_CIRCUITS && self.check_circuit(&name).is_err() {
            return Err(Rejection::exhausted(format!("a cloud has at most {MAX_CIRCUITS} circuits; delete one first")));
        }
        self.cloud.circuits.insert(name.clone(), limit_watts);
        self.update_hosts_on_circuit(&name, |_| {});
        Ok(name)
    }

    pub(crate) fn delete_circuit(&mut self, name: &str) -> Applied {
        self.check_circuit(name)?;
        self.update_hosts_on_circuit(name, |power| power.circuit = None);
        self.cloud.circuits.remove(name);
        Ok(name.to_owned())
    }
}
