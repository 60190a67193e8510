//! Applies a host's reports on its VMs. Only such a report ends a VM's hold on its placement.

use gpucloud_api::link::VmReport;
use gpucloud_api::link::vm_report::Phase;
use gpucloud_api::link::vm_report::Vmm;
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_common::ids::VmId;

use crate::compute::suspend::suspension_event;
use crate::convert::non_empty;
use crate::proto::{AuditEvent, ReportVms};
use crate::rules::capacity::placement_matches_spec;
use crate::{Applied, Host, State, Store, Topic, Vm};

const MEMORY_IS_GONE: &str = "its host no longer has its saved memory";
const MAX_FAILED_RESUMES: u32 = 3;

/// What a report changes.
enum Effect {
    UpdateVm(Box<Vm>),
    RemoveVm,
    /// The report is about an orphan, which is part of its host's record.
    UpdateHost(Box<Host>),
}

impl State {
    /// Whether a report would change anything. Other reports stay out of the log.
    pub fn is_changed_by_vm_report(&self, host_id: &str, report: &VmReport) -> bool {
        self.effect_of_report(host_id, report).is_some()
    }

    pub(crate) fn report_vms(&mut self, ReportVms { host_id, reports, heard }: ReportVms) -> Applied {
        self.count_contact(&host_id, &heard);
        for report in reports {
            match self.effect_of_report(&host_id, &report) {
                Some(Effect::UpdateVm(vm)) => self.put_reported_vm(&host_id, *vm, &report),
                Some(Effect::UpdateHost(host)) => self.put_host(*host),
                Some(Effect::RemoveVm) => self.remove_vm(&report.id.into()),
                None => {}
            }
        }
        self.start_reserved_vms(&host_id);
        Ok(host_id)
    }

    fn put_reported_vm(&mut self, host_id: &str, vm: Vm, report: &VmReport) {
        let Some(old) = self.compute.vms.get(&vm.id) else { return };
        let was_leaving = old.is_leaving();
        let volume_outcomes: Vec<_> = old.awaited_outcomes(&report.volumes).cloned().collect();
        let event = suspension_event(old, &vm, report);
        if is_hosts_fault(old, report) {
            self.fleet.count_fault(host_id);
        }
        if let Some(event) = event {
            self.record_event(event);
        }
        if vm.state == VmState::Failed {
            self.record_event(AuditEvent::on(&vm.owned(), "fail").with_detail(&vm.reason));
        }
        if report.interrupted && vm.spec.spot && !was_leaving {
            self.record_event(AuditEvent::on(&vm.owned(), "interrupt").with_detail(&vm.reason));
        }
        for outcome in volume_outcomes {
            if !outcome.error.is_empty()
                && let Some(volume) = self.storage.stores.get(&outcome.id)
            {
                self.put_store(Store { error: Some(outcome.error), ..volume.clone() });
            }
        }
        if vm.is_unplaced() {
            self.changes.push(Topic::Unplaced);
        }
        self.put_vm(vm);
    }

    fn effect_of_report(&self, host_id: &str, report: &VmReport) -> Option<Effect> {
        let host = self.fleet.hosts.get(&host_id.into())?;
        if let Some(changed) = host.with_orphan_report(report) {
            return Some(Effect::UpdateHost(Box::new(changed)));
        }
        let old = self.compute.vms.get(&VmId::from(&report.id))?;
        if !old.is_on(host_id) || old.latest_run.number != report.run {
            return None;
        }
        let mut vm = self.with_reported_facts(old, report);
        let new = match (old.state, report.phase()) {
            (VmState::Deleting, Phase::Deleted) => return Some(Effect::RemoveVm),
            (VmState::Starting, Phase::Starting) => {
                let reason = if report.driver_error.is_empty() { &report.reason } else { &report.driver_error };
                vm.update_run(|run| run.driver_error = non_empty(report.driver_error.clone()));
                vm.with_state(VmState::Starting, reason)
            }
            (VmState::Starting | VmState::Running, Phase::Running) => {
                vm.update_run(|run| {
                    run.warning = non_empty(report.warning.clone());
                    run.lan_address = non_empty(report.lan_address.clone());
                    run.unmanaged = report.unmanaged;
                    run.driver_error = None;
                });
                vm.saved = None;
                if let Some(job_node) = &mut vm.job {
                    job_node.failed_resumes = 0;
                }
                self.with_reported_suspension(vm.with_state(VmState::Running, ""), report)
            }
            (VmState::Suspending | VmState::Preempting, Phase::Running) => self.with_reported_suspension(vm, report),
            (VmState::Suspending, Phase::Stopped | Phase::Failed) => after_suspension(vm, report),
            (VmState::Starting, Phase::Failed) if old.saved.is_some() && vm.job.is_some() => {
                after_failed_resume_of_job(vm, &report.reason)
            }
            (VmState::Stopped | VmState::Suspended | VmState::Queued, Phase::Stopped | Phase::Failed)
                if vm.saved != old.saved =>
            {
                after_change_of_saved_memory(vm)
            }
            (VmState::Starting | VmState::Running, Phase::Stopped) if report.interrupted => {
                after_interruption(host, vm, &report.reason, self.now_ms)
            }
            (VmState::Starting | VmState::Running, Phase::Stopped) => {
                vm.into_released(VmState::Stopped, &report.reason)
            }
            (VmState::Starting | VmState::Running, Phase::Failed) => {
                vm.latest_run.console_tail = non_empty(report.console_tail.clone());
                vm.into_released(VmState::Failed, &report.reason)
            }
            (VmState::Preempting | VmState::Stopping, Phase::Stopped | Phase::Failed) => {
                after_ordered_stop(vm, &report.reason, self.now_ms)
            }
            _ if vm.volumes != old.volumes || vm.job != old.job || vm.vmm() != old.vmm() || vm.saved != old.saved => vm,
            _ => return None,
        };
        if new == *old { None } else { Some(Effect::UpdateVm(Box::new(new))) }
    }

    fn with_reported_suspension(&self, vm: Vm, report: &VmReport) -> Vm {
        match &report.suspend {
            Some(suspend) if self.runs_protocol(2) => vm.with_suspend_report(suspend),
            _ => vm,
        }
    }

    /// Returns the VM with those parts of the report that do not depend on the reported phase.
    fn with_reported_facts(&self, old: &Vm, report: &VmReport) -> Vm {
        let mut vm = old.clone();
        if !report.ssh_host_key.is_empty() {
            vm.ssh_host_key = Some(report.ssh_host_key.clone());
        }
        if !report.image_digest.is_empty() {
            vm.image_digest = Some(report.image_digest.clone());
        }
        if let Some(job_node) = &mut vm.job {
            if old.holds_placement() {
                job_node.exit_code = job_node.exit_code.or(report.exit_code);
            }
            if self.runs_protocol(2) {
                job_node.written_disk_mib = report.written_disk_mib.or(job_node.written_disk_mib);
                if old.holds_placement() {
                    job_node.out_of_memory_peak_mib = job_node.out_of_memory_peak_mib.or(report.out_of_memory_peak_mib);
                }
            }
        }
        // A reservation was made for the memory that the VM had then, so it can lose that memory but cannot gain any.
        let may_have_saved = self.runs_protocol(2) && (old.saved.is_some() || !old.is_reserved());
        if may_have_saved && matches!(report.phase(), Phase::Stopped | Phase::Failed) {
            vm.saved = old.saved_memory_in(report);
        }
        if old.holds_placement() && !old.gpus().is_empty() {
            let vmm = match (report.vmm(), report.phase()) {
                (Vmm::NotStarted, Phase::Running) => Vmm::Started,
                (Vmm::NotStarted, _) => old.vmm(),
                (reported, _) => reported,
            };
            vm.update_run(|run| run.vmm = vmm);
        }
        for outcome in old.awaited_outcomes(&report.volumes) {
            vm.apply_volume_outcome(outcome);
        }
        vm
    }
}

/// A guest can fail its own boot, so a failure counts against the host only before the VMM has started.
fn is_hosts_fault(vm: &Vm, report: &VmReport) -> bool {
    let has_failed = report.interrupted || (report.phase() == Phase::Failed && vm.vmm() == Vmm::NotStarted);
    has_failed && vm.live_rental().is_some() && !vm.is_leaving()
}

/// Returns what becomes of a SUSPENDING VM once its VMM has exited.
fn after_suspension(vm: Vm, report: &VmReport) -> Vm {
    if vm.saved.is_some() {
        let reason = vm.reason.clone();
        return vm.into_released(VmState::Suspended, &reason);
    }
    let state = if report.phase() == Phase::Failed { VmState::Failed } else { VmState::Stopped };
    vm.into_released(state, &report.reason)
}

/// Nobody is there to decide for a job. It keeps its memory for further tries, since the cause may be one card that has
/// just failed, and in the end it runs again from its disk.
fn after_failed_resume_of_job(mut vm: Vm, cause: &str) -> Vm {
    if let Some(job_node) = &mut vm.job {
        job_node.was_interrupted = true;
        job_node.failed_resumes += 1;
        if job_node.failed_resumes >= MAX_FAILED_RESUMES {
            vm.discard_saved_memory();
        }
    }
    vm.into_released(VmState::Stopped, cause)
}

/// Follows a host that has saved memory which the cloud did not know of, as after a restore, or that lacks it.
fn after_change_of_saved_memory(vm: Vm) -> Vm {
    match (&vm.saved, vm.state) {
        (Some(_), VmState::Queued) => vm,
        (Some(_), _) => vm.into_released(VmState::Suspended, "its host has its saved memory"),
        (None, _) if vm.job.is_some() => after_failed_resume_of_job(vm, MEMORY_IS_GONE),
        (None, _) => vm.into_released(VmState::Stopped, MEMORY_IS_GONE),
    }
}

/// Returns what becomes of a PREEMPTING or STOPPING VM once its VMM has exited.
fn after_ordered_stop(vm: Vm, reported_reason: &str, now_ms: i64) -> Vm {
    let reason = vm.reason.clone();
    let was_preempted = vm.state == VmState::Preempting;
    if was_preempted && vm.is_deleted_on_preemption() {
        vm.into_released(VmState::Deleting, &reason)
    } else if was_preempted && vm.is_requeued_on_preemption() {
        let manner = if vm.saved.is_some() { "is suspended, and waits" } else { "waits" };
        vm.into_queued(now_ms, &format!("{reason}; it {manner} in the queue"))
    } else if reported_reason.is_empty() {
        vm.into_released(VmState::Stopped, &reason)
    } else {
        vm.into_released(VmState::Stopped, &format!("{reason}; {reported_reason}"))
    }
}

/// Returns what becomes of a VM whose host went down under it.
fn after_interruption(host: &Host, mut vm: Vm, cause: &str, now_ms: i64) -> Vm {
    if let Some(job_node) = &mut vm.job {
        job_node.was_interrupted = true;
        return vm.into_released(VmState::Stopped, cause);
    }
    if vm.is_requeued_on_preemption() {
        return vm.into_queued(now_ms, &format!("preempted: {cause}; it waits in the queue"));
    }
    if vm.spec.spot {
        let state = if vm.is_deleted_on_preemption() { VmState::Deleting } else { VmState::Stopped };
        return vm.into_released(state, &format!("preempted: {cause}"));
    }
    // An on-demand VM keeps its placement, so that no other VM can take it first, unless its cards have changed.
    let reason = format!("starting again: {cause}");
    if !placement_matches_spec(host, &vm) || !host.may_assign_gpus_of(&vm) {
        return vm.into_released(VmState::Queued, &reason);
    }
    vm.latest_run.number += 1;
    vm.update_run(|run| run.vmm = Vmm::NotStarted);
    vm.with_state(VmState::Starting, &reason)
}
