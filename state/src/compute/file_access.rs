//! A rented VM that runs for its files alone. It needs no offer, credit or room, so it is small and short-lived.

use gpucloud_api::v1::{GpuRequest, Sizes, Timeouts};
use gpucloud_common::Rejection;

use crate::store::{Shelved, Vm, VmSpec};
use crate::{Object, State};

pub(crate) const READER_MEMORY_MIB: u32 = 512;
const MAX_DURATION_S: u32 = 3600;
/// On one host. A tenant's first is let in beyond the second of these.
const MAX_PER_TENANT: usize = 2;
const MAX_IN_ALL: usize = 4;

/// Exchanges what such a run replaces.
fn swap(a: &mut VmSpec, b: &mut VmSpec) {
    std::mem::swap(&mut a.gpu, &mut b.gpu);
    std::mem::swap(&mut a.spot, &mut b.spot);
    std::mem::swap(&mut a.vcpus, &mut b.vcpus);
    std::mem::swap(&mut a.memory_mib, &mut b.memory_mib);
    std::mem::swap(&mut a.mig, &mut b.mig);
    std::mem::swap(&mut a.timeouts, &mut b.timeouts);
}

impl Vm {
    fn shelve(&mut self) {
        let timeouts = Timeouts { max_duration_s: Some(MAX_DURATION_S), ..self.spec().timeouts.unwrap_or_default() };
        let (gpu, timeouts) = (Some(GpuRequest::default()), Some(timeouts));
        let mut spec =
            VmSpec { gpu, vcpus: Some(1), memory_mib: Some(READER_MEMORY_MIB), timeouts, ..Default::default() };
        swap(&mut spec, self.spec.get_or_insert_default());
        let sizes = self.sizes.replace(Sizes { vcpus: 1, memory_mib: READER_MEMORY_MIB, ..self.sizes() });
        self.shelved = Some(Shelved { spec: Some(spec), sizes }.into());
    }

    pub(crate) fn unshelve(&mut self) {
        if let Some(shelved) = self.shelved.take() {
            swap(&mut shelved.spec.unwrap_or_default(), self.spec.get_or_insert_default());
            self.sizes = shelved.sizes;
        }
    }
}

impl State {
    pub(crate) fn start_for_files(&mut self, mut vm: Vm) -> Result<(), Rejection> {
        let Some(host) = self.home_of(&vm.id).filter(|_| vm.rental.is_some()) else {
            return Err(Rejection::wrong_state(format!(
                "--for-files is for a VM with a rented disk; `gcloudctl vm update {} --gpu none` suits any other",
                vm.name
            )));
        };
        let refused = |cause: String| Err(Rejection::wrong_state(cause));
        if host.unreachable {
            return refused(format!(
                "its host {} is unreachable; that time is not taken off its grace period",
                host.name()
            ));
        }
        if let Some((task, _)) = self.awaited_by(&vm) {
            return refused(format!("its data is busy ({}); try again after that", self.doing(task)));
        }
        if self.grace_of(&vm.id).is_some_and(|grace| grace.left_ms == 0 && !self.disk_needs_warning(grace))
            && !self.is_restore_unconfirmed()
        {
            return refused("its grace period is over".to_owned());
        }
        let readers: Vec<_> = self.compute.vms.on_host(&host.id).filter(|other| other.shelved.is_some()).collect();
        let own = readers.iter().filter(|other| other.tenant_id == vm.tenant_id).count();
        if own >= MAX_PER_TENANT || (own > 0 && readers.len() >= MAX_IN_ALL) {
            return Err(Rejection::exhausted("first stop another VM that runs for its files on that host"));
        }
        vm.shelve();
        self.put_vm(vm.started(self.now_ms));
        Ok(())
    }
}
