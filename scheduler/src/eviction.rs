//! Chooses the spot VMs that a request evicts to fit on one host: the set that loses the least work.
//!
//! A greedy pass spares each VM that it can, the most valuable first. With few candidates, a second pass then tries
//! every cheaper set. The search calls this module for a few hosts, and compares the results.

use std::cmp::Reverse;

use crate::fit::{Fit, HostContext, Load};
use crate::host::UnitModels;
use crate::{PlacedVm, RefusalReason, Request, VmStatus};

/// Every eviction loses this much time in starting again, besides the VM's run time. Among young VMs, this makes the
/// smallest set of victims the cheapest.
const RESTART_S: u64 = 60;
/// With more candidates than this, trying every set would take too long, so the greedy answer stands.
const MAX_CANDIDATES_FOR_FULL_SEARCH: usize = 10;

pub(crate) struct EvictionPlan<'a> {
    pub fit: Fit<'a>,
    pub victims: Vec<&'a PlacedVm>,
    pub lost_gpu_s: u64,
}

impl<'a> EvictionPlan<'a> {
    fn new(fit: Fit<'a>, victims: impl Iterator<Item = Candidate<'a>>) -> Self {
        let mut plan = Self { fit, victims: Vec::new(), lost_gpu_s: 0 };
        for victim in victims {
            plan.victims.push(victim.load.vm);
            plan.lost_gpu_s += victim.lost_gpu_s;
        }
        plan
    }
}

/// A VM that the request may evict.
#[derive(Clone, Copy)]
struct Candidate<'a> {
    load: Load<'a>,
    lost_gpu_s: u64,
}

/// Returns the GPU-seconds that are lost by evicting a VM. A CPU-only VM counts as one GPU.
pub(crate) fn lost_work_gpu_s(gpus: usize, start_s: u64, now_s: u64) -> u64 {
    (now_s.saturating_sub(start_s) + RESTART_S) * gpus.max(1) as u64
}

/// The VMs on a host and its circuit, sorted by what a request may do to them. VMs that are leaving are left out.
#[derive(Default)]
struct SortedVms<'a> {
    /// The request can never evict these VMs.
    staying: Vec<Load<'a>>,
    /// The request could evict these spot VMs, but they have not had their minimum run time yet.
    too_young: Vec<Load<'a>>,
    candidates: Vec<Candidate<'a>>,
}

fn sort_vms<'a>(context: &HostContext<'a>, request: &Request) -> SortedVms<'a> {
    let mut sorted = SortedVms::default();
    let holds_reservation = context.reservations.iter().any(|reservation| reservation.is_open_to(request));
    for load in context.loads() {
        let start_s = match load.vm.status {
            VmStatus::Leaving => continue,
            VmStatus::OnDemand { .. } => {
                sorted.staying.push(load);
                continue;
            }
            VmStatus::Spot { start_s } => start_s,
        };
        let is_reclaimed_by_owner = request.reclaims_rented_gpus && load.vm.bid_to_evict.is_some();
        let has_had_min_runtime = request.now_s.saturating_sub(start_s) >= request.spot_min_runtime_s;
        if is_reclaimed_by_owner || holds_reservation || (request.outranks(load.vm) && has_had_min_runtime) {
            let lost_since_s = if load.vm.can_suspend { request.now_s } else { start_s };
            let lost_gpu_s = lost_work_gpu_s(load.vm.gpus.len(), lost_since_s, request.now_s);
            sorted.candidates.push(Candidate { load, lost_gpu_s });
        } else if request.outranks(load.vm) {
            sorted.too_young.push(load);
        } else {
            sorted.staying.push(load);
        }
    }
    sorted
}

/// Makes room for `request` on GPUs of `models`. VMs that are already leaving count as gone, so there may be no victim.
pub(crate) fn plan_eviction<'a>(
    context: &HostContext<'a>,
    request: &Request,
    models: &UnitModels,
) -> Result<EvictionPlan<'a>, RefusalReason> {
    let SortedVms { mut staying, too_young, mut candidates } = sort_vms(context, request);
    // The young VMs are added in a second step, so that a refusal can tell whether they alone are in the way.
    let mut fit = context.fit(request, models, &staying)?;
    if !too_young.is_empty() {
        staying.extend(too_young);
        fit = context.fit(request, models, &staying).map_err(|_| RefusalReason::SpotMinRuntime)?;
    }

    candidates.sort_by_key(|candidate| Reverse(candidate.lost_gpu_s));
    let mut staying_or_spared = staying.clone();
    let mut victims = Vec::new();
    for candidate in &candidates {
        staying_or_spared.push(candidate.load);
        match context.fit(request, models, &staying_or_spared) {
            Ok(fit_beside_candidate) => fit = fit_beside_candidate,
            Err(_) => {
                staying_or_spared.pop();
                victims.push(*candidate);
            }
        }
    }

    let greedy_plan = EvictionPlan::new(fit, victims.into_iter());
    if greedy_plan.victims.len() > 1 && candidates.len() <= MAX_CANDIDATES_FOR_FULL_SEARCH {
        return Ok(try_cheaper_sets(context, request, models, &staying, &candidates, greedy_plan));
    }
    Ok(greedy_plan)
}

/// Tries every set of victims that would lose less work than `best`. The greedy pass can miss such a set, because a VM
/// that it spared may be worth less than the several VMs that go in its place.
fn try_cheaper_sets<'a>(
    context: &HostContext<'a>,
    request: &Request,
    models: &UnitModels,
    staying: &[Load<'a>],
    candidates: &[Candidate<'a>],
    mut best: EvictionPlan<'a>,
) -> EvictionPlan<'a> {
    let gpus_on_host = |load: &Load| if load.is_on_host { load.vm.gpus.len() } else { 0 };
    let total_gpus: usize = context.host.units.iter().map(|unit| unit.gpus.len()).sum();
    let staying_gpus: usize = staying.iter().map(gpus_on_host).sum();
    let max_spared_gpus = total_gpus.saturating_sub(staying_gpus + request.gpu_count());

    // Bit n of the mask says whether candidate n is evicted.
    for mask in 1..1u32 << candidates.len() {
        let select = |wanted_bit: u32| {
            let numbered = candidates.iter().copied().enumerate();
            numbered.filter(move |(bit, _)| (mask >> bit) & 1 == wanted_bit).map(|(_, candidate)| candidate)
        };
        let victims = || select(1);
        let spared = || select(0).map(|candidate| candidate.load);

        if victims().map(|victim| victim.lost_gpu_s).sum::<u64>() >= best.lost_gpu_s {
            continue;
        }
        // Counting GPUs rules out most sets, and is much faster than fitting the request.
        if spared().map(|load| gpus_on_host(&load)).sum::<usize>() > max_spared_gpus {
            continue;
        }
        let remaining: Vec<_> = staying.iter().copied().chain(spared()).collect();
        if let Ok(fit) = context.fit(request, models, &remaining) {
            best = EvictionPlan::new(fit, victims());
        }
    }
    best
}
