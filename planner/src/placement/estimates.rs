//! Estimates when the requests in the queue will start.
//!
//! The placement loop only copies what the estimate needs into a [`QueueProjection`]. The slow part can then run
//! elsewhere, without holding up placements.

use std::collections::{BTreeMap, HashMap};

use gpucloud_api::timestamp;
use gpucloud_api::v1::StartEstimate;
use gpucloud_common::ids::{PoolId, VmId};
use gpucloud_scheduler::estimate::{EndingVm, Estimate, Projection, WaitingGroup};
use gpucloud_state::{State, Vm};

use super::fleet_view::FleetView;
use super::host_view::{to_seconds, to_seconds_rounded_up};
use super::queue::{Queue, identical_request_key, waiting_group_of};
use super::search::Search;

/// Only this many requests from the front of the queue get an estimate.
const MAX_REQUESTS: usize = 1000;

/// The estimate for each VM in the queue.
pub struct StartEstimates(HashMap<VmId, Estimate>);

impl StartEstimates {
    pub fn covers(&self, vm_id: &VmId) -> bool {
        self.0.contains_key(vm_id)
    }

    pub fn of(&self, vm_id: &VmId) -> StartEstimate {
        let why_none = match self.0.get(vm_id) {
            Some(Estimate::By(time_s)) => {
                return StartEstimate { time: Some(timestamp(*time_s as i64 * 1000)), why_none: String::new() };
            }
            Some(Estimate::NoKnownEnd) => {
                "it waits for VMs that have no --max-duration, or for something else with no known end"
            }
            Some(Estimate::OtherCause) => "what it waits for does not depend on when other VMs end",
            Some(Estimate::TooFarBack) => "it is too far back in the queue",
            None => "it has only just joined the queue",
        };
        StartEstimate { time: None, why_none: why_none.to_owned() }
    }
}

/// One pool's projection, with the VMs of each of its waiting requests.
#[derive(Default)]
struct PoolProjection {
    projection: Projection,
    vm_ids: Vec<Vec<VmId>>,
}

/// A copy of the fleet and the queue.
#[derive(Default)]
pub struct QueueProjection {
    pools: BTreeMap<PoolId, PoolProjection>,
    known: HashMap<VmId, Estimate>,
}

/// Numbers the limits of all quotas, as the scheduler wants them.
#[derive(Default)]
struct QuotaNumbers<'a> {
    /// A key is a tenant's id, and the key of a limit in that tenant.
    numbers: HashMap<(&'a str, (&'a str, Option<&'a str>)), usize>,
    gpus_left: Vec<i64>,
}

impl<'a> QuotaNumbers<'a> {
    fn of(&mut self, state: &'a State, vm: &'a Vm, models: &[String]) -> Vec<usize> {
        let mut numbers = Vec::new();
        if vm.spec.gpu().count == 0 {
            return numbers;
        }
        for limit in state.gpu_limits(&vm.owned(), vm.spec.spot, models) {
            numbers.push(*self.numbers.entry((&vm.tenant_id, limit.key)).or_insert_with(|| {
                self.gpus_left.push(limit.gpus_left);
                self.gpus_left.len() - 1
            }));
        }
        numbers
    }
}

impl QueueProjection {
    pub fn new(state: &State, fleet: &mut FleetView, queue: &Queue) -> Self {
        let mut this = Self::default();
        let mut quotas = QuotaNumbers::default();
        let mut requests_by_key = HashMap::new();
        let first_vms = queue.waiting.iter().filter_map(|request| state.compute.vms.get(&request.first_vm_id));
        for (position, vm) in first_vms.filter(|vm| vm.is_in_queue()).enumerate() {
            let group = waiting_group_of(state, vm);
            let vm_ids = group.iter().map(|member| member.id.clone());
            if position >= MAX_REQUESTS {
                this.known.extend(vm_ids.map(|id| (id, Estimate::TooFarBack)));
                continue;
            }
            let likely = requests_by_key
                .entry(identical_request_key(&group))
                .or_insert_with(|| Search::new(state, &group).ok()?.likely_request(fleet));
            let Some((pool_id, request)) = likely.clone() else {
                this.known.extend(vm_ids.map(|id| (id, Estimate::OtherCause)));
                continue;
            };
            let pool = this.pools.entry(pool_id).or_default();
            pool.vm_ids.push(vm_ids.collect());
            pool.projection.waiting.push(WaitingGroup {
                quotas: quotas.of(state, vm, &request.models),
                request,
                vm_count: group.len() as u32,

                frees_disk: vm.job.is_some(),
            });
        }

        let now_ms = fleet.now_ms;
        for (pool_id, PoolProjection { projection, .. }) in &mut this.pools {
            projection.now_s = to_seconds(now_ms);
            projection.hosts = fleet.pool_mut(pool_id).hosts.hosts().cloned().collect();
            let placed = projection.hosts.iter().flat_map(|host| &host.vms);
            let vms = placed.filter_map(|placed| state.compute.vms.get(&placed.id.as_str().into()));
            projection.ending = vms.filter_map(|vm| ending_of(state, vm, now_ms, &mut quotas)).collect();
        }
        for pool in this.pools.values_mut() {
            pool.projection.quotas_left.clone_from(&quotas.gpus_left);
        }
        this
    }

    /// This can take a good part of a second.
    pub fn estimate_starts(self) -> StartEstimates {
        let mut estimates = self.known;
        for PoolProjection { projection, vm_ids } in self.pools.into_values() {
            for (group, estimate) in vm_ids.into_iter().zip(projection.estimate_starts()) {
                estimates.extend(group.into_iter().map(|id| (id, estimate)));
            }
        }
        StartEstimates(estimates)
    }
}

/// Returns `None` if the VM may run for ever.
fn ending_of<'a>(state: &'a State, vm: &'a Vm, now_ms: i64, quotas: &mut QuotaNumbers<'a>) -> Option<EndingVm> {
    let end_ms = if vm.is_leaving() {
        vm.latest_run.preempt_time_ms.unwrap_or(now_ms)
    } else {
        let stop_ms = state.reservation_that_stops(vm, now_ms).map(|reservation| reservation.from_ms);
        state.access.end_time_ms(vm).into_iter().chain(stop_ms).min()?
    };
    Some(EndingVm {
        id: vm.id.to_string(),
        host: vm.host_id()?.to_string(),
        end_s: to_seconds_rounded_up(end_ms),
        freed_disk_mib: if vm.job.is_some() { vm.sizes().disk_mib } else { 0 },
        gpus: vm.gpus().len() as u32,
        quotas: quotas.of(state, vm, &[vm.gpu_model().unwrap_or_default().to_owned()]),
    })
}
