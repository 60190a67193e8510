//! Searches the fleet for the best placement of one VM.
//!
//! A placement that starts at once always wins. Next comes one that only waits for VMs that are leaving, and last one
//! that evicts. Both searches sort the host classes by the best cost that each could have, and stop as soon as no
//! remaining class can beat the best placement so far.

use crate::cost::Cost;
use crate::eviction::{lost_work_gpu_s, plan_eviction};
use crate::fit::{Fit, MIN_DEFAULT_SIZES};
use crate::fleet::Classes;
use crate::forecast::Forecast;
use crate::host::CpuAndMemory;
use crate::host_class::{ClassMembers, GpuCounts, HostClass, MAY_NEED_NO_EVICTION, PreferenceKey};
use crate::{Fleet, Host, PlacedVm, Placement, Refusal, Request};

/// In each class, evictions are compared on at most this many hosts: those with the youngest spot VMs.
const MAX_HOSTS_COMPARED_FOR_EVICTION: usize = 16;

/// When the VM must be able to start.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Start {
    Now,
    /// The VM may wait for VMs that are leaving, and for those that it evicts.
    NowOrLater,
}

struct ScoredPlacement {
    cost: Cost,
    host_index: usize,
    placement: Placement,
}

impl ScoredPlacement {
    fn new(cost: Cost, host_index: usize, host: &Host, fit: &Fit, victims: &[&PlacedVm]) -> Self {
        let placement = Placement {
            host: host.id.clone(),
            gpus: fit.units.iter().flat_map(|unit| &unit.gpus).cloned().collect(),
            sizes: fit.sizes,
            victims: victims.iter().map(|victim| victim.id.clone()).collect(),
        };
        Self { cost, host_index, placement }
    }

    /// At equal cost, the host that was added to the fleet first wins.
    fn loses_to(&self, cost: Cost, host_index: usize) -> bool {
        (cost, host_index) < (self.cost, self.host_index)
    }
}

/// The hosts of one class that have at least `min_free`, as candidates for their free GPUs of one model.
struct FreeCandidates<'a> {
    /// None of these hosts has a lower cost.
    lowest_cost: Cost,
    class: &'a HostClass,
    counts: &'a GpuCounts,
    members: &'a ClassMembers,
    min_free: CpuAndMemory,
}

/// The hosts of one class, as candidates for GPUs of one model that are not free yet.
struct EvictionCandidates<'a> {
    /// None of these hosts loses less work.
    least_lost_gpu_s: u64,
    counts: &'a GpuCounts,
    members: &'a ClassMembers,
}

impl Fleet {
    /// Finds the best placement for one VM. The fleet does not change.
    pub fn place(&self, request: &Request) -> Result<Placement, Refusal> {
        self.search(request, Start::NowOrLater).ok_or_else(|| self.explain_refusal(request))
    }

    pub(crate) fn search(&self, request: &Request, start: Start) -> Option<Placement> {
        let forecast = self.totals.forecast_for(request);
        self.with_classes_for(request, |classes| {
            let mut best = self.search_free_room(request, &forecast, classes);
            if best.is_none() && start == Start::NowOrLater {
                best = self.search_by_waiting_or_evicting(request, &forecast, classes);
            }
            best.map(|best| best.placement)
        })
    }

    fn search_free_room(&self, request: &Request, forecast: &Forecast, classes: &Classes) -> Option<ScoredPlacement> {
        let mut best: Option<ScoredPlacement> = None;
        for candidates in rank_free_candidates(request, forecast, classes) {
            if best.as_ref().is_some_and(|best| best.cost < candidates.lowest_cost) {
                break;
            }
            let Some((index, fit)) = self.first_host_that_fits(request, &candidates) else { continue };
            let indexed = &self.hosts[index];
            let mut cost =
                Cost::estimate(request, forecast, candidates.class, candidates.counts, indexed.summary.preference);
            cost.strands_gpus = candidates.lowest_cost.strands_gpus;
            cost.gpu_distance = fit.gpu_distance;
            if best.as_ref().is_none_or(|best| best.loses_to(cost, index)) {
                best = Some(ScoredPlacement::new(cost, index, &indexed.host, &fit, &[]));
            }
        }
        best
    }

    /// Returns a host index and the fit there. A class is sorted by preference, so its first host that fits is its
    /// best.
    fn first_host_that_fits(&self, request: &Request, candidates: &FreeCandidates) -> Option<(usize, Fit<'_>)> {
        let first_key = PreferenceKey { spot_start_sum_s: 0, free: candidates.min_free };
        for (key, indexes) in candidates.members.by_preference.range(first_key..) {
            if !key.free.covers(candidates.min_free) {
                continue;
            }
            for &index in indexes {
                let context = self.host_context(index);
                if context.check_requirements(request).is_ok()
                    && let Ok(fit) = context.fit(request, &candidates.counts.models, &context.loads())
                {
                    return Some((index, fit));
                }
            }
        }
        None
    }

    fn search_by_waiting_or_evicting(
        &self,
        request: &Request,
        forecast: &Forecast,
        classes: &Classes,
    ) -> Option<ScoredPlacement> {
        let requested = CpuAndMemory { vcpus: request.vcpus.unwrap_or(0), memory_mib: request.memory_mib.unwrap_or(0) };
        let mut best: Option<ScoredPlacement> = None;
        for EvictionCandidates { counts, members, .. } in rank_eviction_candidates(request, classes) {
            let mut compared_hosts = 0;
            for (key, reclaimable) in &members.by_youngest_spot_vm {
                // The spot VMs only get older from here on, so no later host of this class can do better either.
                let Some(least_lost) = least_lost_gpu_s(request, counts, key.youngest_spot_start_s.0) else { break };
                let cannot_win = best.as_ref().is_some_and(|best| least_lost > best.cost.lost_gpu_s);
                if cannot_win || compared_hosts == MAX_HOSTS_COMPARED_FOR_EVICTION {
                    break;
                }
                if !reclaimable.covers(requested) {
                    continue;
                }
                let index = key.host_index;
                let context = self.host_context(index);
                if context.check_requirements(request).is_err() {
                    continue;
                }
                let Ok(plan) = plan_eviction(&context, request, &counts.models) else { continue };
                compared_hosts += 1;

                let summary = &self.hosts[index].summary;
                let mut cost = Cost::estimate(request, forecast, &summary.class, counts, summary.preference);
                cost.lost_gpu_s = plan.lost_gpu_s;
                cost.gpu_distance = plan.fit.gpu_distance;
                if best.as_ref().is_none_or(|best| best.loses_to(cost, index)) {
                    best = Some(ScoredPlacement::new(cost, index, context.host, &plan.fit, &plan.victims));
                }
            }
        }
        best
    }
}

/// Lists the classes that have enough free GPUs, the most promising first.
///
/// Whether a placement strands GPUs depends on the host, not on its class. A class is therefore listed twice: once for
/// its hosts that would strand no GPU, and once, at a higher cost, for all of its hosts that the request fits on.
fn rank_free_candidates<'a>(
    request: &'a Request,
    forecast: &Forecast,
    classes: &Classes<'a>,
) -> Vec<FreeCandidates<'a>> {
    let needed_to_fit = CpuAndMemory {
        vcpus: request.vcpus.unwrap_or(MIN_DEFAULT_SIZES.vcpus),
        memory_mib: request.memory_mib.unwrap_or(MIN_DEFAULT_SIZES.memory_mib),
    };
    let mut ranked = Vec::new();
    for &(class, members) in classes.iter().filter(|(class, _)| class.free_gpus >= request.gpu_count()) {
        let Some(first_key) = members.by_preference.keys().next() else { continue };
        // A later host of the class may have fewer vCPUs free than the first, so the bound assumes none.
        let best_key = PreferenceKey { free: CpuAndMemory::default(), ..*first_key };
        let mut needed_to_strand_none = forecast.needed_to_strand_no_gpu(request, class);
        needed_to_strand_none.vcpus = needed_to_strand_none.vcpus.max(needed_to_fit.vcpus);
        needed_to_strand_none.memory_mib = needed_to_strand_none.memory_mib.max(needed_to_fit.memory_mib);

        for counts in class.obtainable_models(request).filter(|counts| counts.free >= request.gpu_count()) {
            let mut lowest_cost = Cost::estimate(request, forecast, class, counts, best_key);
            ranked.push(FreeCandidates { lowest_cost, class, counts, members, min_free: needed_to_strand_none });
            if needed_to_strand_none != needed_to_fit {
                lowest_cost.strands_gpus = true;
                ranked.push(FreeCandidates { lowest_cost, class, counts, members, min_free: needed_to_fit });
            }
        }
    }
    ranked.sort_by_key(|candidates| candidates.lowest_cost);
    ranked
}

/// Lists the classes in which waiting or evicting could make room, the most promising first.
fn rank_eviction_candidates<'a>(request: &'a Request, classes: &Classes<'a>) -> Vec<EvictionCandidates<'a>> {
    let mut ranked = Vec::new();
    for &(class, members) in classes {
        let Some(first_key) = members.by_youngest_spot_vm.keys().next() else { continue };
        for counts in class.obtainable_models(request) {
            if let Some(least_lost_gpu_s) = least_lost_gpu_s(request, counts, first_key.youngest_spot_start_s.0) {
                ranked.push(EvictionCandidates { least_lost_gpu_s, counts, members });
            }
        }
    }
    ranked.sort_by_key(|candidates| candidates.least_lost_gpu_s);
    ranked
}

/// Returns a lower bound on the work that `request` destroys on a host, by assuming that all missing GPUs come from the
/// host's youngest spot VM. Returns `None` if the request would have to evict there and may not.
fn least_lost_gpu_s(request: &Request, counts: &GpuCounts, youngest_spot_start_s: u64) -> Option<u64> {
    if youngest_spot_start_s == MAY_NEED_NO_EVICTION {
        return Some(0);
    }
    if !request.may_evict() {
        return None;
    }
    let missing_gpus = request.gpu_count().saturating_sub(counts.free);
    Some(lost_work_gpu_s(missing_gpus, youngest_spot_start_s, request.now_s))
}
