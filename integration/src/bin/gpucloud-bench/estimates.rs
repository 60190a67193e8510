//! Plays timed.csv through the real planner and state, with every request queued and its duration known, and compares
//! each start with the estimate that the request got when it joined the queue.

use std::collections::{BTreeSet, HashMap};

use gpucloud_api::link::vm_report::Phase;
use gpucloud_api::link::{HostGpu, Inventory, VmReport};
use gpucloud_api::v1::vm::{OnPreempt, State as VmState};
use gpucloud_api::v1::{GpuModel, GpuRequest, Sizes, Timeouts};
use gpucloud_common::ids::VmId;
use gpucloud_common::node::PROTOCOLS;
use gpucloud_planner::placement::{FleetView, LinkStatus, PlacementRequest, Queue, QueueProjection, plan_request};
use gpucloud_state::proto::command::Action;
use gpucloud_state::proto::{Cloud, Command, CreateCloud, ReportVms};
use gpucloud_state::{DEFAULT_POOL, Host, QueueTicket, State, Tenant, User, Vm, VmSpec};

use crate::report_target;
use crate::trace::{self, TraceHost, TraceRequest};

const TARGET_PERCENT: f64 = 95.0;
const OWNER: &str = "default";

#[derive(Default)]
struct Replay {
    state: State,
    fleet: FleetView,
    queue: Queue,
    now_s: i64,
    /// When each running VM ends.
    ends: BTreeSet<(i64, VmId)>,
    starts_s: HashMap<VmId, i64>,
}

fn to_host(TraceHost { name, model, size: [gpus, vcpus, memory_mib] }: TraceHost) -> Host {
    let gpu = |index: u32| HostGpu {
        address: index.to_string(),
        unit: index.to_string(),
        model: model.clone(),
        ..HostGpu::default()
    };
    let inventory = Inventory {
        name: name.clone(),
        gpus: (0..gpus).map(gpu).collect(),
        models: vec![GpuModel { name: model.clone(), ..GpuModel::default() }],
        capacity: Some(Sizes { vcpus, memory_mib, disk_mib: 0 }),
        unlimited_disk: true,
        images: vec!["base".into()],
        ..Inventory::default()
    };
    Host { id: name.into(), pool_name: DEFAULT_POOL.into(), inventory, ..Host::default() }
}

/// An evicted VM is deleted, as the trace's rules have it.
fn to_vm(request: &TraceRequest) -> Vm {
    let [gpus, vcpus, memory_mib] = request.size;
    let spec = VmSpec {
        gpu: Some(GpuRequest { count: gpus, ..GpuRequest::default() }),
        vcpus: Some(vcpus),
        memory_mib: Some(memory_mib),
        spot: request.spot,
        on_preempt: OnPreempt::Delete.into(),
        timeouts: Some(Timeouts { max_duration_s: request.run_s.map(|run_s| run_s as u32), idle_timeout_s: None }),
        ..VmSpec::default()
    };
    let vm = Vm::new(request.name.as_str().into(), request.name.clone(), OWNER.into(), OWNER.into(), spec);
    Vm { queue: QueueTicket::for_new_vm(true), ..vm }
}

impl Replay {
    fn apply(&mut self, action: Action) {
        self.state.apply(Command { time_ms: self.now_s * 1000, action: Some(action), ..Command::default() });
        self.state.take_history();
        self.state.take_changes();
    }

    fn refresh(&mut self) {
        self.fleet.refresh(&self.state, BTreeSet::new(), |_| LinkStatus::Connected, self.now_s * 1000);
    }

    /// Lets the VMs that are leaving go at once, and notes the VMs that have started.
    fn play_hosts(&mut self) {
        loop {
            // One pass over the queue can start a spot VM and evict it again.
            self.note_starts();
            let Some(vm) = self.state.compute.vms.all().find(|vm| vm.is_leaving()) else { break };
            let phase = if vm.state == VmState::Deleting { Phase::Deleted } else { Phase::Stopped };
            let report = VmReport {
                id: vm.id.to_string(),
                run: vm.latest_run.number,
                phase: phase.into(),
                ..Default::default()
            };
            let host_id = vm.host_id().unwrap().to_string();
            self.apply(Action::ReportVms(ReportVms { host_id, reports: vec![report], heard: Vec::new() }));
        }
    }

    fn note_starts(&mut self) {
        for vm in self.state.compute.vms.all().filter(|vm| vm.holds_placement()) {
            if !self.starts_s.contains_key(&vm.id) {
                self.starts_s.insert(vm.id.clone(), self.now_s);
                self.ends.insert((self.state.access.end_time_ms(vm).unwrap() / 1000, vm.id.clone()));
            }
        }
    }

    fn pass_over_queue(&mut self) {
        loop {
            self.play_hosts();
            self.refresh();
            let actions = self.queue.plan_pass(&self.state, &mut self.fleet);
            if actions.is_empty() {
                return;
            }
            actions.into_iter().for_each(|action| self.apply(action));
        }
    }

    fn end_vms_until(&mut self, time_s: i64) {
        while self.ends.first().is_some_and(|(end_s, _)| *end_s <= time_s) {
            let (end_s, id) = self.ends.pop_first().unwrap();
            self.now_s = end_s;
            self.apply(Action::DeleteVm(id.into()));
            self.pass_over_queue();
        }
    }

    /// Returns `None` if the request starts at once, and otherwise its estimate, if it gets one.
    fn arrive(&mut self, request: &TraceRequest) -> Option<Option<i64>> {
        self.end_vms_until(request.arrive_s as i64);
        self.now_s = request.arrive_s as i64;
        self.refresh();
        let vm = to_vm(request);
        let id = vm.id.clone();
        let action = plan_request(&self.state, &mut self.fleet, &PlacementRequest::CreateVms(vec![vm])).unwrap();
        self.apply(action);
        self.pass_over_queue();
        if self.starts_s.contains_key(&id) {
            return None;
        }
        let estimates = QueueProjection::new(&self.state, &mut self.fleet, &self.queue).estimate_starts();
        Some(estimates.of(&id).time.map(|time| time.seconds))
    }
}

pub fn run() -> bool {
    if !trace::is_given("estimates") {
        return false;
    }
    let mut replay = Replay { now_s: 1, ..Replay::default() };
    replay.apply(Action::CreateCloud(CreateCloud {
        cloud: Some(Cloud { protocol: PROTOCOLS.newest, ..Cloud::default() }),
        tenant: Some(Tenant { id: OWNER.into(), name: OWNER.into(), ..Tenant::default() }.into()),
        user: Some(User { id: OWNER.into(), operator: true, ..User::default() }.into()),
    }));
    trace::hosts("hosts-small").into_iter().for_each(|host| replay.state.import(to_host(host).into()));
    let requests = trace::requests("timed");
    let queued: Vec<_> = requests.iter().filter_map(|request| Some((request, replay.arrive(request)?))).collect();
    replay.end_vms_until(i64::MAX);

    println!("Estimated starts on timed.csv: {} of {} requests had to wait", queued.len(), requests.len());
    let mut kept_in_all = 0;
    for spot in [false, true] {
        let mut ratios = Vec::new();
        let mut without_estimate = 0;
        for (request, promised_s) in queued.iter().filter(|(request, _)| request.spot == spot) {
            let wait_s = |time_s: i64| (time_s - request.arrive_s as i64).max(1) as f64;
            match promised_s {
                Some(promised_s) => {
                    let start_s = replay.starts_s.get(&VmId::from(&request.name));
                    ratios.push(wait_s(*promised_s) / wait_s(*start_s.expect("every request starts in the end")))
                }
                None => without_estimate += 1,
            }
        }
        ratios.sort_by(f64::total_cmp);
        let kept = ratios.iter().filter(|ratio| **ratio >= 1.0).count();
        kept_in_all += kept;
        println!(
            "  {}: {kept} of {} started in time, and {without_estimate} more got no estimate; the median estimate was {:.2} times the wait",
            if spot { "spot" } else { "on-demand" },
            ratios.len(),
            ratios[ratios.len() / 2]
        );
    }
    // A request that got no estimate counts as a miss.
    let percent = 100.0 * kept_in_all as f64 / queued.len() as f64;
    report_target(
        &format!("started in time: {percent:.1}%"),
        &format!("at least {TARGET_PERCENT}%"),
        percent >= TARGET_PERCENT,
    )
}
