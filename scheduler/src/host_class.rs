//! The index that keeps a decision fast in a large fleet.
//!
//! Hosts that are alike in their GPUs form a class: they have the same models, and the same numbers of free and of
//! reclaimable GPUs. A fleet has few classes however large it is. A decision therefore looks at every class, but at
//! only a few hosts, because each class keeps its hosts sorted by preference.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use crate::host::{CpuAndMemory, UnitModels, count_gpus};
use crate::topology::NearbyGpus;
use crate::{Access, Host, PlacedVm, RefusalReason, Request, Unit};

/// Stands for the start of the youngest spot VM on a host that may get room without evicting a VM of its own. Such a
/// host sorts first, because its room may cost no work at all.
pub(crate) const MAY_NEED_NO_EVICTION: u64 = u64::MAX;
/// Stands for the start of a spot VM that can be suspended. Its eviction loses no more than that of a brand-new VM.
const LOSES_NO_RUN_TIME: u64 = u64::MAX - 1;

/// How many GPUs of one model a host has. The counts are the same for every tenant, so they are only upper bounds.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GpuCounts {
    pub free: usize,
    /// The free GPUs, plus those of VMs that are leaving.
    pub free_soon: usize,
    /// The GPUs in `free_soon`, plus those of spot VMs.
    pub reclaimable: usize,
    pub total: usize,
    /// The largest groups of free GPUs that are close to each other.
    pub largest_free_groups: NearbyGpus,
    pub rank: u32,
    pub models: UnitModels,
}

impl GpuCounts {
    /// Counts `units`, which are all of the host's units that have `models`.
    fn count(host: &Host, models: &UnitModels, mut units: Vec<&Unit>) -> Self {
        let rank = units[0].rank;
        units.retain(|unit| unit.access != Access::Nobody);
        let total = count_gpus(&units);
        let mut drop_units_of = |is_picked: fn(&PlacedVm) -> bool| {
            units.retain(|unit| !host.vms.iter().any(|vm| is_picked(vm) && unit.is_used_by(vm)));
            count_gpus(&units)
        };
        let reclaimable = drop_units_of(PlacedVm::is_on_demand);
        let free_soon = drop_units_of(PlacedVm::is_spot);
        let free = drop_units_of(PlacedVm::is_leaving);
        let largest_free_groups = NearbyGpus::largest_in(&units);
        Self { free, free_soon, reclaimable, total, largest_free_groups, rank, models: models.clone() }
    }
}

/// What all hosts of one class have in common.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct HostClass {
    pub free_gpus: usize,
    /// The GPUs that spot VMs have.
    pub spot_gpus: usize,
    /// Why the hosts take no new VM at all, if that is so.
    pub closed_because: Option<RefusalReason>,
    pub disconnected: bool,
    /// Whether no VM has any of the host's GPUs.
    pub is_unused: bool,
    /// There is one entry for each model.
    pub gpu_counts: Vec<GpuCounts>,
}

impl HostClass {
    pub fn is_open(&self) -> bool {
        self.closed_because.is_none()
    }

    /// Returns the counts of the models that `request` accepts. A CPU-only request gets one empty entry, so that
    /// callers need no special case for it.
    pub fn accepted_models<'a>(&'a self, request: &'a Request) -> impl Iterator<Item = &'a GpuCounts> {
        static NO_GPUS: LazyLock<GpuCounts> = LazyLock::new(GpuCounts::default);
        let all = if request.gpus == 0 { std::slice::from_ref(&*NO_GPUS) } else { &self.gpu_counts };
        all.iter().filter(|counts| counts.models.iter().all(|model| request.models.contains(model)))
    }

    /// Returns the counts of the accepted models of which `request` could get enough GPUs, if need be by waiting and
    /// evicting. A closed class has none.
    pub fn obtainable_models<'a>(&'a self, request: &'a Request) -> impl Iterator<Item = &'a GpuCounts> {
        self.accepted_models(request).filter(move |counts| {
            let obtainable = if request.may_evict() { counts.reclaimable } else { counts.free_soon };
            self.is_open() && obtainable >= request.gpu_count()
        })
    }

    /// Returns the reason that rules out every host of the class, if the counts alone show one.
    pub fn refusal_reason(&self, request: &Request) -> Option<RefusalReason> {
        if !self.is_open() {
            self.closed_because
        } else if self.accepted_models(request).next().is_none() {
            Some(RefusalReason::NoSuchModel)
        } else if self.obtainable_models(request).next().is_none() {
            Some(RefusalReason::TooFewGpus)
        } else {
            None
        }
    }
}

/// Sorts the hosts of a class for a request that fits now. The lowest key is the best host: the one whose spot VMs have
/// done the most work, and then the one with the fewest vCPUs free.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PreferenceKey {
    /// The start times of the host's spot VMs, added up once for each GPU. The lower the sum, the more work those VMs
    /// have done. Unlike the work itself, the sum does not change as time passes.
    pub spot_start_sum_s: u64,
    pub free: CpuAndMemory,
}

/// Sorts the hosts of a class for a request that must wait or evict. The host with the youngest spot VM comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct EvictionKey {
    pub youngest_spot_start_s: Reverse<u64>,
    pub host_index: usize,
}

/// Everything by which a host is indexed. It is computed again whenever the host changes.
pub(crate) struct HostSummary {
    pub class: HostClass,
    pub preference: PreferenceKey,
    /// The latest start of a spot VM on the host, or [`MAY_NEED_NO_EVICTION`]. It is `None` if neither waiting nor
    /// evicting can make room on the host.
    youngest_spot_start_s: Option<u64>,
    /// The vCPUs and memory that the on-demand VMs leave.
    reclaimable: CpuAndMemory,
}

impl HostSummary {
    pub fn of(host: &Host) -> Self {
        let mut units_by_model: BTreeMap<&UnitModels, Vec<&Unit>> = BTreeMap::new();
        for unit in &host.units {
            units_by_model.entry(&unit.models).or_default().push(unit);
        }
        let gpu_counts: Vec<_> =
            units_by_model.into_iter().map(|(models, units)| GpuCounts::count(host, models, units)).collect();

        let mut spot_gpus = 0;
        let mut spot_start_sum_s = 0;
        let mut youngest_spot_start_s = None;
        for vm in &host.vms {
            let Some(start_s) = vm.spot_start_s() else { continue };
            spot_gpus += vm.gpus.len();
            spot_start_sum_s += vm.gpus.len() as u64 * start_s;
            let lost_since_s = if vm.can_suspend { LOSES_NO_RUN_TIME } else { start_s };
            youngest_spot_start_s = youngest_spot_start_s.max(Some(lost_since_s));
        }
        // On a circuit, a VM of another host may free the power that is lacking.
        if host.power.circuit.is_some() || host.vms.iter().any(PlacedVm::is_leaving) {
            youngest_spot_start_s = Some(MAY_NEED_NO_EVICTION);
        }

        let closed_because = if !host.reachable {
            Some(RefusalReason::Unreachable)
        } else if host.cordoned {
            Some(RefusalReason::Cordoned)
        } else {
            None
        };
        Self {
            class: HostClass {
                free_gpus: gpu_counts.iter().map(|counts| counts.free).sum(),
                spot_gpus,
                closed_because,
                disconnected: host.disconnected,
                is_unused: host.vms.iter().all(|vm| vm.gpus.is_empty()),
                gpu_counts,
            },
            preference: PreferenceKey { spot_start_sum_s, free: host.free_cpu_and_memory(&host.vms) },
            youngest_spot_start_s,
            reclaimable: host.free_cpu_and_memory(host.vms.iter().filter(|vm| vm.is_on_demand())),
        }
    }

    fn eviction_key(&self, host_index: usize) -> Option<EvictionKey> {
        Some(EvictionKey { youngest_spot_start_s: Reverse(self.youngest_spot_start_s?), host_index })
    }
}

/// The hosts of one class, as indexes into the fleet, in two orders.
#[derive(Default)]
pub(crate) struct ClassMembers {
    pub count: usize,
    pub by_preference: BTreeMap<PreferenceKey, BTreeSet<usize>>,
    /// The values are the vCPUs and memory that evictions could free at most. With them, a search skips a host that is
    /// too small without visiting it.
    pub by_youngest_spot_vm: BTreeMap<EvictionKey, CpuAndMemory>,
}

impl ClassMembers {
    pub fn add(&mut self, summary: &HostSummary, host_index: usize) {
        self.count += 1;
        self.by_preference.entry(summary.preference).or_default().insert(host_index);
        if let Some(key) = summary.eviction_key(host_index) {
            self.by_youngest_spot_vm.insert(key, summary.reclaimable);
        }
    }

    pub fn remove(&mut self, summary: &HostSummary, host_index: usize) {
        self.count -= 1;
        if let Some(hosts) = self.by_preference.get_mut(&summary.preference) {
            hosts.remove(&host_index);
            if hosts.is_empty() {
                self.by_preference.remove(&summary.preference);
            }
        }
        if let Some(key) = summary.eviction_key(host_index) {
            self.by_youngest_spot_vm.remove(&key);
        }
    }

    /// Returns all members, the preferred host first.
    pub fn host_indexes(&self) -> impl Iterator<Item = usize> {
        self.by_preference.values().flatten().copied()
    }
}
