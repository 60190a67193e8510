//! Reservations, arrays and jobs that wait for others, over any sequence of requests, endings and failovers.

use std::collections::BTreeSet;

use gpucloud_api::link::vm_report::Phase;
use gpucloud_api::link::{JobOrder, VmReport};
use gpucloud_api::v1::job::State as JobState;
use gpucloud_api::v1::job_dependency::Condition;
use gpucloud_api::v1::{GpuRequest, Sizes, Timeouts};
use gpucloud_common::ids::JobId;
use gpucloud_state::proto::command::Action;
use gpucloud_state::proto::{JobArray, JobDependency, Settings};
use gpucloud_state::{DEFAULT_POOL, Host, Job, JobNode, Reservation, Vm, VmSpec};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::placement::{World, new_vm};
use super::{create_cloud, inventory_with_four_gpus, restored_from_snapshot, tenant};
use crate::expiry::actions_due_at;
use crate::placement::PlacementRequest;

const TENANTS: [&str; 2] = ["x", "y"];
const NOTICE_S: u32 = 60;
const TICK_MS: i64 = 20_000;

#[derive(Debug, Clone)]
struct Shape {
    tenant: &'static str,
    gpus: u32,
    vcpus: Option<u32>,
    spot: bool,
    max_duration_s: Option<u32>,
}

#[derive(Debug, Clone)]
enum Step {
    CreateVm(Shape),
    CreateJob {
        shape: Shape,
        after: Vec<(Index, Condition)>,
        tasks: u32,
        limit: u32,
        retries: u32,
    },
    Reserve {
        tenant: &'static str,
        gpus: u32,
        in_s: i64,
        for_s: i64,
    },
    /// A running VM's command exits with this code, or the VM powers off.
    End(Index, i32),
    Cancel(Index),
    Rerun(Index),
    DeleteJob(Index),
    Wait {
        ticks: u32,
    },
    FailOver,
}

fn any_shape() -> impl Strategy<Value = Shape> {
    let vcpus = proptest::option::weighted(0.3, 1..9u32);
    (select(&TENANTS[..]), 0..4u32, vcpus, proptest::bool::weighted(0.25), proptest::option::of(60..900u32))
        .prop_map(|(tenant, gpus, vcpus, spot, max_duration_s)| Shape { tenant, gpus, vcpus, spot, max_duration_s })
}

fn any_step() -> impl Strategy<Value = Step> {
    let conditions = select(&[Condition::Success, Condition::Failure, Condition::Any][..]);
    let after = proptest::collection::vec((any::<Index>(), conditions), 0..3);
    let job = (any_shape(), after, select(&[0, 0, 4][..]), 0..3u32, 0..2u32);
    let reservation = (select(&TENANTS[..]), 1..5u32, 0..400i64, 30..400i64);
    prop_oneof![
        3 => any_shape().prop_map(Step::CreateVm),
        4 => job.prop_map(|(shape, after, tasks, limit, retries)| Step::CreateJob { shape, after, tasks, limit, retries }),
        3 => reservation.prop_map(|(tenant, gpus, in_s, for_s)| Step::Reserve { tenant, gpus, in_s, for_s }),
        6 => (any::<Index>(), 0..2).prop_map(|(vm, code)| Step::End(vm, code)),
        1 => any::<Index>().prop_map(Step::Cancel),
        2 => any::<Index>().prop_map(Step::Rerun),
        1 => any::<Index>().prop_map(Step::DeleteJob),
        3 => (1..6u32).prop_map(|ticks| Step::Wait { ticks }),
        1 => Just(Step::FailOver),
    ]
}

fn gpus(count: u32) -> GpuRequest {
    GpuRequest { count, ..GpuRequest::default() }
}

impl Shape {
    fn to_vm(&self, name: &str, queue: bool) -> Vm {
        let timeouts = Some(Timeouts { max_duration_s: self.max_duration_s, idle_timeout_s: None });
        let spec =
            VmSpec { gpu: Some(gpus(self.gpus)), vcpus: self.vcpus, spot: self.spot, timeouts, ..VmSpec::default() };
        new_vm(name, self.tenant, spec, queue)
    }
}

/// Two hosts with four GPUs and two vCPUs for each. On the host `bridged`, NVLink joins the GPUs in pairs.
fn new_world() -> World {
    let mut world = World::default();
    world.apply(create_cloud(TENANTS[0]));
    world.apply(Action::CreateTenant(tenant(TENANTS[1])));
    world.apply(Action::Configure(Settings {
        spot_notice_s: NOTICE_S,
        spot_min_runtime_s: 300,
        ..Settings::default()
    }));
    for name in ["bridged", "plain"] {
        let mut inventory = inventory_with_four_gpus(name, "t4");
        inventory.capacity = Some(Sizes { vcpus: 9, memory_mib: 1 << 20, disk_mib: 1 << 24 });
        inventory.share_per_gpu = Some(Sizes { vcpus: 2, memory_mib: 1024, disk_mib: 0 });
        for (index, gpu) in inventory.gpus.iter_mut().enumerate() {
            gpu.nvlink = if name == "bridged" { (index / 2).to_string() } else { String::new() };
        }
        world
            .state
            .import(Host { id: name.into(), pool_name: DEFAULT_POOL.into(), inventory, ..Host::default() }.into());
    }
    world
}

impl World {
    fn pick_job(&self, index: Index) -> Option<String> {
        let jobs: Vec<_> = self.state.compute.jobs.all().collect();
        if jobs.is_empty() { None } else { Some(index.get(&jobs).id.to_string()) }
    }

    fn create_waiting_job(
        &mut self,
        shape: &Shape,
        after: Vec<JobDependency>,
        array: Option<JobArray>,
        retries: u32,
    ) -> JobId {
        let name = format!("job-{}", self.now_ms);
        let id = JobId::from(&name);
        let template =
            Vm { job: Some(JobNode { job_id: id.clone(), ..JobNode::default() }), ..shape.to_vm(&name, true) };
        let job = Job {
            id: id.clone(),
            name,
            tenant_id: shape.tenant.into(),
            order: JobOrder { run: 1, ..JobOrder::default() },
            template: Some(template.clone().into()),
            node_count: 1,
            is_waiting: true,
            after,
            array,
            retries,
            ..Job::default()
        };
        self.request(PlacementRequest::CreateJob(job.into(), vec![template])).ok();
        id
    }

    fn end_vm(&mut self, vm: &Vm, exit_code: i32) {
        let phase = if vm.job.is_some() { Phase::Running } else { Phase::Stopped };
        self.send_report(vm, VmReport { phase: phase.into(), exit_code: Some(exit_code), ..VmReport::default() });
    }

    fn running_vms(&self) -> Vec<Vm> {
        self.state.compute.vms.all().filter(|vm| vm.holds_placement() && !vm.is_leaving()).cloned().collect()
    }

    fn take_pipeline_step(&mut self, step: Step) {
        let name = format!("n{}", self.now_ms);
        let on_job = |world: &mut Self, index, action: fn(String) -> Action| {
            if let Some(id) = world.pick_job(index) {
                world.try_apply(action(id)).ok();
            }
        };
        match step {
            Step::CreateVm(shape) => drop(self.request(PlacementRequest::CreateVms(vec![shape.to_vm(&name, true)]))),
            Step::CreateJob { shape, after, tasks, limit, retries } => {
                let dependency = |(index, condition): (Index, Condition)| {
                    Some(JobDependency {
                        job_id: self.pick_job(index)?,
                        condition: condition.into(),
                        ..Default::default()
                    })
                };
                let after = after.into_iter().filter_map(dependency).collect();
                let array = if tasks > 0 {
                    Some(JobArray { indexes: (0..tasks).collect(), limit, ..JobArray::default() })
                } else {
                    None
                };
                self.create_waiting_job(&shape, after, array, retries);
            }
            Step::Reserve { tenant, gpus: count, in_s, for_s } => {
                let from_ms = self.now_ms + in_s * 1000;
                let until_ms = from_ms + for_s * 1000;
                let id = name.as_str().into();
                let wanted = Reservation {
                    id,
                    name,
                    tenant_id: tenant.into(),
                    gpu: gpus(count),
                    from_ms,
                    until_ms,
                    ..Default::default()
                };
                self.request(PlacementRequest::CreateReservation(wanted.into())).ok();
            }
            Step::End(index, code) => {
                let running = self.running_vms();
                if !running.is_empty() {
                    self.end_vm(index.get(&running), code);
                }
            }
            Step::Cancel(index) => on_job(self, index, Action::CancelJob),
            Step::Rerun(index) => on_job(self, index, Action::RerunJob),
            Step::DeleteJob(index) => on_job(self, index, Action::DeleteJob),
            Step::Wait { .. } => self.now_ms += TICK_MS,
            Step::FailOver => self.fail_over(),
        }
    }

    /// Does what the leader and the hosts do by themselves.
    fn let_cloud_work(&mut self) {
        self.report_departures_and_arrivals();
        self.pass_over_queue();
        for action in actions_due_at(&self.state, self.now_ms) {
            self.try_apply(action).ok();
        }
    }

    /// On a copy of the cloud, each holder asks for the GPUs that it is not using, with the default sizes. It must get
    /// them, without the queue. Returns how many holders asked.
    fn check_reservations(&self) -> usize {
        let state = &self.state;
        let mut checked = 0;
        for reservation in state.compute.reservations.all() {
            // The request itself takes a second.
            if !reservation.is_active_at(self.now_ms) || !reservation.is_active_at(self.now_ms + 1000) {
                continue;
            }
            let on_host = state.compute.vms.on_host(&reservation.host_id);
            let own = on_host.filter(|vm| vm.tenant_id == reservation.tenant_id && !vm.spec.spot && !vm.is_leaving());
            let used = own.flat_map(Vm::gpus).filter(|gpu| reservation.gpus.contains(gpu)).count() as u32;
            let unused = reservation.gpu.count - used;
            if unused == 0 {
                continue;
            }
            let tenant = TENANTS.into_iter().find(|name| reservation.tenant_id == *name).unwrap();
            let probe = Shape { tenant, gpus: unused, vcpus: Some(2 * unused), spot: false, max_duration_s: None };
            let mut copy = World::default();
            copy.state = restored_from_snapshot(state);
            copy.now_ms = self.now_ms;
            let outcome = copy.request(PlacementRequest::CreateVms(vec![probe.to_vm("probe", false)]));
            assert!(outcome.is_ok(), "{reservation:?} is broken at {}: {outcome:?}", self.now_ms);
            checked += 1;
        }
        checked
    }

    /// Returns the jobs that are past their wait, and have not ended.
    fn started_jobs(&self) -> BTreeSet<JobId> {
        let started = self.state.compute.jobs.all().filter(|job| !job.is_waiting && !job.has_outcome());
        started.map(|job| job.id.clone()).collect()
    }

    /// `ended` has the last outcome of every job that has ever ended and has not been run again since.
    fn check_jobs(&self, started_before: &BTreeSet<JobId>, ended: &[(JobId, bool)]) {
        let compute = &self.state.compute;
        for job in self.started_jobs().difference(started_before).filter_map(|id| compute.jobs.get(id)) {
            for dependency in &job.after {
                let earlier = ended.iter().find(|(id, _)| *id == dependency.job_id);
                let is_met = earlier.is_some_and(|(_, has_succeeded)| match dependency.condition() {
                    Condition::Failure => !has_succeeded,
                    Condition::Any => true,
                    _ => *has_succeeded,
                });
                assert!(is_met, "{} has started before {dependency:?}", job.name);
            }
        }
        for job in compute.jobs.all() {
            assert!(!job.is_waiting || !compute.nodes_of(job).any(Vm::has_claim), "a waiting job runs: {job:?}");
            assert!(!job.is_waiting || self.state.describe_wait(job).is_some(), "a job waits for nothing: {job:?}");
            let Some(array) = &job.array else { continue };
            let tasks: Vec<_> = compute
                .jobs
                .all()
                .filter(|task| task.task.as_ref().is_some_and(|task| task.array_id == job.id))
                .collect();
            let running = tasks.iter().filter(|task| compute.nodes_of(task).any(Vm::has_claim)).count() as u32;
            assert!(array.limit == 0 || running <= array.limit, "an array exceeds its limit: {job:?}");
            let open = tasks.iter().filter(|task| !task.has_ended()).count() as u32;
            assert_eq!(open + array.count_ended(), array.created, "an array has miscounted: {job:?}");
            assert!(job.has_ended() == (open == 0) || job.is_waiting, "an array is stuck, or has ended early: {job:?}");
        }
    }

    fn note_endings(&self, ended: &mut Vec<(JobId, bool)>) {
        for job in self.state.compute.jobs.all() {
            ended.retain(|(id, _)| *id != job.id);
            if job.has_ended() {
                ended.push((job.id.clone(), job.has_succeeded()));
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(96))]
    #[test]
    fn no_reservation_is_broken_and_no_job_starts_before_what_it_waits_for(
        steps in proptest::collection::vec(any_step(), 10..45),
    ) {
        let mut world = new_world();
        let mut ended = Vec::new();
        for step in steps {
            let repeats = if let Step::Wait { ticks } = step { ticks } else { 1 };
            for _ in 0..repeats {
                let started_before = world.started_jobs();
                world.take_pipeline_step(step.clone());
                world.note_endings(&mut ended);
                world.let_cloud_work();
                world.note_endings(&mut ended);
                world.check_jobs(&started_before, &ended);
                world.check_reservations();
            }
        }
    }
}

const ONE_GPU: Shape = Shape { tenant: "x", gpus: 1, vcpus: None, spot: false, max_duration_s: None };

#[test]
fn a_vm_that_outlasts_its_reservation_is_stopped_for_the_next() {
    let mut world = new_world();
    world.request(PlacementRequest::CreateVms(vec![Shape { gpus: 4, ..ONE_GPU }.to_vm("other-host", false)])).unwrap();
    world.take_pipeline_step(Step::Reserve { tenant: "x", gpus: 4, in_s: 0, for_s: 200 });
    world.take_pipeline_step(Step::Reserve { tenant: "y", gpus: 4, in_s: 200, for_s: 200 });
    world.request(PlacementRequest::CreateVms(vec![Shape { gpus: 4, ..ONE_GPU }.to_vm("lingers", false)])).unwrap();
    let mut checked = 0;
    for _ in 0..15 {
        world.now_ms += TICK_MS;
        world.let_cloud_work();
        checked += world.check_reservations();
    }
    assert!(checked > 0);
    assert_eq!(world.state.compute.vms.require("lingers").unwrap().reason, "its GPUs are reserved for somebody else");
}

#[test]
fn an_array_retries_a_task_and_a_rerun_takes_only_the_tasks_that_failed() {
    let mut world = new_world();
    let array = JobArray { indexes: vec![1, 2, 10], limit: 2, ..JobArray::default() };
    let id = world.create_waiting_job(&ONE_GPU, Vec::new(), Some(array), 1);
    let run_to_end = |world: &mut World, failing_suffix: &str| {
        let mut runs = Vec::new();
        while !world.state.compute.jobs.require(&id).unwrap().has_ended() {
            world.let_cloud_work();
            for vm in world.running_vms() {
                runs.push(vm.name.rsplit('-').next().unwrap().to_owned());
                world.end_vm(&vm, vm.name.ends_with(failing_suffix).into());
            }
        }
        (runs.join(" "), world.state.compute.jobs.require(&id).unwrap().outcome)
    };
    assert_eq!(run_to_end(&mut world, "-2"), ("1 2 2 10".to_owned(), Some(JobState::Failed)));
    world.apply(Action::RerunJob(id.to_string()));
    assert_eq!(run_to_end(&mut world, "none"), ("2".to_owned(), Some(JobState::Succeeded)));
    assert_eq!(Vec::from_iter(world.state.compute.jobs.tasks_of(&id, 0).map(|task| task.order.run)), [1, 3, 1]);
}
