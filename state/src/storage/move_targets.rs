//! Chooses where an idle disk should move, and what a drain should move next. This is policy: no command depends on it.

use gpucloud_api::link::SavedMemory;
use gpucloud_api::link::storage_order::Kind as TaskKind;
use gpucloud_common::Rejection;

use crate::fleet::requirements::resumes;
use crate::{Host, Object, State, StorageTask, Vm};

impl State {
    fn could_resume(&self, host: &Host, saved: &SavedMemory) -> bool {
        let has_model =
            saved.gpu_model.is_empty() || host.inventory.gpus.iter().any(|gpu| gpu.model == saved.gpu_model);
        has_model && self.features_of(host).contains(&resumes(&saved.machine_kind))
    }

    /// Rates how well the VM could start on that host. The first entry matters most.
    fn suitability(&self, host: &Host, vm: &Vm) -> [bool; 5] {
        let request = vm.spec.gpu();
        let fitting =
            host.inventory.gpus.iter().filter(|gpu| host.model_of(gpu).is_some_and(|model| request.accepts(model)));
        let mut shares = vm.spec.shares.iter().filter_map(|mount| self.storage.stores.get(&mount.share));
        [
            vm.saved.as_ref().is_none_or(|saved| self.could_resume(host, saved)),
            shares.all(|share| share.is_usable_on(&host.id)),
            self.unmet_requirement(host, vm).is_none(),
            fitting.count() >= request.count as usize,
            self.count_free_gpus(host) >= request.count as usize,
        ]
    }

    /// Picks another host of the same pool that has room for the disk, preferring a host on which its VM could start.
    pub fn pick_move_target(&self, id: &str) -> Result<&Host, Rejection> {
        self.check_movable(id)?;
        self.compute.vms.disks_moved_with(id).try_for_each(|item| self.check_may_leave(item))?;
        let home = self.host_of_disk(id).map(Host::id);
        let user = self.compute.vms.using(id).next();
        let others =
            self.fleet.hosts.all().filter(|host| Some(host.id()) != home && self.check_move(id, host, false).is_ok());
        let rank = |host: &&Host| {
            let suits = user.map(|vm| (vm.is_on(&host.id), self.suitability(host, vm)));
            (suits, self.free_disk_mib(host))
        };
        others.max_by_key(rank).ok_or_else(|| {
            Rejection::exhausted("no other host of its pool is ready and has room for it; see `gcloudctl host list`")
        })
    }

    /// Returns what a drain can move off the host now, and where to. Shares come first, so that their VMs can follow them.
    pub fn drain_moves<'a>(&'a self, host: &'a Host) -> impl Iterator<Item = (&'a str, &'a Host)> {
        let goes_with_its_vm =
            |id: &str| id.starts_with("vol_") && self.compute.vms.using(id).any(|vm| vm.is_on(&host.id));
        let stores = self
            .storage
            .stores
            .on_host(&host.id)
            .map(|store| store.id.as_str())
            .filter(move |id| !goes_with_its_vm(id));
        let ids = stores.chain(self.compute.vms.on_host(&host.id).map(|vm| vm.id.as_str()));
        let is_stuck = |id: &str| {
            self.compute.vms.disks_moved_with(id).any(|item| host.stuck_ids.iter().any(|stuck| stuck == item))
        };
        ids.filter(move |id| host.draining && !is_stuck(id))
            .filter_map(|id| Some((id, self.pick_move_target(id).ok()?)))
    }

    /// Counts the moves and deletions that a drain has started or could start.
    pub fn count_drain_work(&self, host: &Host) -> usize {
        let is_leaving = |task: &&StorageTask| matches!(task.kind(), TaskKind::Keep | TaskKind::Discard);
        self.storage.tasks.on_host(&host.id).filter(is_leaving).count() + self.drain_moves(host).count()
    }
}
