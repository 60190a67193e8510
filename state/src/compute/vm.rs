//! The VM lifecycle, and the commands with which users drive it. `vm_report` has the hosts' half.
//!
//! ```text
//! create, start ─► QUEUED ─► STARTING ◄─reboot─► RUNNING
//!                    │          │ └──────┬──────────┘
//!                    │          ▼        ├─ stop ────► STOPPING ───► STOPPED
//!                    ├──────► FAILED     ├─ eviction ► PREEMPTING ─► STOPPED, QUEUED or DELETING
//!                    └──────► STOPPED ◄──┴─ the guest powers off
//! its host goes down: an on-demand VM ─► STARTING, and a spot VM ends as after an eviction
//! delete, from any state ─► DELETING ─► gone; a running node of a cluster goes by way of PREEMPTING
//! ```
//!
//! In QUEUED a VM waits in line or has its place reserved. It holds that from STARTING until its host reports that the VMM has exited.

use std::sync::LazyLock;

use gpucloud_api::v1::vm::{OnPreempt, State as VmState};
use gpucloud_api::v1::{GpuRequest, Sizes};
use gpucloud_common::Rejection;
use gpucloud_common::units::format_mib;

use crate::store::vm::Claim;
use crate::store::{Happening, StopVm, UpdateVm, Vm, VmSpec};
use crate::{Applied, Object, State};

impl VmSpec {
    pub fn gpu(&self) -> &GpuRequest {
        static NONE: LazyLock<GpuRequest> = LazyLock::new(GpuRequest::default);
        self.gpu.as_ref().unwrap_or(&NONE)
    }
}

impl Vm {
    pub fn spec(&self) -> &VmSpec {
        static EMPTY: LazyLock<VmSpec> = LazyLock::new(VmSpec::default);
        self.spec.as_ref().unwrap_or(&EMPTY)
    }

    pub fn sizes(&self) -> Sizes {
        self.sizes.unwrap_or_default()
    }

    pub fn has_disk(&self) -> bool {
        self.run > 0
    }

    pub fn is_leaving(&self) -> bool {
        matches!(self.state(), VmState::Preempting | VmState::Stopping | VmState::Deleting)
    }

    /// Queued, with no place reserved.
    pub fn is_waiting(&self) -> bool {
        self.state() == VmState::Queued && self.claim() == Claim::None
    }

    /// It waits its turn in the queue.
    pub fn is_in_line(&self) -> bool {
        self.is_waiting() && self.queue_time_ms > 0
    }

    /// It has lost its reservation, and fails unless there is another at once.
    pub fn is_unplaced(&self) -> bool {
        self.is_waiting() && self.queue_time_ms == 0
    }

    /// A VM that has become on-demand keeps the setting, and neither a reclaim nor a timeout may cost it its disk.
    pub(crate) fn is_deleted_on_preemption(&self) -> bool {
        self.node().is_doomed
            || (self.spec().spot && self.spec().on_preempt() == OnPreempt::Delete && !self.has_expired)
    }

    pub(crate) fn is_requeued_on_preemption(&self) -> bool {
        self.spec().spot && self.spec().on_preempt() == OnPreempt::Requeue && !self.has_expired && !self.stays_down
    }

    /// It keeps its age if it was there before.
    pub(crate) fn lined_up(self, now_ms: i64, reason: &str) -> Self {
        let queue_time_ms = if self.queue_time_ms > 0 { self.queue_time_ms } else { now_ms.max(1) };
        Self { queue_time_ms, ..self }.released(VmState::Queued, reason)
    }

    pub(crate) fn started(mut self, now_ms: i64) -> Self {
        self.set_claim(Claim::Held);
        Self { run: self.run + 1, claim_time_ms: now_ms, force_stop: false, notice_s: 0, ..self }
            .entered(VmState::Starting, "")
    }

    /// Whether a start has anything to do. Starting what is already on its way is not an error.
    pub fn needs_place(&self) -> Result<bool, Rejection> {
        match self.state() {
            _ if !self.lost_host_id.is_empty() => Err(self.wrong_state("started", "its disk is gone, so delete it")),
            VmState::Stopped | VmState::Failed => Ok(true),
            VmState::Queued | VmState::Starting | VmState::Running => Ok(self.is_unplaced()),
            _ => Err(self.wrong_state("started", "wait until it has stopped")),
        }
    }

    pub fn wrong_state(&self, verb: &str, advice: &str) -> Rejection {
        let state = self.state().as_str_name();
        Rejection::wrong_state(format!("the VM {} is {state} and cannot be {verb}; {advice}", self.name))
    }

    pub(crate) fn entered(mut self, state: VmState, reason: &str) -> Self {
        self.set_state(state);
        if state != VmState::Queued {
            (self.queue_time_ms, self.mate_ids) = Default::default();
        }
        if let Some(node) = self.node.as_mut().filter(|_| state != VmState::Preempting) {
            (node.is_doomed, node.is_drained) = (false, false);
        }
        self.reason = reason.to_owned();
        self
    }

    /// Gives up its claim. Only a disk ties a VM to its host.
    pub(crate) fn released(mut self, state: VmState, reason: &str) -> Self {
        self.set_claim(Claim::None);
        (self.gpus, self.gpu_model, self.stays_down, self.has_expired) = Default::default();
        (self.warning, self.driver_error, self.unmanaged) = Default::default();
        (self.lan_address, self.forewarning, self.vmm) = Default::default();
        self.rental.iter_mut().for_each(|rental| rental.is_live = false);
        self.unshelve();
        self.settle_all();
        if !self.has_disk() {
            self.host_id.clear();
        }
        self.entered(state, reason)
    }
}

impl State {
    pub(crate) fn stop_vm(&mut self, stop: StopVm) -> Applied {
        const REASON: &str = "stopped on request";
        let vm = self.compute.vms.require(&stop.id)?.clone();
        match vm.state() {
            VmState::Deleting => return Err(vm.wrong_state("stopped", "it will be gone shortly")),
            VmState::Stopped => {}
            _ if vm.node().is_doomed && stop.force => self.put_vm(vm.entered(VmState::Deleting, "")),
            // Its notice already runs, and a stop must not extend it.
            VmState::Preempting if !stop.force => self.put_vm(Vm { stays_down: true, ..vm }),
            VmState::Queued | VmState::Failed => self.put_vm(vm.released(VmState::Stopped, REASON)),
            _ => self.put_vm(Vm { force_stop: vm.force_stop || stop.force, ..vm }.entered(VmState::Stopping, REASON)),
        }
        Ok(stop.id)
    }

    pub(crate) fn reboot_vm(&mut self, id: &str) -> Applied {
        let vm = self.compute.vms.require(id)?.clone();
        if !matches!(vm.state(), VmState::Starting | VmState::Running) {
            return Err(vm.wrong_state("rebooted", &format!("use `gcloudctl vm start {}`", vm.name)));
        }
        self.put_vm(Vm { run: vm.run + 1, driver_error: String::new(), ..vm }.entered(VmState::Starting, "rebooting"));
        Ok(id.to_owned())
    }

    pub(crate) fn preempt_vm(&mut self, id: &str) -> Applied {
        let vm = self.compute.vms.require(id)?.clone();
        if !vm.spec().spot {
            let message = format!("the VM {} is on-demand, and only spot VMs are preempted; use `vm stop`", vm.name);
            return Err(Rejection::wrong_state(message));
        }
        match vm.state() {
            VmState::Starting | VmState::Running => self.evict(id, "preempted on request"),
            VmState::Preempting => {}
            _ => return Err(vm.wrong_state("preempted", "only a running VM can")),
        }
        Ok(id.to_owned())
    }

    pub(crate) fn evict(&mut self, id: &str, reason: &str) {
        let Some(vm) = self.compute.vms.get(&id.into()).filter(|vm| vm.claim() != Claim::None).cloned() else { return };
        if vm.claim() == Claim::Held {
            return self.give_notice(vm, self.spot_notice_s(), reason);
        }
        self.observe(Happening::to(&vm.owned(), "notice").because(reason));
        match vm.queue_time_ms > 0 || vm.is_requeued_on_preemption() {
            true => self.put_vm(vm.lined_up(self.now_ms, reason)),
            false => self.turn_away(vm, VmState::Stopped, reason),
        }
    }

    pub(crate) fn give_notice(&mut self, vm: Vm, notice_s: u32, reason: &str) {
        self.observe(Happening::to(&vm.owned(), "notice").because(reason));
        let preempt_time_ms = self.now_ms.saturating_add(i64::from(notice_s) * 1000);
        let was_interrupted = !vm.has_expired && !vm.job_id.is_empty();
        self.put_vm(Vm { notice_s, preempt_time_ms, was_interrupted, ..vm }.entered(VmState::Preempting, reason));
    }

    /// A VM with a disk stays as a tombstone until its host confirms.
    pub(crate) fn delete_vm(&mut self, id: &str) -> Applied {
        self.turn_back(id, "");
        let vm = self.compute.vms.require(id)?.clone();
        match vm.claim() {
            _ if !vm.has_disk() => self.remove_vm(&vm.id()),
            _ if vm.is_worker() && matches!(vm.state(), VmState::Running | VmState::Preempting) => self.doom(vm),
            Claim::Held => self.put_vm(vm.entered(VmState::Deleting, "")),
            _ => self.put_vm(vm.released(VmState::Deleting, "")),
        }
        Ok(id.to_owned())
    }

    pub(crate) fn update_vm(&mut self, update: UpdateVm) -> Applied {
        let mut vm = self.compute.vms.require(&update.id)?.clone();
        let mut spec = update.spec.unwrap_or_default();
        let is_at_rest =
            matches!(vm.state(), VmState::Stopped | VmState::Failed) || (vm.is_in_line() && vm.mate_ids.is_empty());
        let VmSpec { ports, limits, priority, timeouts, .. } = vm.spec().clone();
        let changes_its_run = *vm.spec() != VmSpec { ports, limits, priority, timeouts, ..spec.clone() };
        if !is_at_rest && (changes_its_run || vm.shelved.is_some()) {
            return Err(vm.wrong_state("updated", &format!("stop it first with `gcloudctl vm stop {}`", vm.name)));
        }
        if vm.spec != update.old_spec {
            return Err(Rejection::stale("someone else changed the VM at the same time; try again"));
        }
        spec.ports = self.assign_ports(&vm, vm.with_kubelet_port(spec.ports))?;
        let old = vm.sizes();
        let sizes = Sizes {
            vcpus: spec.vcpus.unwrap_or(old.vcpus),
            memory_mib: spec.memory_mib.unwrap_or(old.memory_mib),
            disk_mib: spec.disk_mib.unwrap_or(old.disk_mib),
        };
        if vm.has_disk() {
            let growth = sizes.disk_mib.checked_sub(old.disk_mib).ok_or_else(|| {
                Rejection::invalid(format!("a disk can only grow, and this one has {}", format_mib(old.disk_mib)))
            })?;
            self.check_disk_quota(&vm.owned(), growth)?;
            self.check_disk_budget(&vm.tenant_id, growth, self.disk_price_of(&vm.id))?;
            if let Some(free) = self.free_disk_mib(self.fleet.hosts.require(&vm.host_id)?).filter(|free| growth > *free)
            {
                let most = format_mib(old.disk_mib.saturating_add(free));
                return Err(Rejection::exhausted(format!("its host has room for a disk of at most {most}")));
            }
        }
        let host = self.fleet.hosts.get(&(&vm.host_id).into()).filter(|host| self.unmet_need(host, &vm).is_none());
        if self.runs_protocol(2) {
            vm.accept_prices_of(&spec);
        }
        let vm = Vm { spec: Some(spec), sizes: Some(sizes), ..vm };
        self.check_mounts(&vm)?;
        if let Some(need) = host.and_then(|host| self.unmet_need(host, &vm))
            && !is_at_rest
        {
            return Err(Rejection::wrong_state(format!("it is on a host {}", need.lack)));
        }
        for mut mate in self.compute.vms.mates_of(&vm).cloned().collect::<Vec<_>>() {
            mate.spec.get_or_insert_default().priority = vm.spec().priority;
            self.put_vm(mate);
        }
        self.put_vm(vm);
        Ok(update.id)
    }
}
