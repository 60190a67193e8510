//! The work that hosts do on stores and on VMs' disks: at most one task for each of those on each host.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use gpucloud_api::link::storage_order::Kind;
use gpucloud_api::link::{StorageOrder, StorageReport};
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_common::ids::HostId;
use smol_str::SmolStr;

use crate::store::vm::Claim;
use crate::store::{Happening, ReportStorage, Store, Task};
use crate::{Applied, Object, State, Topic};

impl Task {
    pub fn order(&self) -> &StorageOrder {
        static EMPTY: LazyLock<StorageOrder> = LazyLock::new(StorageOrder::default);
        self.order.as_ref().unwrap_or(&EMPTY)
    }

    pub fn kind(&self) -> Kind {
        self.order().kind()
    }
}

#[derive(Default)]
pub struct Tasks(BTreeMap<HostId, BTreeMap<SmolStr, Task>>);

impl Tasks {
    pub fn get(&self, host_id: &str, id: &str) -> Option<&Task> {
        self.0.get(&host_id.into())?.get(id)
    }

    pub fn on_host<'a>(&'a self, host_id: &str) -> impl Iterator<Item = &'a Task> + use<'a> {
        self.0.get(&host_id.into()).into_iter().flat_map(BTreeMap::values)
    }

    pub fn all(&self) -> impl Iterator<Item = &Task> {
        self.0.values().flat_map(BTreeMap::values)
    }
}

impl State {
    pub fn host_name(&self, id: &str) -> &str {
        self.fleet.hosts.get(&id.into()).map_or("", Object::name)
    }

    /// For people.
    pub fn doing(&self, task: &Task) -> String {
        let work = match task.kind() {
            Kind::Receive => format!("moving to {}: {}%", self.host_name(&task.host_id), task.percent),
            Kind::Make => "being made".to_owned(),
            Kind::Grow => "growing".to_owned(),
            Kind::Snapshot => "taking a snapshot".to_owned(),
            Kind::Restore => "being restored".to_owned(),
            Kind::DropSnapshot => "deleting a snapshot".to_owned(),
            Kind::Discard | Kind::Keep | Kind::Unspecified => "being deleted".to_owned(),
        };
        let hosts = [&task.host_id, &task.from_host_id].into_iter().filter_map(|id| self.fleet.hosts.get(&id.into()));
        let silent = hosts.filter(|host| host.unreachable).map(|host| format!(", once {} is back", host.name()));
        work + &silent.collect::<String>()
    }

    pub(crate) fn put_task(&mut self, task: Task) {
        self.remove_task(&task.host_id, &task.order().id);
        self.storage.tasks.0.entry((&task.host_id).into()).or_default().insert(task.order().id.as_str().into(), task);
    }

    pub(crate) fn remove_task(&mut self, host_id: &str, id: &str) {
        self.touch_host(host_id);
        self.tell_users_of(id);
        self.changes.push(Topic::Orders(host_id.into()));
        self.storage.tasks.0.get_mut(&host_id.into()).and_then(|tasks| tasks.remove(id));
    }

    /// Of a copy that nothing counts on.
    pub(crate) fn discard(&mut self, host_id: &str, id: &str, reserved_mib: u32) {
        let (id, step) = (id.to_owned(), self.cloud.revision);
        let order = Some(StorageOrder { id, step, kind: Kind::Discard.into(), ..StorageOrder::default() });
        self.put_task(Task { host_id: host_id.to_owned(), order, reserved_mib, ..Task::default() });
    }

    /// The task that a report would change. Other reports stay out of the log.
    pub fn task_changed_by(&self, host_id: &str, report: &StorageReport) -> Option<&Task> {
        let task = self.storage.tasks.get(host_id, &report.id).filter(|task| task.order().step == report.step)?;
        (task.kind() != Kind::Keep && (report.has_ended || report.percent > task.percent)).then_some(task)
    }

    pub(crate) fn report_storage(&mut self, ReportStorage { host_id, report }: ReportStorage) -> Applied {
        let report = report.unwrap_or_default();
        match self.task_changed_by(&host_id, &report).cloned() {
            Some(task) if !report.has_ended => self.put_task(Task { percent: report.percent, ..task }),
            Some(task) if report.error.is_empty() => self.complete(&task),
            Some(task) => self.fail(&task, &report.error),
            None => {}
        }
        Ok(host_id)
    }

    /// The task's store, unless the task concerns a copy that is left over.
    fn store_of(&self, task: &Task) -> Option<Store> {
        let mut store =
            self.storage.stores.get(&task.order().id).filter(|store| store.host_id == task.host_id)?.clone();
        if !store.filesystem_id.is_empty() {
            store.host_id.clear();
        }
        Some(store)
    }

    fn complete(&mut self, task: &Task) {
        let StorageOrder { id, snapshot_ids, .. } = task.order();
        self.remove_task(&task.host_id, id);
        match (task.kind(), self.store_of(task)) {
            // Only now, with a verified copy on record.
            (Kind::Receive, _) => self.discard(&task.from_host_id, id, self.footprint_mib(id)),
            (Kind::Discard, Some(_)) => self.remove_store(id),
            (Kind::Discard, None) => self.forget_orphan(&task.host_id, id),
            (kind, Some(mut store)) => {
                store.snapshots.retain(|snapshot| kind != Kind::DropSnapshot || !snapshot_ids.contains(&snapshot.id));
                self.put_store(Store { made_mib: store.size_mib, ..store });
                if kind == Kind::Grow {
                    self.refit(id);
                }
            }
            (_, None) => {}
        }
        for host_id in self.compute.vms.using(id).map(|vm| vm.host_id.clone()).collect::<Vec<_>>() {
            self.start_those_that_fit(&host_id);
        }
    }

    /// Puts things back as they were before the task.
    pub(crate) fn fail(&mut self, task: &Task, cause: &str) {
        let StorageOrder { id, snapshot_ids, .. } = task.order();
        if let Ok(owned) = self.possession(id) {
            self.observe(Happening::to(&owned, "fail").because(cause));
        }
        if task.kind() == Kind::Receive {
            return self.turn_back(id, &format!("the move to {} failed: {cause}", self.host_name(&task.host_id)));
        }
        self.remove_task(&task.host_id, id);
        self.keep_orphan(&task.host_id, id);
        let Some(old) = self.store_of(task) else { return };
        let mut store = Store { error: cause.to_owned(), ..old };
        match task.kind() {
            Kind::Make if store.directory.is_some() => {
                (store.host_id, store.lost_host_id) = (String::new(), task.host_id.clone());
            }
            Kind::Make => {
                store.host_id.clear();
                self.discard(&task.host_id, id, 0);
            }
            Kind::Grow => store.size_mib = store.made_mib,
            Kind::Snapshot => store.snapshots.retain(|snapshot| !snapshot_ids.contains(&snapshot.id)),
            _ => {}
        }
        let reason = format!("{}: {cause}", store.title());
        self.put_store(store);
        self.disappoint_users_of(id, &reason);
    }

    /// Those that wait for it to start, or to attach it.
    pub(crate) fn disappoint_users_of(&mut self, id: &str, reason: &str) {
        for mut vm in self.compute.vms.using(id).cloned().collect::<Vec<_>>() {
            if vm.claim() == Claim::Reserved {
                self.turn_away(vm, VmState::Failed, reason);
            } else if vm.claim() == Claim::Held && self.storage.stores.get(id).is_some_and(|it| !it.is_at(&vm.host_id))
            {
                vm.volumes.retain(|attachment| attachment.volume_id != id);
                self.put_vm(vm);
            }
        }
    }
}
