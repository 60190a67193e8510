//! Attaches and detaches volumes. A running guest must confirm each change; for a stopped VM it takes effect at once.

use gpucloud_api::link::VolumeOutcome;
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_common::Rejection;
use gpucloud_common::ids::StoreId;

use crate::convert::non_empty;
use crate::proto::AttachVolume;
use crate::{Applied, AttachmentPhase, State, Store, Vm};

/// A volume that is attached to a VM.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Attachment {
    pub volume_id: StoreId,
    /// Where the guest mounts the volume. Without a path it stays unmounted.
    pub path: Option<String>,
    /// The phase is ATTACHED whenever the VM is not running.
    pub phase: AttachmentPhase,
    /// The host repeats this number when it reports the outcome of attaching or detaching.
    pub serial: u64,
}

impl Vm {
    pub fn attachment(&self, volume_id: &str) -> Option<&Attachment> {
        self.volumes.iter().find(|attachment| attachment.volume_id == volume_id)
    }

    fn set_volume_phase(&mut self, volume_id: &str, phase: AttachmentPhase, serial: u64) {
        for attachment in self.volumes.iter_mut().filter(|attachment| attachment.volume_id == volume_id) {
            attachment.phase = phase;
            attachment.serial = serial;
        }
    }

    /// Returns those of the reported outcomes that an attachment is waiting for.
    pub(crate) fn awaited_outcomes<'a>(
        &'a self,
        outcomes: &'a [VolumeOutcome],
    ) -> impl Iterator<Item = &'a VolumeOutcome> {
        outcomes.iter().filter(|outcome| {
            self.attachment(&outcome.id).is_some_and(|attachment| {
                attachment.phase != AttachmentPhase::Attached && attachment.serial == outcome.serial
            })
        })
    }

    /// A volume that the guest could not mount or release counts as attached.
    pub(crate) fn apply_volume_outcome(&mut self, outcome: &VolumeOutcome) {
        if outcome.error.is_empty() {
            self.volumes.retain(|attachment| {
                attachment.volume_id != outcome.id || attachment.phase != AttachmentPhase::Detaching
            });
        }
        self.set_volume_phase(&outcome.id, AttachmentPhase::Attached, outcome.serial);
    }

    /// Once the VM no longer runs, no change needs the guest's confirmation.
    pub(crate) fn finish_volume_changes(&mut self) {
        self.volumes.retain(|attachment| attachment.phase != AttachmentPhase::Detaching);
        for attachment in &mut self.volumes {
            attachment.phase = AttachmentPhase::Attached;
        }
    }
}

impl State {
    pub(crate) fn attach_volume(&mut self, AttachVolume { volume_id, vm_id, path }: AttachVolume) -> Applied {
        let volume = self.storage.stores.require(&volume_id)?.clone();
        let mut vm = self.compute.vms.require(&vm_id)?.clone();
        let path = non_empty(path);
        volume.check_not_lost()?;
        match vm.attachment(&volume_id) {
            _ if vm.state == VmState::Deleting => return Err(vm.wrong_state("given a volume", "choose another")),
            Some(old) if old.path == path && old.phase != AttachmentPhase::Detaching => return Ok(volume_id),
            Some(_) => return Err(Rejection::wrong_state(format!("{} has it already; detach it first", vm.name))),
            None => {}
        }
        vm.check_no_saved_memory("given a volume")?;
        let phase = if vm.holds_placement() { AttachmentPhase::Attaching } else { AttachmentPhase::Attached };
        vm.volumes.push(Attachment { volume_id: volume.id.clone(), path, phase, serial: self.cloud.revision });
        self.check_mounts(&vm)?;
        if let Some(rental) = &vm.rental
            && self.market.meters.for_disk(&volume_id).is_none()
        {
            self.check_disk_budget(&vm.tenant_id, volume.footprint_mib(), rental.disk_price_micros)?;
        }
        if vm.has_claim() {
            let host = self.fleet.require_host(vm.host_id())?;
            self.check_may_bring(&volume, host)?;
            self.check_room(host, if volume.is_usable_on(&host.id) { 0 } else { volume.footprint_mib() })?;
        }
        self.put_store(Store { error: None, ..volume });
        if vm.has_claim()
            && let Some(host_id) = vm.host_id()
        {
            self.bring_to_host(&volume_id, host_id);
        }
        self.put_vm(vm);
        Ok(volume_id)
    }

    pub(crate) fn detach_volume(&mut self, id: &str) -> Applied {
        let volume = self.storage.stores.require(id)?.clone();
        self.check_no_cluster_needs(&volume)?;
        let Some(mut vm) = self.compute.vms.using(id).next().cloned() else { return Ok(id.to_owned()) };
        vm.check_no_saved_memory("parted from its volume")?;
        if volume.lost_host_id.is_none() {
            self.put_store(Store { error: None, ..volume });
        }
        vm.set_volume_phase(id, AttachmentPhase::Detaching, self.cloud.revision);
        if !vm.holds_placement() {
            vm.finish_volume_changes();
        }
        let host_id = vm.host_id().cloned();
        self.put_vm(vm);
        if let Some(host_id) = host_id {
            self.start_reserved_vms(&host_id);
        }
        Ok(id.to_owned())
    }

    /// Tells a running guest to grow its file system into a volume that has grown.
    pub(crate) fn grow_in_guest(&mut self, id: &str) {
        let is_staying = |attachment: &Attachment| attachment.phase != AttachmentPhase::Detaching;
        let user =
            self.compute.vms.using(id).find(|vm| vm.holds_placement() && vm.attachment(id).is_some_and(is_staying));
        if let Some(mut vm) = user.cloned() {
            vm.set_volume_phase(id, AttachmentPhase::Attaching, self.cloud.revision);
            self.put_vm(vm);
        }
    }
}
