//! A host of the replicated state, in the scheduler's plain types.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpucloud_api::v1::{self, GpuModel, GpuRequest};
use gpucloud_common::labels::{RACK, key_of};
use gpucloud_scheduler::{self as scheduler, Access, Circuit, Occupant, Power, Standing, Unit};
use gpucloud_state::State;
use gpucloud_state::store::vm::Claim;
use gpucloud_state::store::{Host, Vm};

use super::ways::FREE_LOT;

/// Of a unit that is neither free nor for rent.
const NO_LOT: &str = "none";

/// Those that the hosts of a pool have, by name.
pub type Models = BTreeMap<String, GpuModel>;

pub fn seconds(unix_ms: i64) -> u64 {
    (unix_ms / 1000).try_into().unwrap_or(0)
}

pub fn accepted(models: &Models, gpu: &GpuRequest) -> Vec<String> {
    models.values().filter(|model| gpu.accepts(model)).map(|model| model.name.clone()).collect()
}

fn occupant(state: &State, models: &Models, vm: &Vm) -> Occupant {
    let gpu = vm.spec().gpu();
    let choice = (!gpu.models.is_empty() || gpu.min_vram_mib > 0).then(|| accepted(models, gpu));
    Occupant {
        id: vm.id.clone(),
        tenant: vm.tenant_id.clone(),
        gpus: vm.gpus.clone(),
        vcpus: vm.sizes().vcpus,
        memory_mib: vm.sizes().memory_mib,
        standing: match (vm.is_leaving(), vm.spec().spot) {
            (true, _) => Standing::Leaving,
            (_, true) => Standing::Spot { since_s: seconds(vm.claim_time_ms) },
            _ => Standing::OnDemand { until_s: state.end_time_ms(vm).map(seconds) },
        },
        stake: state.stake_of(vm).map(i64::unsigned_abs),
        models: choice.filter(|choice| choice.len() < models.len()).unwrap_or_default(),
        is_sized: vm.spec().vcpus.is_some(),
    }
}

fn units(state: &State, host: &Host) -> Vec<Unit> {
    let mut units: BTreeMap<&str, Unit> = BTreeMap::new();
    for gpu in &host.inventory().gpus {
        let unit = units.entry(&gpu.unit).or_default();
        let offer = state.offer_for(host, gpu);
        let lot = offer.map_or(FREE_LOT, |offer| if state.unfitness(host, gpu).is_some() { NO_LOT } else { &offer.id });
        unit.lot = if unit.gpus.is_empty() || unit.lot == lot { lot } else { NO_LOT }.to_owned();
        unit.gpus.push(gpu.address.clone());
        Arc::make_mut(&mut unit.models).insert(gpu.model.clone());
        unit.rank = unit.rank.max(host.model_of(gpu).map_or(0, |model| model.rank));
        unit.nvlinks.extend(Some(gpu.nvlink.clone()).filter(|link| !link.is_empty()));
        (unit.switch, unit.numa_node) = (gpu.switch.clone(), gpu.numa_node);
        unit.extra_watts += if host.is_metered() { host.extra_watts(gpu) } else { 0 };
        match gpu.only_for_tenant_id.as_str() {
            _ if host.withholds(gpu) => unit.access = Access::Nobody,
            "" => {}
            tenant if unit.access.admits(tenant) => unit.access = Access::Only(tenant.to_owned()),
            _ => unit.access = Access::Nobody,
        }
    }
    units.into_values().collect()
}

pub fn host_view(state: &State, models: &Models, host: &Host, presence: Presence) -> scheduler::Host {
    let inventory = host.inventory();
    let sizes = |sizes: Option<v1::Sizes>| {
        let v1::Sizes { vcpus, memory_mib, disk_mib } = sizes.unwrap_or_default();
        scheduler::Sizes { vcpus, memory_mib, disk_mib }
    };
    let circuit = |name: &str| Some(Circuit { name: name.to_owned(), limit_watts: *state.cloud.circuits.get(name)? });
    let power = || Power {
        resting_watts: host.resting_watts(),
        limit_watts: host.power().limit_watts,
        circuit: host.circuit().and_then(circuit),
    };
    let occupants = state.compute.vms.on_host(&host.id).filter(|vm| vm.claim() != Claim::None);
    scheduler::Host {
        id: host.id.clone(),
        reachable: presence != Presence::Doubted && !host.unreachable,
        silent: presence != Presence::Linked,
        cordoned: host.cordoned,
        only_tenant: state.only_tenant_of(host).map(String::from),
        fetches_images: !host.is_simulated(),
        offers: state.offers_of(host),
        rack: host.labels.iter().find(|label| key_of(label) == RACK).cloned().unwrap_or_default(),
        images: inventory.images.clone(),
        units: units(state, host),
        vcpus: host.room().vcpus,
        memory_mib: host.room().memory_mib,
        free_disk_mib: state.free_disk_mib(host),
        share_per_gpu: sizes(inventory.share_per_gpu),
        base_sizes: sizes(inventory.base_sizes),
        power: host.is_metered().then(power).unwrap_or_default(),
        occupants: occupants.map(|vm| occupant(state, models, vm)).collect(),
    }
}

/// Whether a host has a link to the leader.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Linked,
    Expected,
    Doubted,
}
