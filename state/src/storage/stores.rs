//! The commands with which users make, change and delete volumes and shares. Hosts do the work, as `tasks`.

use gpucloud_api::link::storage_order::Kind;
use gpucloud_api::link::{Directory, StorageOrder};
use gpucloud_api::timestamp;
use gpucloud_api::v1::volume::Snapshot;
use gpucloud_common::Rejection;
use gpucloud_common::text::quoted;
use gpucloud_common::units::format_mib;

use crate::store::vm::Claim;
use crate::store::{DeleteStore, GrowStore, Host, Store, Task, UseSnapshot};
use crate::{Applied, Object, State, StoreKind};

/// Of each kind.
const MAX_PER_TENANT: usize = 1000;
const MAX_SNAPSHOTS: usize = 16;

impl Store {
    pub fn find_snapshot(&self, name_or_id: &str) -> Result<&Snapshot, Rejection> {
        let key = name_or_id.trim();
        self.snapshots.iter().find(|snapshot| snapshot.id == key || snapshot.name == key).ok_or_else(|| {
            Rejection::not_found(format!(
                "{} has no snapshot {}; `gcloudctl volume get` shows them",
                self.title(),
                quoted(key)
            ))
        })
    }

    pub fn check_not_lost(&self) -> Result<(), Rejection> {
        match self.lost_host_id.is_empty() {
            true => Ok(()),
            false => Err(Rejection::wrong_state(format!("{} has FAILED: {}", self.title(), self.error))),
        }
    }

    pub fn check_made(&self) -> Result<(), Rejection> {
        self.check_not_lost()?;
        let cause = match self.directory {
            Some(_) => "is a directory, and has no disk of its own",
            None if self.host_id.is_empty() => "has never been used, and is on no host yet",
            None => return Ok(()),
        };
        Err(Rejection::wrong_state(format!("{} {cause}", self.title())))
    }
}

impl State {
    pub fn check_no_task(&self, store: &Store) -> Result<(), Rejection> {
        self.storage.tasks.get(&store.host_id, &store.id).map_or(Ok(()), |task| {
            Err(Rejection::wrong_state(format!(
                "{} is busy ({}); try again after that",
                store.title(),
                self.doing(task)
            )))
        })
    }

    pub fn check_idle(&self, store: &Store) -> Result<(), Rejection> {
        self.check_no_task(store)?;
        self.compute.vms.using(&store.id).find(|vm| vm.claim() != Claim::None).map_or(Ok(()), |vm| {
            let or = if store.kind() == StoreKind::Volume { ", or detach the volume" } else { "" };
            Err(Rejection::wrong_state(format!("the VM {} uses {}; stop that VM{or}", vm.name, store.title())))
        })
    }

    pub(crate) fn check_room(&self, host: &Host, mib: u32) -> Result<(), Rejection> {
        match self.free_disk_mib(host) {
            _ if host.unreachable => Err(Rejection::wrong_state(format!("the host {} is unreachable", host.name()))),
            Some(free) if free < mib => Err(Rejection::exhausted(format!(
                "that takes {} of disk, and the host {} has {} free",
                format_mib(mib),
                host.name(),
                format_mib(free)
            ))),
            _ => Ok(()),
        }
    }

    pub(crate) fn directory_of(&self, store: &Store) -> Option<Directory> {
        let filesystem = self.storage.filesystems.get(&(&store.filesystem_id).into()).cloned();
        store.directory.clone().map(|directory| Directory { filesystem, ..directory })
    }

    /// Stores it, and gives its host the work.
    pub(crate) fn work_on(&mut self, store: Store, kind: Kind, snapshot_id: Option<String>, reserved_mib: u32) {
        let order = StorageOrder {
            id: store.id.clone(),
            step: self.cloud.revision,
            kind: kind.into(),
            size_mib: store.size_mib,
            snapshot_ids: Vec::from_iter(snapshot_id),
            directory: self.directory_of(&store),
        };
        self.put_task(Task { host_id: store.host_id.clone(), order: Some(order), reserved_mib, ..Task::default() });
        self.put_store(Store { error: String::new(), ..store });
    }

    pub(crate) fn create_store(&mut self, store: Store) -> Applied {
        let (id, table, noun) = (store.id.clone(), self.storage.stores.of_kind(store.kind()), store.kind().noun());
        self.check_may_own(&store.owned())?;
        if table.check_name(&store).is_err() || self.storage.stores.get(&id).is_some() {
            let title = store.title();
            return Err(Rejection::already_exists(format!(
                "{title} already exists; choose another name, or delete it first"
            )));
        }
        if table.in_scope(&store.tenant_id, "").count() >= MAX_PER_TENANT {
            return Err(Rejection::exhausted(format!("a tenant can have at most {MAX_PER_TENANT} {noun}s")));
        }
        self.check_place_on_filesystem(&store)?;
        self.check_disk_quota(&store.owned(), store.size_mib)?;
        let only_owner_writes = store.only_owner_writes && self.runs_protocol(2);
        let store = Store { create_time_ms: self.now_ms, only_owner_writes, ..store };
        if store.host_id.is_empty() {
            self.put_store(store);
            return Ok(id);
        }
        let host = self.fleet.hosts.require(&store.host_id)?;
        match store.directory {
            Some(_) => host.check_serves(&store)?,
            None => host.check_takes(&store)?,
        }
        self.check_room(host, store.size_mib)?;
        self.work_on(store, Kind::Make, None, 0);
        Ok(id)
    }

    pub(crate) fn grow_store(&mut self, GrowStore { id, size_mib }: GrowStore) -> Applied {
        let old = self.storage.stores.require(&id)?;
        if old.directory.is_some() || !old.lost_host_id.is_empty() {
            old.check_made()?;
        }
        let growth = size_mib.checked_sub(old.size_mib).ok_or_else(|| {
            Rejection::invalid(format!("{} can only grow, and has {}", old.title(), format_mib(old.size_mib)))
        })?;
        self.check_disk_quota(&old.owned(), growth)?;
        self.check_disk_budget(&old.tenant_id, growth, self.disk_price_of(&id))?;
        let store = Store { size_mib, error: String::new(), ..old.clone() };
        if growth == 0 || !store.has_disk() {
            self.put_store(store);
            return Ok(id);
        }
        match store.kind() {
            StoreKind::Volume => self.check_no_task(&store)?,
            StoreKind::Share => self.check_idle(&store)?,
        }
        self.check_room(self.fleet.hosts.require(&store.host_id)?, growth)?;
        self.work_on(store, Kind::Grow, None, 0);
        Ok(id)
    }

    pub(crate) fn use_snapshot(&mut self, change: UseSnapshot) -> Applied {
        let (mut volume, kind) = (self.storage.stores.require(&change.volume_id)?.clone(), change.kind());
        volume.check_made()?;
        if kind == Kind::DropSnapshot { self.check_no_task(&volume) } else { self.check_idle(&volume) }?;
        // A restore writes a whole copy before it lets go of the old disk.
        let (taken_mib, scratch_mib) = match kind {
            Kind::Snapshot if volume.find_snapshot(&change.name).is_ok() => {
                return Err(Rejection::already_exists(format!(
                    "{} has a snapshot {} already",
                    volume.title(),
                    change.name
                )));
            }
            Kind::Snapshot if volume.snapshots.len() >= MAX_SNAPSHOTS => {
                return Err(Rejection::exhausted(format!("a volume can have at most {MAX_SNAPSHOTS} snapshots")));
            }
            Kind::Snapshot => (volume.size_mib, 0),
            Kind::Restore => (0, volume.find_snapshot(&change.id)?.size_mib),
            _ => volume.find_snapshot(&change.id).map(|_| (0, 0))?,
        };
        self.check_disk_quota(&volume.owned(), taken_mib)?;
        self.check_disk_budget(&volume.tenant_id, taken_mib, self.disk_price_of(&volume.id))?;
        self.check_room(self.fleet.hosts.require(&volume.host_id)?, taken_mib + scratch_mib)?;
        if kind == Kind::Snapshot {
            let (id, create_time) = (change.id.clone(), Some(timestamp(self.now_ms)));
            volume.snapshots.push(Snapshot { id, name: change.name, size_mib: volume.size_mib, create_time });
        }
        self.work_on(volume, kind, Some(change.id), scratch_mib);
        Ok(change.volume_id)
    }

    /// One with data stays as a tombstone until its host confirms.
    pub(crate) fn delete_store(&mut self, DeleteStore { id, host_id }: DeleteStore) -> Applied {
        let store = self.storage.stores.require(&id)?;
        self.check_no_cluster_needs(store)?;
        if let Some(vm) = self.compute.vms.using(&id).next() {
            let advice = match store.kind() {
                StoreKind::Volume => format!("`gcloudctl volume detach {}`", store.name),
                StoreKind::Share => format!("`gcloudctl vm update {} --share none`", vm.name),
            };
            let cause = format!("the VM {} has {}; delete that VM, or use {advice}", vm.name, store.title());
            return Err(Rejection::wrong_state(cause));
        }
        if store.has_files_on_a_filesystem() {
            self.fleet.hosts.require(&host_id)?;
        }
        self.turn_back(&id, "");
        let mut store = self.storage.stores.require(&id)?.clone();
        if store.has_files_on_a_filesystem() && store.host_id.is_empty() {
            store.host_id = host_id;
        }
        if store.has_disk() || store.has_files_on_a_filesystem() {
            self.work_on(store, Kind::Discard, None, 0);
        } else {
            self.remove_task(&store.host_id, &id);
            self.remove_store(&id);
        }
        Ok(id)
    }

    /// It stays for its owner to see, and comes back if that host turns up with it.
    pub(crate) fn lose_store(&mut self, store: Store, error: &str) {
        let lost_host_id = store.host_id.clone();
        self.put_store(Store { host_id: String::new(), lost_host_id, error: error.to_owned(), ..store });
    }
}
