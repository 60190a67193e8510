//! Moving a VM's disk or a store to another host.
//!
//! What moves belongs to its destination from the start, so that room is reserved there and a VM can wait there for its
//! turn. The source has a task to KEEP its copy, which becomes one to DISCARD it once the destination has a verified
//! one. A move that fails is turned back.

use gpucloud_api::link::StorageOrder;
use gpucloud_api::link::storage_order::Kind;
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_common::Rejection;

use crate::store::{Host, Move, Store, Task, Vm};
use crate::{Applied, Object, State, StoreKind};

fn refused(cause: String) -> Result<(), Rejection> {
    Err(Rejection::wrong_state(cause))
}

impl Host {
    pub(crate) fn check_serves(&self, store: &Store) -> Result<(), Rejection> {
        match store.kind() == StoreKind::Share && !self.inventory().serves_shares {
            true => refused(format!("the host {} cannot serve shares, which takes root and virtiofsd", self.name())),
            false => Ok(()),
        }
    }

    fn check_open(&self) -> Result<(), Rejection> {
        if self.cordoned { refused(format!("the host {} is cordoned", self.name())) } else { Ok(()) }
    }

    pub(crate) fn check_takes(&self, store: &Store) -> Result<(), Rejection> {
        self.check_open().and_then(|()| self.check_serves(store))
    }
}

impl State {
    /// Of a VM's disk or a store.
    pub(crate) fn footprint_mib(&self, id: &str) -> u32 {
        let of_vm = || self.compute.vms.get(&id.into()).map(|vm| vm.sizes().disk_mib);
        self.storage.stores.get(id).map(Store::footprint_mib).or_else(of_vm).unwrap_or(0)
    }

    /// The host that a VM's disk or a store's belongs to.
    pub fn home_of(&self, id: &str) -> Option<&Host> {
        let of_vm = || self.compute.vms.get(&id.into()).filter(|vm| vm.has_disk()).map(|vm| &vm.host_id);
        let host_id =
            self.storage.stores.get(id).filter(|store| store.has_disk()).map(|store| &store.host_id).or_else(of_vm)?;
        self.fleet.hosts.get(&host_id.into())
    }

    pub fn arrival_of(&self, id: &str) -> Option<&Task> {
        self.storage.tasks.get(&self.home_of(id)?.id, id).filter(|task| task.kind() == Kind::Receive)
    }

    /// The name of the host that has it whole.
    pub fn whereabouts<'a>(&'a self, id: &str, host_id: &str) -> &'a str {
        let arrival = self.storage.tasks.get(host_id, id).filter(|task| task.kind() == Kind::Receive);
        self.host_name(arrival.map_or(host_id, |task| &task.from_host_id))
    }

    /// A VM with its volumes, or a store alone.
    pub fn cargo<'a>(&'a self, id: &'a str) -> impl Iterator<Item = &'a str> {
        let volumes = self.compute.vms.get(&id.into()).into_iter().flat_map(|vm| &vm.volumes);
        [id].into_iter().chain(volumes.map(|attachment| attachment.volume_id.as_str()))
    }

    /// Whether it could leave its host now.
    pub fn check_may_leave(&self, id: &str) -> Result<(), Rejection> {
        let Some(home) = self.home_of(id) else { return Ok(()) };
        let title = match self.storage.stores.get(id) {
            Some(store) => self.check_idle(store).map(|()| store.title())?,
            None => format!("the disk of the VM {}", self.compute.vms.require(id)?.name),
        };
        match self.storage.tasks.get(&home.id, id) {
            Some(task) => refused(format!("{title} is {}; wait for that, or cancel the move", self.doing(task))),
            None if home.unreachable => refused(format!("{title} is on {}, which is unreachable", home.name())),
            None => Ok(()),
        }
    }

    pub(crate) fn check_may_go(&self, id: &str, to: &Host, may_leave_pool: bool) -> Result<(), Rejection> {
        let name = to.name();
        self.check_may_leave(id)?;
        self.storage.stores.get(id).map_or_else(|| to.check_open(), |store| to.check_serves(store))?;
        match self.home_of(id) {
            _ if to.orphans.iter().any(|orphan| orphan.order().id == id) => {
                refused(format!("the host {name} has an old copy of it as an orphan; an operator can delete that"))
            }
            Some(home) if home.is_simulated() != to.is_simulated() => {
                refused(format!("of {} and {name}, one is simulated and has no disks", home.name()))
            }
            Some(home) if home.pool != to.pool && !may_leave_pool => {
                refused(format!("the host {name} is in another pool, and only an operator can move anything there"))
            }
            Some(home) if home.pool != to.pool && self.is_foreign(to, self.possession(id)?.tenant_id) => {
                refused(format!("the host {name} is another party's, and nothing goes there unless its owner asks"))
            }
            _ => Ok(()),
        }
    }

    /// Returns what has to be copied.
    pub fn check_move<'a>(&'a self, id: &'a str, to: &Host, may_leave_pool: bool) -> Result<Vec<&'a str>, Rejection> {
        self.check_movable(id)?;
        let away: Vec<_> = self.cargo(id).filter(|id| self.home_of(id).is_some_and(|home| home.id != to.id)).collect();
        if !away.is_empty() {
            to.check_open()?;
            away.iter().try_for_each(|id| self.check_may_go(id, to, may_leave_pool))?;
            self.check_room(to, away.iter().fold(0, |sum, id| self.footprint_mib(id).saturating_add(sum)))?;
        }
        Ok(away)
    }

    pub fn check_movable(&self, id: &str) -> Result<(), Rejection> {
        let Some(vm) = self.compute.vms.get(&id.into()) else { return self.storage.stores.require(id)?.check_made() };
        match vm.state() {
            _ if !vm.has_disk() => Err(vm.wrong_state("moved", "it has no disk on any host")),
            VmState::Stopped | VmState::Failed => Ok(()),
            _ => Err(vm.wrong_state("moved", &format!("stop it first with `gcloudctl vm stop {}`", vm.name))),
        }
    }

    pub(crate) fn move_to(&mut self, Move { id, host_id, may_leave_pool }: Move) -> Applied {
        let away = self.check_move(&id, self.fleet.hosts.require(&host_id)?, may_leave_pool)?;
        for item in away.into_iter().map(String::from).collect::<Vec<_>>() {
            self.send(&item, &host_id);
        }
        self.note_move_error(&id, "");
        Ok(id)
    }

    pub(crate) fn send(&mut self, id: &str, to: &str) {
        let Some(from) = self.home_of(id).map(|home| home.id.clone()) else { return };
        let (store, step) = (self.storage.stores.get(id), self.cloud.revision);
        let order = StorageOrder {
            id: id.to_owned(),
            step,
            kind: Kind::Receive.into(),
            size_mib: store.map_or_else(|| self.footprint_mib(id), |store| store.size_mib),
            snapshot_ids: store.iter().flat_map(|store| &store.snapshots).map(|it| it.id.clone()).collect(),
            directory: None,
        };
        let keep = StorageOrder { id: id.to_owned(), step, kind: Kind::Keep.into(), ..StorageOrder::default() };
        let reserved_mib = self.footprint_mib(id);
        self.put_task(Task { host_id: from.clone(), order: Some(keep), reserved_mib, ..Task::default() });
        self.put_task(Task { host_id: to.to_owned(), order: Some(order), from_host_id: from, ..Task::default() });
        self.rehome(id, to);
        self.note_move_error(id, "");
    }

    fn rehome(&mut self, id: &str, host_id: &str) {
        let host_id = host_id.to_owned();
        match (self.storage.stores.get(id), self.compute.vms.get(&id.into())) {
            (Some(store), _) => self.put_store(Store { host_id, ..store.clone() }),
            (_, Some(vm)) => self.put_vm(Vm { host_id, ..vm.clone() }),
            _ => {}
        }
    }

    fn note_move_error(&mut self, id: &str, error: &str) {
        if let Some(store) = self.storage.stores.get(id) {
            self.put_store(Store { error: error.to_owned(), ..store.clone() });
        }
        for vm in self.compute.vms.using(id).filter(|vm| vm.move_error != error).cloned().collect::<Vec<_>>() {
            self.put_vm(Vm { move_error: error.to_owned(), ..vm });
        }
    }

    /// If it is moving, it stays with its source, and the destination drops what it has got.
    pub(crate) fn turn_back(&mut self, id: &str, error: &str) {
        let Some(Task { host_id, from_host_id, .. }) = self.arrival_of(id).cloned() else { return };
        self.remove_task(&from_host_id, id);
        self.discard(&host_id, id, self.footprint_mib(id));
        self.rehome(id, &from_host_id);
        self.note_move_error(id, error);
        self.disappoint_users_of(id, error);
        if let Some(mut source) = self.fleet.hosts.get(&(&from_host_id).into()).filter(|host| host.draining).cloned() {
            source.stuck_ids.push(id.to_owned());
            self.put_host(source);
        }
    }

    pub(crate) fn cancel_move(&mut self, id: &str) -> Applied {
        let moving: Vec<_> = self.cargo(id).filter(|id| self.arrival_of(id).is_some()).map(String::from).collect();
        if moving.is_empty() {
            return Err(Rejection::wrong_state("it is not moving"));
        }
        moving.iter().for_each(|item| self.turn_back(item, "its move was cancelled"));
        Ok(id.to_owned())
    }
}
