//! What `reconcile` does for volumes and shares, and what becomes of them and of tasks when a host or the past is lost.

use gpucloud_api::link::storage_order::Kind;
use gpucloud_api::link::{Holdings, StoreHolding, VmOrder};
use gpucloud_api::v1::Sizes;
use gpucloud_api::v1::volume::Snapshot;

use crate::State;
use crate::store::{Host, Orphan, Store, Task};

fn orphan_of(held: &StoreHolding) -> Orphan {
    let disk_mib = held.snapshots.values().fold(held.size_mib, |sum, mib| sum.saturating_add(*mib));
    let sizes = Some(Sizes { disk_mib, ..Sizes::default() });
    let order = Some(VmOrder { id: held.id.clone(), sizes, ..VmOrder::default() });
    Orphan { order, store: Some(held.clone()), ..Orphan::default() }
}

/// The store as its host has it.
fn adopted(store: &Store, host_id: &str, held: &StoreHolding) -> Store {
    let known = store.snapshots.iter().filter(|snapshot| held.snapshots.contains_key(&snapshot.id)).cloned();
    let unknown = held.snapshots.iter().filter(|(id, _)| store.find_snapshot(id).is_err());
    let found = |(id, mib): (&String, &u32)| Snapshot {
        id: id.clone(),
        name: id.replace('_', "-"),
        size_mib: *mib,
        create_time: None,
    };
    Store {
        host_id: host_id.to_owned(),
        size_mib: held.size_mib,
        made_mib: held.size_mib,
        snapshots: known.chain(unknown.map(found)).collect(),
        lost_host_id: String::new(),
        error: String::new(),
        ..store.clone()
    }
}

impl State {
    /// Whether the host may claim what the cloud has lost. After a restore, it may have been moved there since.
    pub(crate) fn may_claim(&self, host: &Host, tenant_id: &str, lost_host_id: &str) -> bool {
        let was_never_placed = lost_host_id.is_empty() && !self.is_foreign(host, tenant_id);
        self.has_used(host, tenant_id) && (host.unreconciled || was_never_placed || lost_host_id == host.id)
    }

    /// A provider's host can have nothing of a tenant that has never rented in its pool.
    pub(crate) fn has_used(&self, host: &Host, tenant_id: &str) -> bool {
        let tenant = self.access.tenants.get(&tenant_id.into());
        !self.is_foreign(host, tenant_id)
            || tenant.is_some_and(|tenant| tenant.pool_network_numbers.contains_key(&self.pool_of(host).id))
    }

    /// The host's orphans among its stores, and the stores that must change.
    pub(crate) fn compare_stores(&self, host: &Host, holdings: &Holdings) -> (Vec<Orphan>, Vec<Store>) {
        let (mut orphans, mut changed) = (Vec::new(), Vec::new());
        for held in &holdings.stores {
            let known = host.orphans.iter().find(|orphan| orphan.order().id == held.id);
            match self.storage.stores.get(&held.id).filter(|store| store.directory.is_none()) {
                _ if self.storage.tasks.get(&host.id, &held.id).is_some() => orphans.extend(known.cloned()),
                Some(store) if store.host_id == host.id && !host.unreconciled => {}
                Some(it)
                    if it.host_id == host.id
                        || (!it.has_disk() && self.may_claim(host, &it.tenant_id, &it.lost_host_id)) =>
                {
                    changed.push(adopted(it, &host.id, held));
                }
                _ => orphans.push(orphan_of(held)),
            }
        }
        (orphans, changed)
    }

    pub(crate) fn lose_missing_stores(&mut self, host: &Host, holdings: &Holdings) {
        let is_missing = |store: &&Store| store.has_disk() && holdings.stores.iter().all(|held| held.id != store.id);
        for store in self.storage.stores.on_host(&host.id).filter(is_missing).cloned().collect::<Vec<_>>() {
            self.lose_store(store, "its host no longer has it; it was probably deleted or moved after the backup");
        }
    }

    /// Returns whether the orphan is a store that `loser` has lost.
    pub(crate) fn claim_store(&mut self, loser: &str, holder: &str, orphan: &Orphan) -> bool {
        let may_have =
            |store: &Store| self.fleet.hosts.require(holder).is_ok_and(|it| self.has_used(it, &store.tenant_id));
        let lost =
            self.storage.stores.get(&orphan.order().id).filter(|store| store.lost_host_id == loser && may_have(store));
        let found = lost.zip(orphan.store.as_ref()).map(|(store, held)| adopted(store, holder, held));
        found.map(|store| self.put_store(store)).is_some()
    }

    pub(crate) fn forget_orphan(&mut self, host_id: &str, id: &str) {
        let has_it = |host: &&Host| host.orphans.iter().any(|orphan| orphan.order().id == id);
        if let Some(mut host) = self.fleet.hosts.get(&host_id.into()).filter(has_it).cloned() {
            host.orphans.retain(|orphan| orphan.order().id != id);
            self.put_host(host);
        }
    }

    /// The host has refused to delete this orphan, so it is no longer being deleted.
    pub(crate) fn keep_orphan(&mut self, host_id: &str, id: &str) {
        let Some(mut host) = self.fleet.hosts.get(&host_id.into()).cloned() else { return };
        if let Some(orphan) = host.orphans.iter_mut().find(|orphan| orphan.deleting && orphan.order().id == id) {
            orphan.deleting = false;
            self.put_host(host);
        }
    }

    /// Fails those that `is_void` picks, and leaves no host an order for them.
    pub(crate) fn drop_tasks(&mut self, is_void: impl Fn(&Task) -> bool, cause: &str) {
        let void = |state: &Self| state.storage.tasks.all().filter(|task| is_void(task)).cloned().collect::<Vec<_>>();
        for task in void(self).iter().filter(|task| task.kind() != Kind::Keep) {
            self.fail(task, cause);
        }
        void(self).iter().for_each(|task| self.remove_task(&task.host_id, &task.order().id));
    }

    pub(crate) fn give_up_stores_of(&mut self, host: &Host, reason: &str) {
        let doomed = self.storage.tasks.on_host(&host.id).filter(|task| task.kind() == Kind::Discard);
        let is_here =
            |id: &String| self.storage.stores.get(id).is_some_and(|store| store.has_disk() && store.host_id == host.id);
        for id in doomed.map(|task| task.order().id.clone()).filter(is_here).collect::<Vec<_>>() {
            self.remove_store(&id);
        }
        self.drop_tasks(|task| [&task.host_id, &task.from_host_id].contains(&&host.id), "the host was removed");
        for store in self.storage.stores.on_host(&host.id).cloned().collect::<Vec<_>>() {
            self.lose_store(store, reason);
        }
    }
}
