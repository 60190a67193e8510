//! Where something that is at rest should move to, and what a drain is to move. It is policy: no command depends on it.

use gpucloud_api::link::storage_order::Kind;
use gpucloud_common::Rejection;

use crate::store::{Host, Vm};
use crate::{Object, State};

impl State {
    /// Higher is better.
    fn suitability(&self, host: &Host, vm: &Vm) -> [bool; 4] {
        let gpu = vm.spec().gpu();
        let fitting =
            host.inventory().gpus.iter().filter(|it| host.model_of(it).is_some_and(|model| gpu.accepts(model)));
        [
            vm.spec()
                .shares
                .iter()
                .filter_map(|it| self.storage.stores.get(&it.share))
                .all(|share| share.is_at(&host.id)),
            self.unmet_need(host, vm).is_none(),
            fitting.count() >= gpu.count as usize,
            self.free_gpus(host) >= gpu.count as usize,
        ]
    }

    /// Another host of its pool that has room for it, and if possible one on which its VM could start.
    pub fn shelter_for(&self, id: &str) -> Result<&Host, Rejection> {
        self.check_movable(id)?;
        self.cargo(id).try_for_each(|item| self.check_may_leave(item))?;
        let (home, user) = (self.home_of(id).map(Object::id), self.compute.vms.using(id).next());
        let others =
            self.fleet.hosts.all().filter(|host| Some(host.id()) != home && self.check_move(id, host, false).is_ok());
        let merit = |host: &&Host| {
            let suits = user.map(|vm| (vm.host_id == host.id, self.suitability(host, vm)));
            (suits, self.free_disk_mib(host))
        };
        others.max_by_key(merit).ok_or_else(|| {
            Rejection::exhausted("no other host of its pool is ready and has room for it; see `gcloudctl host list`")
        })
    }

    /// What a drain can move off it now, and where to. Shares come first, so that their VMs can follow them.
    pub fn evacuees<'a>(&'a self, host: &'a Host) -> impl Iterator<Item = (&'a str, &'a Host)> {
        let goes_with_its_vm =
            |id: &str| id.starts_with("vol_") && self.compute.vms.using(id).any(|vm| vm.host_id == host.id);
        let stores = self
            .storage
            .stores
            .on_host(&host.id)
            .map(|store| store.id.as_str())
            .filter(move |id| !goes_with_its_vm(id));
        let ids = stores.chain(self.compute.vms.on_host(&host.id).map(|vm| vm.id.as_str()));
        let is_stuck = |id: &str| self.cargo(id).any(|item| host.stuck_ids.iter().any(|stuck| stuck == item));
        ids.filter(move |id| host.draining && !is_stuck(id)).filter_map(|id| Some((id, self.shelter_for(id).ok()?)))
    }

    pub fn copies_from(&self, host: &Host) -> usize {
        self.storage.tasks.on_host(&host.id).filter(|task| task.kind() == Kind::Keep).count()
    }

    pub fn departures(&self, host: &Host) -> usize {
        let is_leaving = |task: &&crate::store::Task| matches!(task.kind(), Kind::Keep | Kind::Discard);
        self.storage.tasks.on_host(&host.id).filter(is_leaving).count() + self.evacuees(host).count()
    }
}
