//! Estimates when the waiting requests will start, by playing the queue forward on a copy of the fleet.
//!
//! Every VM is assumed to run for its whole maximum duration, and no further request is assumed to arrive. Requests
//! that do arrive can still go first, so an estimate adds a margin to the wait.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::Hash;

use crate::{Fleet, Host, PlacedVm, Placement, Request};

/// This much is added to every wait, besides half of the wait itself. It covers a VM's shutdown and the next boot.
const MARGIN_S: u64 = 60;
/// The projection stops after this many placement decisions and points in time, which bounds its cost.
const MAX_STEPS: usize = 20_000;

/// A VM with a known end, and what the VM gives back then besides its GPUs, vCPUs and memory.
pub struct EndingVm {
    pub id: String,
    pub host: String,
    pub end_s: u64,
    pub freed_disk_mib: u32,
    pub gpus: u32,
    /// Indexes into [`Projection::quotas_left`].
    pub quotas: Vec<usize>,
}

/// A request for identical VMs that start together.
pub struct WaitingGroup {
    pub request: Request,
    pub vm_count: u32,

    /// Whether the VMs' disks shrink when the VMs end, as those of a job do.
    pub frees_disk: bool,
    pub quotas: Vec<usize>,
}

impl WaitingGroup {
    /// Returns what decides whether the request fits. The maximum duration is left out, although a short request can get
    /// past a hold. That only makes such a request's estimate later than it need be.
    fn needs(&self) -> impl Hash + Eq {
        let request = &self.request;
        let sizes =
            (self.vm_count, request.gpus, request.vcpus, request.memory_mib, request.disk_mib, request.storage_mib);
        let host = (&request.models, &request.required_capabilities, request.pinned_host.as_ref().map(|host| &host.id));
        (&request.tenant, &request.user, request.spot, &request.required_terms, &request.image, sizes, host)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Estimate {
    /// The request is expected to have started by this time.
    By(u64),
    /// The request does not start even after every VM with a maximum duration has ended.
    NoKnownEnd,
    /// The request fits already, so it must be waiting for something that the projection does not know.
    OtherCause,
    TooFarBack,
}

/// One pool, and the requests that wait for it.
#[derive(Default)]
pub struct Projection {
    pub hosts: Vec<Host>,
    pub ending: Vec<EndingVm>,
    /// The requests are in the order of the queue.
    pub waiting: Vec<WaitingGroup>,
    /// How many more GPUs each quota allows now.
    pub quotas_left: Vec<i64>,
    pub now_s: u64,
}

struct Timeline {
    fleet: Fleet,
    /// The times at which a request may become able to start, each with the VMs that end then.
    events: BTreeMap<u64, Vec<EndingVm>>,
    quotas_left: Vec<i64>,
    now_s: u64,
    steps: usize,
}

impl Projection {
    /// Returns an estimate for each waiting request, in order.
    pub fn estimate_starts(self) -> Vec<Estimate> {
        let Self { hosts, ending, waiting, quotas_left, now_s } = self;
        let mut events = BTreeMap::from([(now_s, Vec::new())]);
        let min_runtime_s = waiting.first().map_or(0, |group| group.request.spot_min_runtime_s);
        for host in &hosts {
            let bounds = host.reservations.iter().flat_map(|reservation| [reservation.from_s, reservation.until_s]);
            let evictable = host.vms.iter().filter_map(PlacedVm::spot_start_s).map(|start_s| start_s + min_runtime_s);
            events.extend(bounds.chain(evictable).filter(|time_s| *time_s > now_s).map(|time_s| (time_s, Vec::new())));
        }
        for vm in ending {
            events.entry(vm.end_s.max(now_s + 1)).or_default().push(vm);
        }
        let mut timeline = Timeline { fleet: hosts.into_iter().collect(), events, quotas_left, now_s, steps: 0 };

        let mut estimates = vec![Estimate::NoKnownEnd; waiting.len()];
        // A request's kind is the index of the first request with the same needs.
        let mut first_by_needs = HashMap::new();
        let kinds: Vec<usize> =
            (0..waiting.len()).map(|index| *first_by_needs.entry(waiting[index].needs()).or_insert(index)).collect();
        let mut pending: Vec<usize> = (0..waiting.len()).collect();
        while !pending.is_empty() && timeline.advance() {
            if timeline.steps > MAX_STEPS {
                pending.iter().for_each(|index| estimates[*index] = Estimate::TooFarBack);
                break;
            }
            let wait_s = timeline.now_s - now_s;
            let estimate =
                if wait_s == 0 { Estimate::OtherCause } else { Estimate::By(now_s + wait_s + wait_s / 2 + MARGIN_S) };
            for index in timeline.pass_over_queue(&waiting, &kinds, &mut pending) {
                estimates[index] = estimate;
            }
        }
        estimates
    }
}

impl Timeline {
    /// Goes to the next event. Returns false if there is none.
    fn advance(&mut self) -> bool {
        let Some((time_s, ended)) = self.events.pop_first() else { return false };
        self.now_s = time_s;
        self.steps += 1;
        for vm in ended {
            let Some(&index) = self.fleet.index_by_id.get(&vm.host) else { continue };
            self.fleet.update_host(index, |host| {
                host.vms.retain(|placed| placed.id != vm.id);
                host.free_disk_mib = host.free_disk_mib.map(|free_mib| free_mib.saturating_add(vm.freed_disk_mib));
            });
            vm.quotas.iter().for_each(|quota| self.quotas_left[*quota] += i64::from(vm.gpus));
        }
        true
    }

    /// Does what a pass over the real queue does. Returns the requests that start, and takes them out of `pending`.
    fn pass_over_queue(&mut self, waiting: &[WaitingGroup], kinds: &[usize], pending: &mut Vec<usize>) -> Vec<usize> {
        self.fleet.retain_holds(|_| false);
        let mut denied_kinds = HashSet::new();
        let mut held_shapes = HashSet::new();
        let starts = |index: &mut usize| {
            let group = &waiting[*index];
            let gpus = i64::from(group.request.gpus * group.vm_count);
            if group.quotas.iter().any(|quota| self.quotas_left[*quota] < gpus) || denied_kinds.contains(&kinds[*index])
            {
                return false;
            }
            self.steps += 1;
            let request = Request { now_s: self.now_s, ..group.request.clone() };
            let vm_ids: Vec<_> = (0..group.vm_count).map(|number| format!("{index}.{number}")).collect();
            let id_refs: Vec<_> = vm_ids.iter().map(String::as_str).collect();
            let Ok(placements) = self.fleet.place_identical_vms(&id_refs, &request) else {
                denied_kinds.insert(kinds[*index]);
                if held_shapes.insert((&group.request.models, request.gpus, request.spot, group.vm_count)) {
                    self.fleet.hold_hosts(&vm_ids[0], &request, group.vm_count, &[]);
                }
                return false;
            };
            for (id, placement) in vm_ids.into_iter().zip(placements) {
                self.record_start(id, group, placement);
            }
            true
        };
        pending.extract_if(.., starts).collect()
    }

    fn record_start(&mut self, id: String, group: &WaitingGroup, placement: Placement) {
        let WaitingGroup { request, quotas, .. } = group;
        self.fleet.remove_vms(&placement.host, |vm| placement.victims.contains(&vm.id));
        quotas.iter().for_each(|quota| self.quotas_left[*quota] -= i64::from(request.gpus));
        if request.spot && request.spot_min_runtime_s > 0 {
            self.events.entry(self.now_s + request.spot_min_runtime_s).or_default();
        }
        let Some(duration_s) = request.max_duration_s else { return };
        let end_s = self.now_s + duration_s + if placement.victims.is_empty() { 0 } else { request.spot_notice_s };
        self.events.entry(end_s).or_default().push(EndingVm {
            id,
            host: placement.host,
            end_s,
            freed_disk_mib: if group.frees_disk { placement.sizes.disk_mib } else { 0 },
            gpus: request.gpus,
            quotas: quotas.clone(),
        });
    }
}
