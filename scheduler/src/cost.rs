//! The rules that make one placement better than another. `docs/scheduling.md` explains the same rules to users.

use std::cmp::Reverse;

use crate::Request;
use crate::forecast::Forecast;
use crate::host_class::{GpuCounts, HostClass, PreferenceKey};
use crate::topology::GpuDistance;

/// The cost of placing a request on one host, with GPUs of one model. The lowest cost wins.
///
/// Costs are compared field by field, from the top. A field therefore matters only when all fields above it are equal.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Cost {
    /// Lose as little spot work as possible. This is 0 for a placement that evicts no VM.
    pub lost_gpu_s: u64,
    /// Take the cheapest model, if the request puts that first. This is 0 for other requests.
    rank_if_cheapest_is_preferred: u32,
    /// Leave scarce models to the requests that accept no other model.
    model_scarcity: u8,
    /// Do not leave GPUs free with too few vCPUs or too little memory for another VM to use them.
    pub strands_gpus: bool,
    /// When few hosts have enough GPUs free for a large VM, keep small VMs off those hosts.
    takes_room_of_large_vm: bool,
    /// Take the cheapest model.
    rank: u32,
    /// Prefer a host that is connected to the leader.
    disconnected: bool,
    /// Prefer GPUs that are well connected to each other.
    pub gpu_distance: GpuDistance,
    /// Prefer a host that is already in use, so that empty hosts stay empty.
    uses_empty_host: bool,
    /// Put a spot VM beside the most spot GPUs. A large request evicts where the least spot work is lost, so spot VMs
    /// last longer together. This is 0 for an on-demand request.
    spot_gpus_beside_spot_vm: Reverse<usize>,
    /// Prefer the host with the most spot work, in GPU-seconds. An on-demand VM there shields that work, because a
    /// request for the whole host can no longer evict it.
    spot_work_gpu_s: Reverse<u64>,
    /// Take the tightest fit, first by GPUs and then by vCPUs.
    gpus_left: usize,
    free_vcpus: u32,
}

impl Cost {
    /// Returns the cost as far as the index tells it, for a host of `class` that has the key `host`.
    ///
    /// The public fields get their best possible values. The search corrects them once it has looked at the host
    /// itself.
    pub fn estimate(
        request: &Request,
        forecast: &Forecast,
        class: &HostClass,
        counts: &GpuCounts,
        host: PreferenceKey,
    ) -> Self {
        let gpus = request.gpu_count();
        let spot_work_gpu_s = (class.spot_gpus as u64 * request.now_s).saturating_sub(host.spot_start_sum_s);
        Self {
            lost_gpu_s: 0,
            rank_if_cheapest_is_preferred: if request.prefers_cheapest_model { counts.rank } else { 0 },
            model_scarcity: forecast.scarcity_of(&counts.models),
            strands_gpus: false,
            takes_room_of_large_vm: forecast.takes_room_of_large_vm(gpus, counts.free),
            rank: counts.rank,
            disconnected: class.disconnected,
            gpu_distance: counts.largest_free_groups.best_distance_for(gpus),
            uses_empty_host: class.is_unused && class.free_gpus > 0,
            spot_gpus_beside_spot_vm: Reverse(if request.spot { class.spot_gpus } else { 0 }),
            spot_work_gpu_s: Reverse(spot_work_gpu_s),
            gpus_left: class.free_gpus.saturating_sub(gpus),
            free_vcpus: host.free.vcpus,
        }
    }
}
