//! Pools: whose hosts are whose, and who may use them.

use std::sync::LazyLock;

use gpucloud_api::link::Inventory;
use gpucloud_common::Rejection;
use gpucloud_common::ids::PoolId;

use crate::store::{Host, Pool, UpdatePool, Vm};
use crate::table::object;
use crate::{Applied, CLOUD, Object, State, not_found};

/// The name and the id of the operator's.
pub const DEFAULT_POOL: &str = "default";
/// The tenant that a cloud is founded with. It pays nothing in the operator's pool.
pub(crate) const OPERATORS_TENANT: &str = "default";
const MAX_PER_TENANT: usize = 16;
pub(crate) const MAX_HOSTS: usize = 2000;

object!(Pool, PoolId, "pool", "pool list", |it| (&it.name, &it.tenant_id));

impl Pool {
    pub fn is_operators(&self) -> bool {
        self.tenant_id == CLOUD
    }

    /// Whether it is another party's than the operator's or that tenant's.
    pub fn is_foreign_to(&self, tenant_id: &str) -> bool {
        !self.is_operators() && self.tenant_id != tenant_id
    }

    pub fn is_shown_to(&self, tenant_id: &str) -> bool {
        self.public || self.tenant_id == tenant_id || self.shared_tenant_ids.iter().any(|id| id == tenant_id)
    }

    pub fn admits(&self, tenant_id: &str) -> bool {
        self.is_shown_to(tenant_id) && self.barred_tenant_ids.iter().all(|id| id != tenant_id)
    }

    /// Whether a VM's owner has asked for it, by name or by naming none.
    pub fn is_asked_by(&self, vm: &Vm) -> bool {
        match vm.spec().pool_id.as_str() {
            "" => !self.is_foreign_to(&vm.tenant_id),
            id => id == self.id,
        }
    }
}

impl Host {
    /// The cloud takes such a host's word for nothing that concerns other hosts or pools.
    pub fn is_providers(&self) -> bool {
        self.pool != DEFAULT_POOL
    }
}

impl State {
    /// It is stored only once it has been changed.
    pub fn operators_pool(&self) -> &Pool {
        static UNCHANGED: LazyLock<Pool> = LazyLock::new(|| {
            let (id, name) = (DEFAULT_POOL.to_owned(), DEFAULT_POOL.to_owned());
            Pool { id, name, public: true, ..Pool::default() }
        });
        self.market.pools.get(&DEFAULT_POOL.into()).unwrap_or(&UNCHANGED)
    }

    /// By its name or its id.
    pub fn pool(&self, key: &str) -> Result<&Pool, Rejection> {
        let key = key.trim();
        let id = self.market.pool_ids.get(key).cloned().unwrap_or_else(|| key.into());
        let unchanged = || (key == DEFAULT_POOL).then(|| self.operators_pool());
        self.market.pools.get(&id).or_else(unchanged).ok_or_else(|| not_found::<Pool>(key))
    }

    /// The operator's first.
    pub fn all_pools(&self) -> impl Iterator<Item = &Pool> {
        [self.operators_pool()].into_iter().chain(self.market.pools.all().filter(|pool| !pool.is_operators()))
    }

    pub fn pool_of(&self, host: &Host) -> &Pool {
        self.market
            .pool_ids
            .get(&host.pool)
            .and_then(|id| self.market.pools.get(id))
            .unwrap_or_else(|| self.operators_pool())
    }

    pub fn hosts_in<'a>(&'a self, pool: &'a Pool) -> impl Iterator<Item = &'a Host> {
        let members = self.market.pool_hosts.range((pool.name.as_str().into(), "".into())..);
        members.take_while(|(name, _)| *name == pool.name).filter_map(|(_, id)| self.fleet.hosts.get(id))
    }

    pub fn is_foreign(&self, host: &Host, tenant_id: &str) -> bool {
        host.is_providers() && self.pool_of(host).is_foreign_to(tenant_id)
    }

    /// It pays nothing there, and takes GPUs back from spot renters.
    pub fn owns_pool(&self, tenant_id: &str, pool: &Pool) -> bool {
        match pool.is_operators() {
            true => self.access.tenants.get(&tenant_id.into()).is_some_and(|tenant| tenant.name == OPERATORS_TENANT),
            false => pool.tenant_id == tenant_id,
        }
    }

    /// Those of the hosts that may decide what the cloud's public images are.
    pub(crate) fn operators_inventories(&self) -> impl Iterator<Item = &Inventory> {
        self.fleet.hosts.all().filter(|host| !host.is_providers()).map(Host::inventory)
    }

    pub(crate) fn put_pool(&mut self, pool: Pool) {
        self.market.pool_ids.insert(pool.name.clone(), pool.id());
        self.market.pools.put(pool);
    }

    pub(crate) fn create_pool(&mut self, pool: Pool) -> Applied {
        self.access.tenants.require(&pool.tenant_id)?;
        if self.pool(&pool.name).is_ok() || self.pool(&pool.id).is_ok() {
            return Err(Rejection::already_exists(format!("the cloud has a pool {}; choose another name", pool.name)));
        }
        if self.market.pools.in_scope(&pool.tenant_id, "").count() >= MAX_PER_TENANT {
            return Err(Rejection::exhausted(format!("a tenant can have at most {MAX_PER_TENANT} pools")));
        }
        let id = pool.id.clone();
        self.put_pool(Pool { create_time_ms: self.now_ms, ..pool });
        Ok(id)
    }

    pub(crate) fn update_pool(&mut self, UpdatePool { old, pool }: UpdatePool) -> Applied {
        let pool = pool.unwrap_or_default();
        if Some(self.pool(&pool.id)?) != old.as_ref() {
            return Err(Rejection::stale("someone else changed the pool at the same time; try again"));
        }
        let id = pool.id.clone();
        self.put_pool(pool);
        self.stir_queue();
        Ok(id)
    }

    pub(crate) fn delete_pool(&mut self, id: &str) -> Applied {
        let pool = self.pool(id)?.clone();
        if pool.is_operators() {
            return Err(Rejection::wrong_state("the operator's pool cannot be deleted"));
        }
        if let Some(host) = self.hosts_in(&pool).next() {
            let (pool, host) = (&pool.name, host.name());
            return Err(Rejection::wrong_state(format!(
                "the pool {pool} still has the host {host}; `gcloudctl host remove {host}` takes it out"
            )));
        }
        for offer in self.market.offers.in_scope(id, "").map(Object::id).collect::<Vec<_>>() {
            self.market.offers.remove(&offer);
        }
        for token in self.fleet.join_tokens.all().filter(|it| it.pool_id == id).map(Object::id).collect::<Vec<_>>() {
            self.fleet.join_tokens.remove(&token);
        }
        self.market.pool_ids.remove(&pool.name);
        self.market.pools.remove(&pool.id());
        Ok(pool.id)
    }
}
