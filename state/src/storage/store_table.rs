//! Volumes and shares, together called stores, with their indexes. Every change to one passes through here.

use std::collections::{BTreeMap, BTreeSet};

use gpucloud_common::Rejection;
use gpucloud_common::ids::HostId;
use gpucloud_common::text::quoted;
use smol_str::SmolStr;

use crate::store::Store;
use crate::table::unfile;
use crate::{Object, State, Table, Topic};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StoreKind {
    Share,
    Volume,
}

impl StoreKind {
    fn of(id: &str) -> Self {
        if id.starts_with("vol_") { Self::Volume } else { Self::Share }
    }

    pub fn noun(self) -> &'static str {
        match self {
            Self::Share => "share",
            Self::Volume => "volume",
        }
    }
}

impl Object for Store {
    type Id = SmolStr;
    const NOUN: &str = "volume or share";
    const LISTED_BY: &str = "volume list";

    fn id(&self) -> SmolStr {
        self.id.as_str().into()
    }
    fn name(&self) -> &str {
        &self.name
    }
    fn scope(&self) -> &str {
        &self.tenant_id
    }
}

impl Store {
    pub fn kind(&self) -> StoreKind {
        StoreKind::of(&self.id)
    }

    /// As "the volume data".
    pub fn title(&self) -> String {
        format!("the {} {}", self.kind().noun(), self.name)
    }

    /// It is a disk on some host, or on its way to one.
    pub fn has_disk(&self) -> bool {
        self.directory.is_none() && !self.host_id.is_empty()
    }

    /// With its snapshots.
    pub fn footprint_mib(&self) -> u32 {
        self.snapshots.iter().fold(self.size_mib, |sum, snapshot| sum.saturating_add(snapshot.size_mib))
    }

    /// Whether a VM on that host could use it without its being moved or made.
    pub fn is_at(&self, host_id: &str) -> bool {
        self.host_id == host_id || !self.filesystem_id.is_empty()
    }
}

#[derive(Default)]
pub struct StoreTable {
    /// By kind, since each has names of its own.
    tables: [Table<Store>; 2],
    by_host: BTreeMap<HostId, BTreeSet<SmolStr>>,
}

impl StoreTable {
    pub fn of_kind(&self, kind: StoreKind) -> &Table<Store> {
        &self.tables[kind as usize]
    }

    pub fn get(&self, id: &str) -> Option<&Store> {
        self.of_kind(StoreKind::of(id)).get(&id.into())
    }

    pub fn require(&self, id: &str) -> Result<&Store, Rejection> {
        self.of_kind(StoreKind::of(id)).require(id)
    }

    pub fn find(&self, kind: StoreKind, tenant_id: &str, name_or_id: &str) -> Result<&Store, Rejection> {
        let (noun, key) = (kind.noun(), name_or_id.trim());
        let missing = |_| format!("there is no {noun} {}; `gcloudctl {noun} list` shows them", quoted(key));
        self.of_kind(kind).find(tenant_id, key).map_err(missing).map_err(Rejection::not_found)
    }

    pub fn all(&self) -> impl Iterator<Item = &Store> {
        self.tables.iter().flat_map(Table::all)
    }

    pub fn on_host<'a>(&'a self, host_id: &str) -> impl Iterator<Item = &'a Store> + use<'a> {
        self.by_host.get(&host_id.into()).into_iter().flatten().filter_map(|id| self.get(id))
    }
}

impl State {
    pub(crate) fn put_store(&mut self, store: Store) {
        self.remove_store(&store.id);
        self.account_for_store(&store, 1);
        self.touch_host(&store.host_id);
        self.storage.stores.by_host.entry((&store.host_id).into()).or_default().insert(store.id());
        self.storage.stores.tables[store.kind() as usize].put(store);
    }

    pub(crate) fn remove_store(&mut self, id: &str) {
        self.tell_users_of(id);
        let Some(store) = self.storage.stores.tables[StoreKind::of(id) as usize].remove(&id.into()) else { return };
        self.account_for_store(&store, -1);
        self.market.stirred_meters.insert(store.id());
        self.touch_host(&store.host_id);
        unfile(&mut self.storage.stores.by_host, (&store.host_id).into(), &store.id());
    }

    /// Of a store, or of a VM's disk.
    pub(crate) fn tell_users_of(&mut self, id: &str) {
        let topics =
            self.compute.vms.using(id).flat_map(|vm| [Topic::Vm(vm.id()), Topic::Orders((&vm.host_id).into())]);
        self.changes.extend(topics);
    }
}
