//! What a host's report does to a VM. Only such a report ends a hold.

use gpucloud_api::link::VmReport;
use gpucloud_api::link::vm_report::{Phase, Vmm};
use gpucloud_api::v1::vm::State as VmState;

use crate::rules::capacity::is_as_asked;
use crate::store::vm::Claim;
use crate::store::{Contact, Happening, Host, ReportVms, Store, Vm};
use crate::{Applied, Object, State, Topic};

enum Effect {
    Change(Box<Vm>),
    Remove,
    OnOrphan(Box<Host>),
}

impl State {
    /// Whether a report would change anything. Others stay out of the log.
    pub fn is_news(&self, host_id: &str, report: &VmReport) -> bool {
        self.effect(host_id, report).is_some()
    }

    pub(crate) fn report_vms(&mut self, ReportVms { host_id, reports, heard }: ReportVms) -> Applied {
        self.hear(Contact { host_id: host_id.clone(), heard });
        for report in reports {
            match self.effect(&host_id, &report) {
                Some(Effect::Change(vm)) => {
                    if vm.state() == VmState::Failed {
                        self.observe(Happening::to(&vm.owned(), "fail").because(&vm.reason));
                    }
                    if report.interrupted
                        && vm.spec().spot
                        && self.compute.vms.get(&vm.id()).is_some_and(|old| !old.is_leaving())
                    {
                        self.observe(Happening::to(&vm.owned(), "interrupt").because(&vm.reason));
                    }
                    if self.compute.vms.get(&vm.id()).is_some_and(|old| is_hosts_fault(old, &report)) {
                        self.note_fault(&host_id);
                    }
                    self.note_volume_errors(&report);
                    self.changes.extend(vm.is_unplaced().then_some(Topic::Unplaced));
                    self.put_vm(*vm);
                }
                Some(Effect::OnOrphan(host)) => self.put_host(*host),
                Some(Effect::Remove) => self.remove_vm(&(&report.id).into()),
                None => {}
            }
        }
        self.start_those_that_fit(&host_id);
        Ok(host_id)
    }

    fn note_volume_errors(&mut self, report: &VmReport) {
        let Some(vm) = self.compute.vms.get(&(&report.id).into()) else { return };
        for outcome in vm.awaited(&report.volumes).cloned().collect::<Vec<_>>() {
            if let Some(volume) = self.storage.stores.get(&outcome.id).filter(|_| !outcome.error.is_empty()) {
                self.put_store(Store { error: outcome.error, ..volume.clone() });
            }
        }
    }

    fn effect(&self, host_id: &str, report: &VmReport) -> Option<Effect> {
        let host = self.fleet.hosts.require(host_id).ok()?;
        if let Some(changed) = host.after_orphans_report(report) {
            return Some(Effect::OnOrphan(changed.into()));
        }
        let old =
            self.compute.vms.require(&report.id).ok().filter(|vm| vm.host_id == host_id && vm.run == report.run)?;
        let mut vm = old.clone();
        if !report.ssh_host_key.is_empty() {
            vm.ssh_host_key = report.ssh_host_key.clone();
        }
        if !report.image_digest.is_empty() {
            vm.image_digest = report.image_digest.clone();
        }
        if !old.job_id.is_empty() && old.claim() == Claim::Held {
            vm.exit_code = old.exit_code.or(report.exit_code);
        }
        if !old.job_id.is_empty() && self.runs_protocol(2) {
            vm.written_disk_mib = report.written_disk_mib.or(old.written_disk_mib);
        }
        if old.claim() == Claim::Held && !old.gpus.is_empty() {
            match (report.vmm(), report.phase()) {
                (Vmm::NotStarted, Phase::Running) => vm.set_vmm(Vmm::Started),
                (Vmm::NotStarted, _) => {}
                (seen, _) => vm.set_vmm(seen),
            }
        }
        old.awaited(&report.volumes).for_each(|outcome| vm.settle(outcome));
        let both_reasons =
            || if report.reason.is_empty() { old.reason.clone() } else { format!("{}; {}", old.reason, report.reason) };
        let new = match (old.state(), report.phase()) {
            (VmState::Deleting, Phase::Deleted) => return Some(Effect::Remove),
            (VmState::Starting, Phase::Starting) => {
                let reason = if report.driver_error.is_empty() { &report.reason } else { &report.driver_error };
                Vm { driver_error: report.driver_error.clone(), ..vm }.entered(VmState::Starting, reason)
            }
            (VmState::Starting | VmState::Running, Phase::Running) => {
                let VmReport { warning, lan_address, unmanaged, .. } = report.clone();
                Vm { warning, lan_address, unmanaged, driver_error: String::new(), ..vm }.entered(VmState::Running, "")
            }
            (VmState::Starting | VmState::Running, Phase::Stopped) if report.interrupted => {
                after_interruption(host, vm, &report.reason, self.now_ms)
            }
            (VmState::Starting | VmState::Running, Phase::Stopped) => vm.released(VmState::Stopped, &report.reason),
            (VmState::Starting | VmState::Running, Phase::Failed) => {
                Vm { console_tail: report.console_tail.clone(), ..vm }.released(VmState::Failed, &report.reason)
            }
            (VmState::Preempting, Phase::Stopped | Phase::Failed) if old.is_deleted_on_preemption() => {
                vm.released(VmState::Deleting, &old.reason)
            }
            (VmState::Preempting, Phase::Stopped | Phase::Failed) if old.is_requeued_on_preemption() => {
                vm.lined_up(self.now_ms, &format!("{}; it waits in the queue", old.reason))
            }
            (VmState::Preempting | VmState::Stopping, Phase::Stopped | Phase::Failed) => {
                vm.released(VmState::Stopped, &both_reasons())
            }
            _ if vm.volumes != old.volumes || vm.exit_code != old.exit_code || vm.vmm != old.vmm => vm,
            _ if vm.written_disk_mib != old.written_disk_mib => vm,
            _ => return None,
        };
        (new != *old).then(|| Effect::Change(new.into()))
    }
}

/// A guest can fail its own boot, so only what happens before its VMM starts counts.
fn is_hosts_fault(vm: &Vm, report: &VmReport) -> bool {
    let has_failed = report.interrupted || (report.phase() == Phase::Failed && vm.vmm() == Vmm::NotStarted);
    has_failed && vm.live_rental().is_some() && !vm.is_leaving()
}

/// An on-demand VM keeps its place, so that nobody can take it first, unless its cards have changed.
fn after_interruption(host: &Host, vm: Vm, cause: &str, now_ms: i64) -> Vm {
    if !vm.job_id.is_empty() {
        return Vm { was_interrupted: true, ..vm }.released(VmState::Stopped, cause);
    }
    if vm.is_requeued_on_preemption() {
        return vm.lined_up(now_ms, &format!("preempted: {cause}; it waits in the queue"));
    }
    if vm.spec().spot {
        let state = if vm.is_deleted_on_preemption() { VmState::Deleting } else { VmState::Stopped };
        return vm.released(state, &format!("preempted: {cause}"));
    }
    let reason = format!("starting again: {cause}");
    match is_as_asked(host, &vm) && host.offers_gpus_of(&vm) {
        true => Vm { run: vm.run + 1, vmm: Vmm::NotStarted.into(), ..vm }.entered(VmState::Starting, &reason),
        false => vm.released(VmState::Queued, &reason),
    }
}
