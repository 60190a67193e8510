//! Plays a workload through the scheduler, for `gpucloudd plan` and the benchmarks.
//!
//! A replay is simpler than a cloud. Requests are decided in order and are never queued. A VM that ends frees its place
//! before a request that arrives in the same second. An eviction is immediate, and the evicted VM does not run again,
//! unless it is suspended. It then waits for free GPUs of the same model.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use crate::{Fleet, Host, PlacedVm, Placement, RefusalReason, Request, Sizes, Unit};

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
    /// The VM has had these runs. It has several only if it was suspended.
    Placed(Vec<Run>),
}

/// One stay of a VM on a host.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Run {
    pub host: String,
    pub start_s: u64,
    /// When the run has ended or will end, or `None` if it lasts for ever.
    pub end_s: Option<u64>,
    /// For how long at its start the run has its GPUs without doing any work, because it is being resumed.
    pub resume_s: u64,
    pub ending: Ending,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// Nothing has evicted the VM.
    Finishes,
    LosesItsWork,
    IsSuspended,
}

/// What suspending a spot VM takes.
#[derive(Clone, Copy)]
pub struct SuspendCosts {
    pub notice_s: u64,
    /// How fast a host saves, loads and copies a VM's memory.
    pub disk_mib_per_s: u32,
}

impl SuspendCosts {
    /// The time for freezing the processes and unplugging the cards, and as much again for the way back.
    pub const FIXED_S: u64 = 15;

    fn copy_s(self, request: &Request) -> u64 {
        request.memory_mib.unwrap_or(0).div_ceil(self.disk_mib_per_s).into()
    }

    pub fn allow(self, request: &Request) -> bool {
        request.spot && Self::FIXED_S + self.copy_s(request) <= self.notice_s
    }

    /// Returns the time for which a suspension and its resume keep GPUs from working. The GPUs are free during the
    /// save.
    fn overhead_s(self, request: &Request, has_moved: bool) -> u64 {
        2 * Self::FIXED_S + self.copy_s(request) * if has_moved { 2 } else { 1 }
    }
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

/// A VM that can be suspended, with what is left of its work.
struct Suspendable {
    /// The request accepts only the model that the VM has first got.
    request: Request,
    remaining_s: Option<u64>,
}

pub struct Replay {
    /// A VM's id in this fleet is the index of its request.
    fleet: Fleet,
    models_by_host: HashMap<String, String>,
    /// The outcomes of the requests so far, in order.
    pub outcomes: Vec<RequestOutcome>,
    upcoming_ends: BTreeSet<VmEnd>,
    /// If this is set, an eviction suspends those spot VMs that the costs allow.
    pub suspend_costs: Option<SuspendCosts>,
    suspendable: HashMap<usize, Suspendable>,
    /// The VMs that are suspended, the one that has waited longest first.
    waiting: Vec<usize>,
}

impl Replay {
    pub fn new<'a>(hosts: impl IntoIterator<Item = ReplayHost<'a>>) -> Self {
        let hosts: Vec<_> = hosts.into_iter().collect();
        Self {
            models_by_host: hosts.iter().map(|host| (host.id.clone(), host.model.to_owned())).collect(),
            fleet: hosts.into_iter().map(Host::from).collect(),
            outcomes: Vec::new(),
            upcoming_ends: BTreeSet::new(),
            suspend_costs: None,
            suspendable: HashMap::new(),
            waiting: Vec::new(),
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
        let index = self.outcomes.len();
        self.outcomes.push(RequestOutcome::Placed(Vec::new()));
        if self.suspend_costs.is_some_and(|costs| costs.allow(request)) {
            let models = vec![self.models_by_host[&placement.host].clone()];
            let request = Request { models, can_suspend: true, ..request.clone() };
            self.start_run(index, &request, &placement, 0, *run_s);
            self.suspendable.insert(index, Suspendable { request, remaining_s: *run_s });
        } else {
            self.start_run(index, request, &placement, 0, *run_s);
        }
        for victim_index in placement.victims.iter().filter_map(|id| id.parse().ok()) {
            self.evict(victim_index, request.now_s);
        }
        if !placement.victims.is_empty() {
            self.resume_waiting_vms(request.now_s);
        }
    }

    /// Lets time pass after the last request, until no VM waits or none will ever end.
    pub fn finish(&mut self) {
        while let Some(end) = self.upcoming_ends.first()
            && !self.waiting.is_empty()
        {
            self.end_vms_until(end.time_s);
        }
    }

    fn runs_of(&mut self, index: usize) -> &mut Vec<Run> {
        match &mut self.outcomes[index] {
            RequestOutcome::Placed(runs) => runs,
            RequestOutcome::Refused(_) => unreachable!("a refused request has no VM"),
        }
    }

    fn latest_run(&mut self, index: usize) -> &mut Run {
        self.runs_of(index).last_mut().expect("a VM that was placed has a run")
    }

    fn start_run(
        &mut self,
        index: usize,
        request: &Request,
        placement: &Placement,
        resume_s: u64,
        work_s: Option<u64>,
    ) {
        self.fleet.record_placement(&index.to_string(), request, placement);
        let end_s = work_s.map(|work_s| request.now_s + resume_s + work_s);
        if let Some(time_s) = end_s {
            self.upcoming_ends.insert(VmEnd { time_s, request_index: index });
        }
        let host = placement.host.clone();
        self.runs_of(index).push(Run { host, start_s: request.now_s, end_s, resume_s, ending: Ending::Finishes });
    }

    fn evict(&mut self, index: usize, now_s: u64) {
        let ending = if self.suspendable.contains_key(&index) { Ending::IsSuspended } else { Ending::LosesItsWork };
        let run = self.latest_run(index);
        let planned_end_s = run.end_s.replace(now_s);
        run.ending = ending;
        let worked_s = (now_s - run.start_s).saturating_sub(run.resume_s);
        let host = run.host.clone();
        self.fleet.remove_vms(&host, PlacedVm::is_leaving);
        if let Some(time_s) = planned_end_s {
            self.upcoming_ends.remove(&VmEnd { time_s, request_index: index });
        }
        if let Some(vm) = self.suspendable.get_mut(&index) {
            vm.remaining_s = vm.remaining_s.map(|remaining_s| remaining_s - worked_s);
            self.waiting.push(index);
        }
    }

    fn end_vms_until(&mut self, now_s: u64) {
        while let Some(&end) = self.upcoming_ends.first()
            && end.time_s <= now_s
        {
            self.upcoming_ends.pop_first();
            let vm_id = end.request_index.to_string();
            let host = self.latest_run(end.request_index).host.clone();
            self.fleet.remove_vms(&host, |vm| vm.id == vm_id);
            self.resume_waiting_vms(end.time_s);
        }
    }

    fn resume_waiting_vms(&mut self, now_s: u64) {
        let Some(costs) = self.suspend_costs else { return };
        // Many VMs have the same shape, and if one of them does not fit then none does.
        let mut refused_shapes = BTreeSet::new();
        for index in std::mem::take(&mut self.waiting) {
            let Suspendable { request, remaining_s } = &self.suspendable[&index];
            let shape = (request.gpus, request.vcpus, request.memory_mib, request.models.clone());
            if refused_shapes.contains(&shape) {
                self.waiting.push(index);
                continue;
            }
            let request = Request { now_s, ..request.clone() };
            let remaining_s = *remaining_s;
            let Ok(placement) = self.fleet.place(&request) else {
                refused_shapes.insert(shape);
                self.waiting.push(index);
                continue;
            };
            let has_moved = placement.host != self.latest_run(index).host;
            self.start_run(index, &request, &placement, costs.overhead_s(&request, has_moved), remaining_s);
        }
    }
}
