//! Predicts what future requests will need, for the placement rules that keep room for them.
//!
//! The forecast assumes that the fleet's free GPUs will fill up with VMs like those that are running now. It answers
//! three questions for `cost`: which models will run short, whether room for large VMs will run short, and how many
//! vCPUs and how much memory a free GPU needs to be of use.

use std::collections::BTreeMap;

use crate::host::{CpuAndMemory, UnitModels};
use crate::host_class::HostClass;
use crate::{Host, Request};

/// Fewer GPUs in use than this say nothing about future requests.
const MIN_GPUS_FOR_FORECAST: i64 = 24;
/// Models whose expected demand is above this multiple of their free GPUs all count as equally scarce.
const MAX_SCARCITY: f64 = 1.5;
/// Room for large VMs is protected once there is less than this multiple of the room that they are expected to need.
const LARGE_VM_ROOM_MARGIN: f64 = 2.0;
/// Free GPUs are stranded when each has less than the usual vCPUs or memory of a GPU, divided by this number.
const STRANDING_DIVISOR: i64 = 2;
/// Amounts for each GPU are kept in sixteenths, because a GPU's share is often not a whole vCPU.
const SIXTEENTHS: u64 = 16;

#[derive(Default)]
struct ModelSupply {
    total_gpus: i64,
    free_gpus: i64,
}

/// The summed sizes of the VMs that asked for their vCPUs and memory.
#[derive(Default)]
struct ExplicitSizes {
    gpus: i64,
    vcpus: i64,
    memory_mib: i64,
}

/// Running sums over all hosts that take new VMs. The fleet updates them whenever a host changes.
#[derive(Default)]
pub(crate) struct FleetTotals {
    supply_by_model: BTreeMap<String, ModelSupply>,
    /// For each number of free GPUs of one model, how many hosts have exactly that number.
    hosts_by_free_gpus: BTreeMap<usize, i64>,
    /// For each number of GPUs in a VM, how many GPUs such VMs use.
    used_gpus_by_vm_size: BTreeMap<usize, i64>,
    /// For each list of accepted models, how many GPUs such VMs use. VMs that accept any model are left out.
    used_gpus_by_accepted_models: BTreeMap<Vec<String>, i64>,
    explicit_sizes: ExplicitSizes,
}

impl FleetTotals {
    pub fn add_host(&mut self, host: &Host, class: &HostClass) {
        self.count_host(host, class, 1);
    }

    pub fn remove_host(&mut self, host: &Host, class: &HostClass) {
        self.count_host(host, class, -1);
    }

    fn count_host(&mut self, host: &Host, class: &HostClass, sign: i64) {
        if !class.is_open() {
            return;
        }
        for counts in &class.gpu_counts {
            let model = counts.models.first().cloned().unwrap_or_default();
            let supply = self.supply_by_model.entry(model).or_default();
            supply.total_gpus += sign * counts.total as i64;
            supply.free_gpus += sign * counts.free as i64;
            *self.hosts_by_free_gpus.entry(counts.free).or_default() += sign;
        }
        for vm in host.vms.iter().filter(|vm| !vm.gpus.is_empty()) {
            let gpus = sign * vm.gpus.len() as i64;
            *self.used_gpus_by_vm_size.entry(vm.gpus.len()).or_default() += gpus;
            if !vm.accepted_models.is_empty() {
                self.count_accepted_models(&vm.accepted_models, gpus);
            }
            if vm.has_explicit_sizes {
                self.explicit_sizes.gpus += gpus;
                self.explicit_sizes.vcpus += sign * i64::from(vm.vcpus);
                self.explicit_sizes.memory_mib += sign * i64::from(vm.memory_mib);
            }
        }
    }

    /// Copies the list only when it is new, and forgets a list that no VM has any longer.
    fn count_accepted_models(&mut self, models: &[String], gpus: i64) {
        let Some(sum) = self.used_gpus_by_accepted_models.get_mut(models) else {
            self.used_gpus_by_accepted_models.insert(models.to_vec(), gpus);
            return;
        };
        *sum += gpus;
        if *sum == 0 {
            self.used_gpus_by_accepted_models.remove(models);
        }
    }

    /// Whether `models` has every model that the fleet can hand out.
    pub fn includes_every_model(&self, models: &[String]) -> bool {
        self.supply_by_model.iter().all(|(model, supply)| supply.total_gpus == 0 || models.contains(model))
    }

    /// Returns the parts of the forecast that matter to `request`.
    pub fn forecast_for(&self, request: &Request) -> Forecast<'_> {
        let mut forecast = Forecast::default();
        let used_gpus: i64 = self.used_gpus_by_vm_size.values().sum();
        if used_gpus < MIN_GPUS_FOR_FORECAST {
            return forecast;
        }
        // For each GPU in use, this many more will be requested before the fleet is full.
        let free_gpus: i64 = self.supply_by_model.values().map(|supply| supply.free_gpus).sum();
        let growth = free_gpus as f64 / used_gpus as f64;

        if request.models.len() > 1 {
            forecast.scarcity_by_model = self.scarcity_by_model(growth);
        }
        forecast.protected_vm_size = self.vm_size_short_of_room(growth);
        let ExplicitSizes { gpus, vcpus, memory_mib } = self.explicit_sizes;
        if gpus >= MIN_GPUS_FOR_FORECAST && request.vcpus.is_some() {
            let minimum_per_gpu = |sum: i64| (sum * SIXTEENTHS as i64 / gpus / STRANDING_DIVISOR) as u64;
            forecast.min_vcpu_sixteenths_per_gpu = minimum_per_gpu(vcpus);
            forecast.min_mib_sixteenths_per_gpu = minimum_per_gpu(memory_mib);
        }
        forecast
    }

    /// Returns each model's expected demand, divided by its free GPUs. Only requests that limit their models count. The
    /// demand for a list of models is split among them in proportion to their numbers in the fleet.
    fn scarcity_by_model(&self, growth: f64) -> BTreeMap<&String, f64> {
        let mut scarcity_by_model = BTreeMap::new();
        for (models, used_gpus) in &self.used_gpus_by_accepted_models {
            let supplies = || models.iter().filter_map(|model| self.supply_by_model.get_key_value(model));
            let total_gpus = supplies().map(|(_, supply)| supply.total_gpus).sum::<i64>().max(1) as f64;
            for (model, supply) in supplies() {
                let expected_gpus = *used_gpus as f64 * growth * supply.total_gpus as f64 / total_gpus;
                *scarcity_by_model.entry(model).or_default() += expected_gpus / supply.free_gpus.max(1) as f64;
            }
        }
        scarcity_by_model
    }

    /// Finds the size of multi-GPU VM that uses the most GPUs. Returns that size if room for more such VMs is running
    /// short.
    fn vm_size_short_of_room(&self, growth: f64) -> Option<usize> {
        let (&vm_size, &used_gpus) = self.used_gpus_by_vm_size.range(2..).max_by_key(|(_, gpus)| **gpus)?;
        let mut usable_gpus = 0;
        for (free_gpus, hosts) in self.hosts_by_free_gpus.range(vm_size..) {
            usable_gpus += (free_gpus - free_gpus % vm_size) as i64 * hosts;
        }
        let expected_gpus = used_gpus as f64 * growth;
        if expected_gpus * LARGE_VM_ROOM_MARGIN > usable_gpus as f64 { Some(vm_size) } else { None }
    }
}

/// What is expected to run short. The default forecast expects nothing to.
#[derive(Default)]
pub(crate) struct Forecast<'a> {
    scarcity_by_model: BTreeMap<&'a String, f64>,
    /// Smaller VMs should leave room for VMs with this many GPUs.
    protected_vm_size: Option<usize>,
    /// A free GPU that has less than these two amounts is stranded.
    min_vcpu_sixteenths_per_gpu: u64,
    min_mib_sixteenths_per_gpu: u64,
}

impl Forecast<'_> {
    /// Returns the scarcity in whole tenths, so that a small difference between models leaves the choice to later
    /// rules.
    pub fn scarcity_of(&self, models: &UnitModels) -> u8 {
        let scarcity = models.first().and_then(|model| self.scarcity_by_model.get(model)).copied().unwrap_or(0.0);
        (scarcity.min(MAX_SCARCITY) * 10.0) as u8
    }

    /// Whether a VM with `gpus` GPUs is small, and lowers the number of large VMs that fit into `free_gpus`.
    pub fn takes_room_of_large_vm(&self, gpus: usize, free_gpus: usize) -> bool {
        let Some(large) = self.protected_vm_size else { return false };
        gpus < large && free_gpus.saturating_sub(gpus) / large < free_gpus / large
    }

    /// Returns what a host of `class` must have free, so that `request` fits and strands none of the remaining GPUs.
    pub fn needed_to_strand_no_gpu(&self, request: &Request, class: &HostClass) -> CpuAndMemory {
        let gpus_left = class.free_gpus.saturating_sub(request.gpu_count()) as u64;
        let needed = |requested: Option<u32>, sixteenths_per_gpu: u64| {
            let for_gpus_left = (gpus_left * sixteenths_per_gpu).div_ceil(SIXTEENTHS);
            u32::try_from(u64::from(requested.unwrap_or(0)) + for_gpus_left).unwrap_or(u32::MAX)
        };
        CpuAndMemory {
            vcpus: needed(request.vcpus, self.min_vcpu_sixteenths_per_gpu),
            memory_mib: needed(request.memory_mib, self.min_mib_sixteenths_per_gpu),
        }
    }
}
