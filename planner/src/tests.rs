//! Decisions and their application together, over any sequence of requests.

use std::collections::BTreeSet;

use gpucloud_api::link::vm_report::Phase;
use gpucloud_api::link::{HostGpu, Inventory, JobOrder, StorageReport, VmReport};
use gpucloud_api::v1::amounts::OfModel;
use gpucloud_api::v1::job::State as JobState;
use gpucloud_api::v1::vm::{OnPreempt, State as VmState};
use gpucloud_api::v1::{
    Amounts, GpuModel, GpuRequest, PowerSettings, QuotaChange, SetCircuitRequest, Sizes, UpdateHostRequest,
};
use gpucloud_common::RejectionKind;
use gpucloud_common::node::PROTOCOLS;
use gpucloud_common::period::DAY_MS;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::vm::Claim;
use gpucloud_state::store::*;
use gpucloud_state::{DEFAULT_POOL, State};
use proptest::prelude::*;

use crate::expiry;
use crate::placement::fleet::Fleet;
use crate::placement::host_view::Presence;
use crate::placement::queue::Line;
use crate::placement::{Wish, decide};

const HOSTS: [(&str, &str); 3] = [("a", "t4"), ("b", "t4"), ("c", "l4")];
const CIRCUIT_WATTS: u32 = 500;
const GPU_WATTS: u32 = 100;

#[derive(Debug, Clone)]
enum Step {
    Create {
        gpus: u32,
        count: usize,
        tenant: bool,
        spot: bool,
        queue: bool,
        job: bool,
    },
    Stop(usize),
    Start(usize),
    Delete(usize),
    /// The hosts report that all that was told to leave has gone, and that all disks have arrived.
    Report,
}

fn any_step() -> impl Strategy<Value = Step> {
    let create = (0..5u32, 1..3usize, any::<[bool; 4]>());
    prop_oneof![
        4 => create.prop_map(|(gpus, count, [tenant, spot, queue, job])| Step::Create { gpus, count, tenant, spot, queue, job }),
        1 => (0..20usize).prop_map(Step::Stop),
        1 => (0..20usize).prop_map(Step::Start),
        1 => (0..20usize).prop_map(Step::Delete),
        2 => Just(Step::Report),
    ]
}

/// Applies a command, and returns its code and its rows of history. A state that was loaded from a snapshot just before must
/// come to the very same as this one, which has replayed all commands.
pub(super) fn apply_beside_a_snapshot(
    state: &mut State,
    command: Command,
) -> (Result<(), RejectionKind>, Vec<HistoryRow>) {
    let mut loaded = State::default();
    state.export().for_each(|record| loaded.import(record));
    let outcome = state.apply(command.clone());
    assert_eq!(loaded.apply(command), outcome);
    assert_eq!(Vec::from_iter(loaded.export()), Vec::from_iter(state.export()));
    let rows = state.take_history();
    assert_eq!(loaded.take_history(), rows);
    (outcome.into_result().map(drop).map_err(|rejection| rejection.kind), rows)
}

/// With four GPUs.
pub(super) fn host(id: &str, model: &str) -> Host {
    let gpu =
        |n: u32| HostGpu { address: n.to_string(), unit: n.to_string(), model: model.into(), ..HostGpu::default() };
    let inventory = Inventory {
        name: id.into(),
        gpus: (0..4).map(gpu).collect(),
        models: vec![GpuModel { name: model.into(), tdp_watts: GPU_WATTS, ..GpuModel::default() }],
        capacity: Some(Sizes { vcpus: 6, memory_mib: 1 << 20, disk_mib: 1 << 20 }),
        images: vec!["base".into()],
        ..Inventory::default()
    };
    Host { id: id.into(), pool: DEFAULT_POOL.into(), inventory: Some(inventory), ..Host::default() }
}

#[derive(Default)]
struct World {
    state: State,
    fleet: Fleet,
    line: Line,
    now_ms: i64,
}

impl World {
    /// The hosts a and b share a circuit, and the tenant x has quotas.
    fn new() -> Self {
        let mut world = Self::default();
        let (tenant, user) = (
            |id: &str| Tenant { id: id.into(), name: id.into(), ..Tenant::default() },
            User { id: "u".into(), operator: true, ..User::default() },
        );
        _ = world.apply(Action::Found(Found {
            cloud: Some(Cloud { protocol: PROTOCOLS.newest, ..Cloud::default() }),
            tenant: Some(tenant("x")),
            user: Some(user),
        }));
        _ = world.apply(Action::CreateTenant(tenant("y")));
        _ = world.apply(Action::SetCircuit(SetCircuitRequest { name: "one".into(), limit_watts: CIRCUIT_WATTS }));
        for (id, model) in HOSTS {
            world.state.import(Record { object: Some(record::Object::Host(host(id, model))) });
            let circuit = (model == "t4").then(|| "one".to_owned());
            let power = Some(PowerSettings {
                base_watts: Some(0),
                idle_gpu_watts: Some(0),
                circuit,
                ..PowerSettings::default()
            });
            _ = world.apply(Action::ConfigureHost(UpdateHostRequest {
                host: id.into(),
                power,
                ..UpdateHostRequest::default()
            }));
        }
        let models = vec![OfModel { model: "l4".into(), gpus: Some(2) }];
        let set = Some(Amounts { gpus: Some(5), models, spot_gpus: Some(3), disk_mib: Some(20_000) });
        let change = Some(QuotaChange { set, ..QuotaChange::default() });
        _ = world.apply(Action::SetQuota(SetQuota { tenant_id: "x".into(), user_id: String::new(), change }));
        world
    }

    fn apply(&mut self, action: Action) -> Result<(), RejectionKind> {
        self.now_ms += 1000;
        let request = Some(RequestKey { id: self.now_ms.to_string(), tenant_id: "x".into(), ..RequestKey::default() });
        let command = Command { time_ms: self.now_ms, request, action: Some(action), ..Command::default() };
        apply_beside_a_snapshot(&mut self.state, command).0
    }

    fn refresh(&mut self) {
        self.fleet.refresh(&self.state, BTreeSet::new(), |_| Presence::Linked, self.now_ms);
    }

    fn wish(&mut self, wish: Wish) {
        self.refresh();
        if let Ok(action) = decide(&self.state, &mut self.fleet, &wish) {
            assert_eq!(self.apply(action), Ok(()), "the state rejects what the scheduler decided");
        }
    }

    fn take(&mut self, step: Step) {
        let pick = |n: usize| self.state.compute.vms.all().nth(n).map(|vm| vm.id.clone()).unwrap_or_default();
        match step {
            Step::Create { gpus, count, tenant, spot, queue, job } => {
                let gpu = Some(GpuRequest { count: gpus, ..GpuRequest::default() });
                let on_preempt = if job { OnPreempt::Stop } else { OnPreempt::Requeue }.into();
                let job_id = if job { format!("job-{}", self.now_ms) } else { String::new() };
                let spec = Some(VmSpec { gpu, spot, on_preempt, ..VmSpec::default() });
                let vm = |n| {
                    let (id, tenant_id) = (format!("{}-{n}", self.now_ms), if tenant { "x" } else { "y" }.into());
                    Vm {
                        name: id.clone(),
                        id,
                        tenant_id,
                        owner_id: "u".into(),
                        spec: spec.clone(),
                        queue_time_ms: (queue || job).into(),
                        job_id: job_id.clone(),
                        ..Vm::default()
                    }
                };
                let vms: Vec<_> = (0..count).map(vm).collect();
                let (vm_ids, tenant_id) = (vms.iter().map(|vm| vm.id.clone()).collect(), vms[0].tenant_id.clone());
                let order = Some(JobOrder { run: 1, ..JobOrder::default() });
                let run = Job { id: job_id.clone(), name: job_id, tenant_id, vm_ids, order, ..Job::default() };
                self.wish(if job { Wish::Run(run.into(), vms) } else { Wish::Create(vms) });
            }
            Step::Stop(n) => _ = self.apply(Action::StopVm(StopVm { id: pick(n), force: false })),
            Step::Start(n) => {
                self.wish(Wish::Start { id: (&pick(n)).into(), queue: true, for_files: false, accepted_prices: None })
            }
            Step::Delete(n) => _ = self.apply(Action::DeleteVm(pick(n))),
            Step::Report => {
                for vm in self.state.compute.vms.all().filter(|vm| vm.is_leaving()).cloned().collect::<Vec<_>>() {
                    let phase = if vm.state() == VmState::Deleting { Phase::Deleted } else { Phase::Stopped }.into();
                    let reports = vec![VmReport { id: vm.id, run: vm.run, phase, ..VmReport::default() }];
                    _ = self.apply(Action::ReportVms(ReportVms { host_id: vm.host_id, reports, heard: Vec::new() }));
                }
                for task in self.state.storage.tasks.all().cloned().collect::<Vec<_>>() {
                    let (id, step) = (task.order().id.clone(), task.order().step);
                    let report = Some(StorageReport { id, step, has_ended: true, ..StorageReport::default() });
                    _ = self.apply(Action::ReportStorage(ReportStorage { host_id: task.host_id, report }));
                }
            }
        }
        self.refresh();
        for action in self.line.serve(&self.state, &mut self.fleet) {
            _ = self.apply(action);
        }
    }

    fn check(&self) {
        for job in self.state.compute.jobs.all() {
            let held = self.state.nodes_of(job).filter(|vm| vm.claim() == Claim::Held).count();
            let is_going_down = job.is_decided() || job.is_retrying;
            assert!(is_going_down || [0, job.vm_ids.len()].contains(&held), "a job runs on some of its nodes");
        }
        let sum = |counts: &dyn Fn(&Vm) -> bool| {
            self.state.compute.vms.all().filter(|vm| counts(vm)).map(|vm| vm.gpus.len()).sum::<usize>()
        };
        let of_x = |spot: bool, host: Option<&str>| {
            sum(&|vm| vm.tenant_id == "x" && vm.spec().spot == spot && host.is_none_or(|id| vm.host_id == id))
        };
        assert!(of_x(false, None) <= 5 && of_x(false, Some("c")) <= 2 && of_x(true, None) <= 3, "a quota is exceeded");
        assert!(
            self.state
                .compute
                .vms
                .in_scope("x", "")
                .filter(|vm| !vm.host_id.is_empty())
                .map(|vm| vm.sizes().disk_mib)
                .sum::<u32>()
                <= 20_000
        );
        assert!(
            sum(&|vm| vm.host_id != "c" && vm.claim() == Claim::Held) as u32 * GPU_WATTS <= CIRCUIT_WATTS,
            "the circuit is overdrawn"
        );
        for vm in self.state.compute.vms.all() {
            assert!(vm.spec().spot || vm.state() != VmState::Preempting, "an on-demand VM is evicted");
            assert!(
                vm.claim() != Claim::Reserved
                    || self.state.compute.vms.all().any(|other| other.is_leaving()
                        || other.is_waiting()
                        || self.state.awaited_by(other).is_some()),
                "{vm:?} is stuck"
            );
        }
        let mut copy = State::default();
        self.state.export().for_each(|record| copy.import(record));
        assert!(
            copy.export().eq(self.state.export())
                && copy.share_used("x", "u", self.now_ms) == self.state.share_used("x", "u", self.now_ms)
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]
    #[test]
    fn quotas_and_power_budgets_hold_and_every_decision_is_accepted(steps in proptest::collection::vec(any_step(), 1..40)) {
        let mut world = World::new();
        for step in steps {
            world.take(step);
            world.check();
        }
    }
}

#[test]
fn a_jobs_nodes_run_again_together_on_their_own_disks_and_go_after_seven_days() {
    let mut world = World::new();
    world.take(Step::Create { gpus: 4, count: 2, tenant: false, spot: true, queue: true, job: true });
    let job = |world: &World| world.state.compute.jobs.all().next().unwrap().clone();
    let nodes = |world: &World| Vec::from_iter(world.state.nodes_of(&job(world)).cloned());
    let report = |world: &mut World, rank: usize, exit_code| {
        let Vm { id, run, host_id, .. } = nodes(world).remove(rank);
        let reports = vec![VmReport { id, run, phase: Phase::Running.into(), exit_code, ..VmReport::default() }];
        _ = world.apply(Action::ReportVms(ReportVms { host_id, reports, heard: Vec::new() }));
    };
    let first = nodes(&world);
    _ = world.apply(Action::PreemptVm(first[0].id.clone()));
    // For want of its peer.
    report(&mut world, 1, Some(1));
    assert!(nodes(&world).iter().all(|vm| vm.state() == VmState::Preempting) && !job(&world).is_decided());
    world.take(Step::Report);
    for (before, now) in first.iter().zip(nodes(&world)) {
        assert_eq!((now.state(), &now.host_id, now.run, now.exit_code), (VmState::Starting, &before.host_id, 2, None));
    }

    report(&mut world, 0, Some(0));
    assert!(!job(&world).is_decided());
    report(&mut world, 1, Some(3));
    assert_eq!((job(&world).outcome(), job(&world).exit_code, job(&world).end_time_ms), (JobState::Failed, Some(3), 0));
    world.take(Step::Report);
    let week_later = job(&world).end_time_ms + 7 * 86_400_000;
    assert!(nodes(&world).iter().all(|vm| vm.has_disk() && vm.gpus.is_empty() && vm.spec().gpu().count == 0));
    assert_eq!(expiry::due(&world.state, week_later - DAY_MS - 1), []);
    // The warning comes a day late, as after an outage, and postpones the deletion.
    world.now_ms = week_later;
    let warning = Action::AnnounceDeletion(job(&world).id);
    assert_eq!(expiry::due(&world.state, week_later), std::slice::from_ref(&warning));
    _ = world.apply(warning);
    assert_eq!(expiry::due(&world.state, world.now_ms + DAY_MS - 1), []);
    expiry::due(&world.state, world.now_ms + DAY_MS)
        .into_iter()
        .for_each(|action| assert_eq!(world.apply(action), Ok(())));
    world.take(Step::Report);
    assert_eq!((world.state.compute.jobs.all().count(), world.state.compute.vms.all().count()), (0, 0));
}
