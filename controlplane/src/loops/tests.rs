//! Decisions and their application together, over any sequence of requests.

use std::collections::BTreeSet;

use gpucloud_api::link::vm_report::Phase;
use gpucloud_api::link::{HostGpu, Inventory, StorageReport, VmReport};
use gpucloud_api::v1::amounts::OfModel;
use gpucloud_api::v1::vm::{OnPreempt, State as VmState};
use gpucloud_api::v1::{
    Amounts, GpuModel, GpuRequest, PowerSettings, QuotaChange, SetCircuitRequest, Sizes, UpdateHostRequest,
};
use gpucloud_raft::StateMachine;
use proptest::prelude::*;
use tonic::Code;

use super::fleet::Fleet;
use super::placement::{Wish, decide};
use super::queue::Line;
use crate::links::Presence;
use crate::state::State;
use crate::state::store::command::Action;
use crate::state::store::vm::Claim;
use crate::state::store::*;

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
    },
    Stop(usize),
    Start(usize),
    Delete(usize),
    /// The hosts report that all that was told to leave has gone, and that all disks have arrived.
    Report,
}

fn any_step() -> impl Strategy<Value = Step> {
    let create = (0..5u32, 1..3usize, any::<[bool; 3]>());
    prop_oneof![
        4 => create.prop_map(|(gpus, count, [tenant, spot, queue])| Step::Create { gpus, count, tenant, spot, queue }),
        1 => (0..20usize).prop_map(Step::Stop),
        1 => (0..20usize).prop_map(Step::Start),
        1 => (0..20usize).prop_map(Step::Delete),
        2 => Just(Step::Report),
    ]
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
        world.apply(Action::Found(Found { tenant: Some(tenant("x")), user: Some(user), ..Found::default() }));
        world.apply(Action::CreateTenant(tenant("y")));
        world.apply(Action::SetCircuit(SetCircuitRequest { name: "one".into(), limit_watts: CIRCUIT_WATTS }));
        for (id, model) in HOSTS {
            let gpu = |n: u32| HostGpu {
                address: n.to_string(),
                unit: n.to_string(),
                model: model.into(),
                ..HostGpu::default()
            };
            let inventory = Inventory {
                name: id.into(),
                gpus: (0..4).map(gpu).collect(),
                models: vec![GpuModel { name: model.into(), tdp_watts: GPU_WATTS, ..GpuModel::default() }],
                capacity: Some(Sizes { vcpus: 6, memory_mib: 1 << 20, disk_mib: 1 << 20 }),
                images: vec![String::new()],
                ..Inventory::default()
            };
            world.apply(Action::RegisterHost(Host { id: id.into(), inventory: Some(inventory), ..Host::default() }));
            let circuit = (model == "t4").then(|| "one".to_owned());
            let power = Some(PowerSettings {
                base_watts: Some(0),
                idle_gpu_watts: Some(0),
                circuit,
                ..PowerSettings::default()
            });
            world.apply(Action::ConfigureHost(UpdateHostRequest {
                host: id.into(),
                power,
                ..UpdateHostRequest::default()
            }));
        }
        let models = vec![OfModel { model: "l4".into(), gpus: Some(2) }];
        let set = Some(Amounts { gpus: Some(5), models, spot_gpus: Some(3), disk_mib: Some(20_000) });
        let change = Some(QuotaChange { set, ..QuotaChange::default() });
        world.apply(Action::SetQuota(SetQuota { tenant_id: "x".into(), user_id: String::new(), change }));
        world
    }

    fn apply(&mut self, action: Action) -> Code {
        self.now_ms += 1000;
        self.state.apply(Command { time_ms: self.now_ms, request: None, action: Some(action) }).code.into()
    }

    fn refresh(&mut self) {
        self.fleet.refresh_with(&self.state, BTreeSet::new(), |_| Presence::Linked, self.now_ms);
    }

    fn wish(&mut self, wish: Wish) {
        self.refresh();
        if let Ok(action) = decide(&self.state, &mut self.fleet, &wish) {
            assert_eq!(self.apply(action), Code::Ok, "the state rejects what the scheduler decided");
        }
    }

    fn take(&mut self, step: Step) {
        let pick = |n: usize| self.state.vms.all().nth(n).map(|vm| vm.id.clone()).unwrap_or_default();
        match step {
            Step::Create { gpus, count, tenant, spot, queue } => {
                let (gpu, on_preempt) =
                    (Some(GpuRequest { count: gpus, ..GpuRequest::default() }), OnPreempt::Requeue.into());
                let spec = Some(VmSpec { gpu, spot, on_preempt, ..VmSpec::default() });
                let vm = |n| {
                    let (id, tenant_id) = (format!("{}-{n}", self.now_ms), if tenant { "x" } else { "y" }.into());
                    Vm {
                        name: id.clone(),
                        id,
                        tenant_id,
                        owner_id: "u".into(),
                        spec: spec.clone(),
                        queue_time_ms: queue.into(),
                        ..Vm::default()
                    }
                };
                self.wish(Wish::Create((0..count).map(vm).collect()));
            }
            Step::Stop(n) => drop(self.apply(Action::StopVm(StopVm { id: pick(n), force: false }))),
            Step::Start(n) => self.wish(Wish::Start { id: (&pick(n)).into(), queue: true }),
            Step::Delete(n) => drop(self.apply(Action::DeleteVm(pick(n)))),
            Step::Report => {
                for vm in self.state.vms.all().filter(|vm| vm.is_leaving()).cloned().collect::<Vec<_>>() {
                    let phase = if vm.state() == VmState::Deleting { Phase::Deleted } else { Phase::Stopped }.into();
                    let reports = vec![VmReport { id: vm.id, run: vm.run, phase, ..VmReport::default() }];
                    self.apply(Action::ReportVms(ReportVms { host_id: vm.host_id, reports }));
                }
                for task in self.state.tasks.all().cloned().collect::<Vec<_>>() {
                    let (id, step) = (task.order().id.clone(), task.order().step);
                    let report = Some(StorageReport { id, step, has_ended: true, ..StorageReport::default() });
                    self.apply(Action::ReportStorage(ReportStorage { host_id: task.host_id, report }));
                }
            }
        }
        self.refresh();
        for action in self.line.serve(&self.state, &mut self.fleet) {
            self.apply(action);
        }
    }

    fn check(&self) {
        let sum = |counts: &dyn Fn(&Vm) -> bool| {
            self.state.vms.all().filter(|vm| counts(vm)).map(|vm| vm.gpus.len()).sum::<usize>()
        };
        let of_x = |spot: bool, host: Option<&str>| {
            sum(&|vm| vm.tenant_id == "x" && vm.spec().spot == spot && host.is_none_or(|id| vm.host_id == id))
        };
        assert!(of_x(false, None) <= 5 && of_x(false, Some("c")) <= 2 && of_x(true, None) <= 3, "a quota is exceeded");
        assert!(
            self.state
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
        for vm in self.state.vms.all() {
            assert!(vm.spec().spot || vm.state() != VmState::Preempting, "an on-demand VM is evicted");
            assert!(
                vm.claim() != Claim::Reserved
                    || self.state.vms.all().any(|other| other.is_leaving()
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
