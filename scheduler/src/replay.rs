//! Plays a workload through the scheduler, for `gpucloudd plan` and the benchmarks.
//!
//! A replay is simpler than a cloud. Requests are decided in order and are never queued. A VM that ends frees its place
//! before a request that arrives in the same second. An eviction is immediate, and the evicted VM does not run again.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::{Fleet, Host, PlacedVm, RefusalReason, Request, Sizes, Unit};

/// One request of a workload.
pub struct ReplayRequest {
    /// The request arrives at its `now_s`, which must not be earlier than that of the previous request.
    pub request: Request,
    /// How long the VM runs, or `None` if it runs for ever. The scheduler does not learn this time.
    pub run_s: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RequestOutcome {
    /// The reason is what ruled out the host that came closest. There is none if the fleet has no host.
    Refused(Option<RefusalReason>),
    Placed {
        host: String,
        preempted_at_s: Option<u64>,
    },
}

/// A host that is open to any request, has single GPUs of one model, and has unlimited disk space.
pub struct ReplayHost<'a> {
    pub id: String,
    pub model: &'a str,
    pub rank: u32,
    pub gpus: u32,
    pub vcpus: u32,
    pub memory_mib: u32,
}

impl From<ReplayHost<'_>> for Host {
    fn from(ReplayHost { id, model, rank, gpus, vcpus, memory_mib }: ReplayHost) -> Self {
        let unit = |index: u32| Unit {
            gpus: vec![index.to_string()],
            models: Arc::new([model.to_owned()].into()),
            rank,
            ..Unit::default()
        };
        Self {
            id,
            reachable: true,
            // This is the image of a request that names none.
            images: vec![String::new()],
            units: (0..gpus).map(unit).collect(),
            vcpus,
            memory_mib,
            share_per_gpu: Sizes { vcpus: vcpus / gpus.max(1), memory_mib: memory_mib / gpus.max(1), disk_mib: 0 },
            ..Self::default()
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct VmEnd {
    time_s: u64,
    request_index: usize,
}

pub struct Replay {
    /// A VM's id in this fleet is the index of its request.
    fleet: Fleet,
    /// The outcomes of the requests so far, in order.
    pub outcomes: Vec<RequestOutcome>,
    upcoming_ends: BTreeSet<VmEnd>,
}

impl Replay {
    pub fn new<'a>(hosts: impl IntoIterator<Item = ReplayHost<'a>>) -> Self {
        Self {
            fleet: hosts.into_iter().map(Host::from).collect(),
            outcomes: Vec::new(),
            upcoming_ends: BTreeSet::new(),
        }
    }

    /// Decides the next request, and adds its outcome to `outcomes`.
    pub fn decide(&mut self, ReplayRequest { request, run_s }: &ReplayRequest) {
        self.end_vms_until(request.now_s);
        let placement = match self.fleet.place(request) {
            Ok(placement) => placement,
            Err(refusal) => {
                self.outcomes.push(RequestOutcome::Refused(refusal.closest_reason()));
                return;
            }
        };
        let request_index = self.outcomes.len();
        self.fleet.record_placement(&request_index.to_string(), request, &placement);
        for victim_index in placement.victims.iter().filter_map(|id| id.parse::<usize>().ok()) {
            if let RequestOutcome::Placed { host, preempted_at_s } = &mut self.outcomes[victim_index] {
                *preempted_at_s = Some(request.now_s);
                self.fleet.remove_vms(host, PlacedVm::is_leaving);
            }
        }
        if let Some(run_s) = run_s {
            self.upcoming_ends.insert(VmEnd { time_s: request.now_s + run_s, request_index });
        }
        self.outcomes.push(RequestOutcome::Placed { host: placement.host, preempted_at_s: None });
    }

    fn end_vms_until(&mut self, now_s: u64) {
        while let Some(&end) = self.upcoming_ends.first()
            && end.time_s <= now_s
        {
            self.upcoming_ends.pop_first();
            if let RequestOutcome::Placed { host, preempted_at_s: None } = &self.outcomes[end.request_index] {
                let vm_id = end.request_index.to_string();
                self.fleet.remove_vms(host, |vm| vm.id == vm_id);
            }
        }
    }
}
