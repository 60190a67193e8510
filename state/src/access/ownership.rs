//! Who owns what. What a removed user owned keeps that user's name, and has no owner until an admin gives it one.

use gpucloud_api::v1::Possession;
use gpucloud_common::Rejection;

use crate::store::{Cluster, SetOwner, Store, User, Vm};
use crate::{Applied, State, StoreKind};

pub struct Owned<'a> {
    pub kind: &'static str,
    pub id: &'a str,
    pub name: &'a str,
    pub tenant_id: &'a str,
    /// Empty once the owner has been removed.
    pub owner_id: &'a str,
    pub former_owner: &'a str,
}

impl Vm {
    pub fn owned(&self) -> Owned<'_> {
        let Self { id, name, tenant_id, owner_id, former_owner, .. } = self;
        Owned { kind: "vm", id, name, tenant_id, owner_id, former_owner }
    }
}

impl Store {
    pub fn owned(&self) -> Owned<'_> {
        let Self { id, name, tenant_id, owner_id, former_owner, .. } = self;
        Owned { kind: self.kind().noun(), id, name, tenant_id, owner_id, former_owner }
    }
}

impl State {
    /// By kind and name.
    pub fn possessions<'a>(&'a self, tenant_id: &'a str) -> impl Iterator<Item = Owned<'a>> {
        let stores = |kind| self.storage.stores.of_kind(kind).in_scope(tenant_id, "").map(Store::owned);
        let clusters = self.kubernetes.clusters.in_scope(tenant_id, "").map(Cluster::owned);
        clusters
            .chain(stores(StoreKind::Share))
            .chain(self.compute.vms.in_scope(tenant_id, "").map(Vm::owned))
            .chain(stores(StoreKind::Volume))
    }

    pub fn find_possession(&self, tenant_id: &str, kind: &str, name_or_id: &str) -> Result<Owned<'_>, Rejection> {
        match kind.trim() {
            "vm" => self.compute.vms.find(tenant_id, name_or_id).map(Vm::owned),
            "volume" => self.storage.stores.find(StoreKind::Volume, tenant_id, name_or_id).map(Store::owned),
            "share" => self.storage.stores.find(StoreKind::Share, tenant_id, name_or_id).map(Store::owned),
            "cluster" => self.kubernetes.clusters.find(tenant_id, name_or_id).map(Cluster::owned),
            _ => Err(Rejection::invalid("the kind must be vm, volume, share or cluster")),
        }
    }

    pub fn possession(&self, id: &str) -> Result<Owned<'_>, Rejection> {
        let other = self
            .storage
            .stores
            .get(id)
            .map(Store::owned)
            .or_else(|| self.kubernetes.clusters.get(&id.into()).map(Cluster::owned));
        other.map_or_else(|| self.compute.vms.require(id).map(Vm::owned), Ok)
    }

    pub fn owner_name(&self, owned: &Owned) -> String {
        self.access.users.get(&owned.owner_id.into()).map_or(owned.former_owner, |user| &user.name).to_owned()
    }

    pub fn possession_view(&self, owned: &Owned) -> Possession {
        let (kind, id, name) = (owned.kind.to_owned(), owned.id.to_owned(), owned.name.to_owned());
        Possession { kind, id, name, owner: self.owner_name(owned) }
    }

    /// Its tenant or its owner may have been removed since the request was let in.
    pub(crate) fn check_may_own(&self, owned: &Owned) -> Result<(), Rejection> {
        let role =
            self.access.users.require(owned.owner_id)?.role_in(&self.access.tenants.require(owned.tenant_id)?.id);
        role.map(drop).ok_or_else(|| Rejection::not_found("that user has been removed"))
    }

    pub(crate) fn set_owner(&mut self, SetOwner { id, user_id }: SetOwner) -> Applied {
        self.check_may_own(&Owned { owner_id: &user_id, ..self.possession(&id)? })?;
        self.hand_over(&id, user_id, String::new());
        Ok(id)
    }

    pub(crate) fn dispossess(&mut self, user: &User, tenant_id: &str) {
        let keys: Vec<_> = self.keys_of(&user.id, tenant_id).cloned().collect();
        self.withdraw_keys(|vm, key| vm.tenant_id == tenant_id && (vm.owner_id == user.id || keys.contains(key)));
        let left = self.possessions(tenant_id).filter(|owned| owned.owner_id == user.id);
        for id in left.map(|owned| owned.id.to_owned()).collect::<Vec<_>>() {
            self.hand_over(&id, String::new(), user.name.clone());
        }
        if let Some(tenant) = self.access.tenants.get_mut(&tenant_id.into()) {
            tenant.quotas.remove(&user.id);
            tenant.recent_use.remove(&user.id);
        }
    }

    fn hand_over(&mut self, id: &str, owner_id: String, former_owner: String) {
        let was_given = self.runs_protocol(2);
        if let Ok(vm) = self.compute.vms.require(id) {
            self.put_vm(Vm { owner_id, former_owner, was_given, ..vm.clone() });
        } else if let Some(store) = self.storage.stores.get(id) {
            self.put_store(Store { owner_id, former_owner, ..store.clone() });
        } else if let Ok(cluster) = self.kubernetes.clusters.require(id) {
            let control_plane = cluster.control_plane.clone().map(|vm| Vm { was_given, ..vm });
            self.kubernetes.clusters.put(Cluster { owner_id, former_owner, control_plane, ..cluster.clone() });
        }
    }
}
