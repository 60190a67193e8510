//! Placement around VMs that are being suspended, and jobs that fail to resume.

use gpucloud_api::link::suspend_report::Progress;
use gpucloud_api::link::vm_report::Phase;
use gpucloud_api::link::{JobOrder, SavedMemory, SuspendReport, VmReport};
use gpucloud_api::v1::GpuRequest;
use gpucloud_api::v1::vm::{OnPreempt, State as VmState};
use gpucloud_common::Rejection;
use gpucloud_state::proto::command::Action;
use gpucloud_state::{Job, JobNode, Vm, VmSpec};

use super::MACHINE_KIND;
use super::placement::{UNLIMITED_TENANT, World, new_vm};
use crate::placement::PlacementRequest;

/// Only one host has an L4, and it has six vCPUs.
fn vm_with_one_l4(name: &str, vcpus: u32, spot: bool) -> Vm {
    let gpu = Some(GpuRequest { count: 1, models: vec!["l4".into()], ..GpuRequest::default() });
    let on_preempt = if spot { OnPreempt::Suspend } else { OnPreempt::default() }.into();
    let spec = VmSpec { gpu, spot, on_preempt, vcpus: Some(vcpus), memory_mib: Some(1024), ..VmSpec::default() };
    new_vm(name, UNLIMITED_TENANT, spec, false)
}

impl World {
    fn vm(&self, name: &str) -> Vm {
        self.state.compute.vms.require(name).unwrap().clone()
    }

    fn create_vm(&mut self, vm: Vm) -> Result<(), Rejection> {
        self.request(PlacementRequest::CreateVms(vec![vm]))
    }

    fn report_running(&mut self, name: &str, progress: Progress) {
        let vm = self.vm(name);
        let attempt = vm.suspension().map_or(0, |suspension| suspension.attempt);
        let suspend = Some(SuspendReport { attempt, progress: progress.into(), ..SuspendReport::default() });
        self.send_report(&vm, VmReport { phase: Phase::Running.into(), suspend, ..VmReport::default() });
    }

    fn report_end_with_saved_memory(&mut self, name: &str, phase: Phase) {
        let saved = Some(SavedMemory { size_mib: 100, machine_kind: MACHINE_KIND.into(), gpu_model: "l4".into() });
        self.send_report(&self.vm(name), VmReport { phase: phase.into(), saved, ..VmReport::default() });
        self.pass_over_queue();
    }
}

#[test]
fn no_vm_waits_for_a_save_that_has_no_deadline() {
    for spot in [false, true] {
        let mut world = World::new();
        world.create_vm(vm_with_one_l4("saving", 4, spot)).unwrap();
        world.report_running("saving", Progress::None);
        world.apply(Action::SuspendVm("saving".into()));
        world.report_running("saving", Progress::GpusReleased);
        assert!(world.vm("saving").gpus().is_empty());

        // The next VM needs the vCPUs too. It is refused, unless the save can be given a notice.
        assert_eq!(world.create_vm(vm_with_one_l4("next", 4, false)).is_ok(), spot);
        assert_eq!(world.vm("saving").state, if spot { VmState::Preempting } else { VmState::Suspending });
        world.report_end_with_saved_memory("saving", Phase::Stopped);
        assert!(world.vm("saving").saved.is_some());
    }
}

#[test]
fn a_job_gives_its_saved_memory_up_only_after_three_failed_resumes_in_a_row() {
    let mut world = World::new();
    let mut node = vm_with_one_l4("node", 1, true);
    node.job = Some(JobNode { job_id: "job".into(), ..JobNode::default() });
    let job = Job {
        id: "job".into(),
        name: "job".into(),
        tenant_id: UNLIMITED_TENANT.into(),
        vm_ids: vec![node.id.clone()],
        order: JobOrder { run: 1, ..JobOrder::default() },
        ..Job::default()
    };
    world.request(PlacementRequest::CreateJob(job.into(), vec![node])).unwrap();
    for (failures, keeps_memory) in [(2, true), (2, true), (3, false)] {
        world.report_running("node", Progress::None);
        world.apply(Action::PreemptVm("node".into()));
        world.report_end_with_saved_memory("node", Phase::Stopped);
        for _ in 0..failures {
            world.report_end_with_saved_memory("node", Phase::Failed);
        }
        let node = world.vm("node");
        let run = world.state.compute.jobs.require("job").unwrap().order.run;
        assert_eq!((node.state, node.saved.is_some(), run == 1), (VmState::Starting, keeps_memory, keeps_memory));
    }
}
