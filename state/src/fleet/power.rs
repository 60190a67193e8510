//! What hosts could draw at the most, and the operator's limits on that. Nothing here is measured.

use gpucloud_api::link::HostGpu;
use gpucloud_api::v1::gpu::State as GpuState;
use gpucloud_api::v1::{PowerSettings, SetCircuitRequest, UpdateHostRequest};
use gpucloud_common::Rejection;
use gpucloud_common::labels::{MAX_LABELS, key_of};
use gpucloud_common::text::quoted;

use crate::store::{Host, Vm};
use crate::{Applied, State};

const DEFAULT_BASE_WATTS: u32 = 200;
const DEFAULT_IDLE_GPU_WATTS: u32 = 30;
/// That of the hungriest common card.
const UNKNOWN_GPU_WATTS: u32 = 700;
const MAX_CIRCUITS: usize = 10_000;

impl Host {
    /// With its defaults filled in.
    pub fn power(&self) -> PowerSettings {
        let own = self.power.clone().unwrap_or_default();
        PowerSettings {
            base_watts: own.base_watts.or(Some(DEFAULT_BASE_WATTS)),
            idle_gpu_watts: own.idle_gpu_watts.or(Some(DEFAULT_IDLE_GPU_WATTS)),
            ..own
        }
    }

    pub fn circuit(&self) -> Option<&str> {
        self.power.as_ref()?.circuit.as_deref()
    }

    pub fn is_metered(&self) -> bool {
        self.power.as_ref().is_some_and(|power| power.limit_watts.is_some() || power.circuit.is_some())
    }

    /// What it can draw in a VM, beyond what it draws idle.
    pub fn extra_watts(&self, gpu: &HostGpu) -> u32 {
        let (power, rated) = (self.power(), self.model_of(gpu).map(|model| model.tdp_watts).filter(|watts| *watts > 0));
        power.busy_gpu_watts.or(rated).unwrap_or(UNKNOWN_GPU_WATTS).saturating_sub(power.idle_gpu_watts())
    }

    /// A card that an orphan or the host itself has counts as busy.
    pub fn resting_watts(&self) -> u32 {
        let (power, gpus) = (self.power(), &self.inventory().gpus);
        let elsewhere = gpus.iter().filter(|gpu| gpu.condition() == GpuState::Reclaimed || self.orphans_hold(gpu));
        power.base_watts()
            + power.idle_gpu_watts() * gpus.len() as u32
            + elsewhere.map(|gpu| self.extra_watts(gpu)).sum::<u32>()
    }

    pub(crate) fn extra_watts_of(&self, vm: &Vm) -> u32 {
        vm.gpus.iter().filter_map(|address| self.gpu(address)).map(|gpu| self.extra_watts(gpu)).sum()
    }
}

impl State {
    pub fn hosts_on<'a>(&'a self, circuit: &'a str) -> impl Iterator<Item = &'a Host> {
        let wired =
            self.fleet.wiring.range((circuit.to_owned(), "".into())..).take_while(move |(name, _)| name == circuit);
        wired.filter_map(|(_, id)| self.fleet.hosts.get(id))
    }

    /// The most that it could draw now.
    pub fn held_watts(&self, host: &Host) -> u32 {
        self.draw_watts(host, |vm| vm.claim() == crate::store::vm::Claim::Held)
    }

    /// With the VMs that `counts` picks.
    pub fn draw_watts(&self, host: &Host, counts: impl Fn(&Vm) -> bool) -> u32 {
        host.resting_watts()
            + self.compute.vms.on_host(&host.id).filter(|vm| counts(vm)).map(|vm| host.extra_watts_of(vm)).sum::<u32>()
    }

    /// Whether `vm` could start on its host beside those that `counts` picks, and `others`, which are not counted yet.
    pub(crate) fn has_power_for(&self, host: &Host, vm: &Vm, counts: impl Fn(&Vm) -> bool, others: &[Vm]) -> bool {
        let more = if host.is_metered() { host.extra_watts_of(vm) } else { 0 };
        let draw = |host: &Host| {
            let others = others.iter().filter(|other| other.host_id == host.id).map(|other| host.extra_watts_of(other));
            u64::from(self.draw_watts(host, &counts) + others.sum::<u32>())
        };
        let circuit = host.circuit().and_then(|name| self.cloud.circuits.get_key_value(name));
        let is_within = |drawn: u64, limit: u32| drawn + u64::from(more) <= limit.into();
        more == 0
            || (host.power().limit_watts.is_none_or(|limit| is_within(draw(host), limit))
                && circuit.is_none_or(|(name, limit)| is_within(self.hosts_on(name).map(draw).sum(), *limit)))
    }

    pub(crate) fn configure_host(&mut self, update: UpdateHostRequest) -> Applied {
        let mut host = self.fleet.hosts.require(&update.host)?.clone();
        if !update.only_tenant.is_empty() {
            let is_of_another =
                |vm: &&Vm| vm.tenant_id != update.only_tenant && vm.claim() != crate::store::vm::Claim::None;
            if !host.isolates_tenants() && self.compute.vms.on_host(&host.id).any(|vm| is_of_another(&vm)) {
                return Err(Rejection::wrong_state("VMs of another tenant run on that host; stop them first"));
            }
            host.only_tenant_id = update.only_tenant;
        }
        let is_replaced =
            |old: &String| update.add_labels.iter().chain(&update.remove_labels).any(|it| key_of(it) == key_of(old));
        host.labels.retain(|old| !is_replaced(old));
        host.labels.extend(update.add_labels);
        host.labels.sort();
        if host.labels.len() > MAX_LABELS {
            return Err(Rejection::invalid(format!("a host can have at most {MAX_LABELS} labels")));
        }
        let (old, new) = (host.power.take().unwrap_or_default(), update.power.unwrap_or_default());
        new.circuit.iter().filter(|name| !name.is_empty()).try_for_each(|name| self.check_circuit(name))?;
        let mut neighbours = new.circuit.iter().flat_map(|name| self.hosts_on(name));
        if let Some(other) = neighbours.find(|other| other.pool != host.pool) {
            return Err(Rejection::wrong_state(format!("that circuit has hosts of the pool {}", other.pool)));
        }
        drop(neighbours);
        host.power = Some(PowerSettings {
            limit_watts: new.limit_watts.or(old.limit_watts).filter(|watts| *watts > 0),
            base_watts: new.base_watts.or(old.base_watts),
            idle_gpu_watts: new.idle_gpu_watts.or(old.idle_gpu_watts),
            busy_gpu_watts: new.busy_gpu_watts.or(old.busy_gpu_watts).filter(|watts| *watts > 0),
            circuit: new.circuit.or(old.circuit).filter(|name| !name.is_empty()),
        });
        let circuit = host.circuit().map(String::from);
        self.put_host(host);
        self.release_reservations(&update.host, |_, _| true);
        circuit.iter().for_each(|name| self.rewire(name, |_| {}));
        Ok(update.host)
    }

    fn check_circuit(&self, name: &str) -> Result<(), Rejection> {
        let missing =
            || format!("there is no circuit {}; `gcloudctl circuit set NAME --limit WATTS` makes one", quoted(name));
        self.cloud.circuits.get(name).map(drop).ok_or_else(|| Rejection::not_found(missing()))
    }

    /// What is only reserved on its hosts is placed again, since there may be no power for it now.
    fn rewire(&mut self, circuit: &str, change: impl Fn(&mut PowerSettings)) {
        for mut host in self.hosts_on(circuit).cloned().collect::<Vec<_>>() {
            change(host.power.get_or_insert_default());
            self.release_reservations(&host.id, |_, vm| !vm.gpus.is_empty());
            self.put_host(host);
        }
    }

    pub(crate) fn set_circuit(&mut self, SetCircuitRequest { name, limit_watts }: SetCircuitRequest) -> Applied {
        if self.cloud.circuits.len() >= MAX_CIRCUITS && self.check_circuit(&name).is_err() {
            return Err(Rejection::exhausted(format!("a cloud has at most {MAX_CIRCUITS} circuits")));
        }
        self.cloud.circuits.insert(name.clone(), limit_watts);
        self.rewire(&name, |_| {});
        Ok(name)
    }

    pub(crate) fn delete_circuit(&mut self, name: &str) -> Applied {
        self.check_circuit(name)?;
        self.rewire(name, |power| power.circuit = None);
        self.cloud.circuits.remove(name);
        Ok(name.to_owned())
    }
}
