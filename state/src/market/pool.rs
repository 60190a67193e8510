//! Pools: who owns which hosts, and who may use them.

use std::sync::LazyLock;

use gpucloud_common::Rejection;
use gpucloud_common::ids::{PoolId, TenantId};

use crate::access::tenant::OPERATORS_TENANT;
use crate::proto::UpdatePool;
use crate::table::impl_object;
use crate::{Access, Applied, CLOUD, Host, Market, Object, State, Vm, not_found};

/// The name and the id of the operator's pool.
pub const DEFAULT_POOL: &str = "default";
const MAX_PER_TENANT: usize = 16;

/// A group of hosts with one owner.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pool {
    pub id: PoolId,
    pub name: String,
    /// The operator's pool has no provider.
    pub provider_id: Option<TenantId>,
    pub create_time_ms: i64,
    pub public: bool,
    pub shared_tenant_ids: Vec<TenantId>,
    /// The tenants that the provider has evicted for abuse.
    pub barred_tenant_ids: Vec<TenantId>,
    /// What the provider pays for electricity.
    pub tariff_micros: i64,
    pub hardware_cost_micros: i64,
}

impl_object!(Pool, PoolId, "pool", "pool list", |pool| (&pool.name, pool.provider_id.as_deref().unwrap_or(CLOUD)));

impl Pool {
    pub fn is_operators(&self) -> bool {
        self.provider_id.is_none()
    }

    pub fn is_provided_by(&self, tenant_id: &str) -> bool {
        self.provider_id.as_deref() == Some(tenant_id)
    }

    /// Whether the pool belongs neither to the operator nor to that tenant.
    pub fn is_foreign_to(&self, tenant_id: &str) -> bool {
        !self.is_operators() && !self.is_provided_by(tenant_id)
    }

    pub fn is_shown_to(&self, tenant_id: &str) -> bool {
        self.public || self.is_provided_by(tenant_id) || self.shared_tenant_ids.iter().any(|id| id == tenant_id)
    }

    pub fn admits(&self, tenant_id: &str) -> bool {
        self.is_shown_to(tenant_id) && self.barred_tenant_ids.iter().all(|id| id != tenant_id)
    }

    /// Whether the VM's spec asks for this pool. A spec that names no pool asks for any pool that is not foreign.
    pub fn is_requested_by(&self, vm: &Vm) -> bool {
        match vm.spec.pool_id.as_str() {
            "" => !self.is_foreign_to(&vm.tenant_id),
            id => self.id == id,
        }
    }
}

impl Market {
    /// The operator's pool is stored only once it has been changed.
    pub fn operators_pool(&self) -> &Pool {
        static UNCHANGED: LazyLock<Pool> = LazyLock::new(|| Pool {
            id: DEFAULT_POOL.into(),
            name: DEFAULT_POOL.to_owned(),
            public: true,
            ..Pool::default()
        });
        self.pools.get(&DEFAULT_POOL.into()).unwrap_or(&UNCHANGED)
    }

    /// Looks up a pool by its name or its id.
    pub fn find_pool(&self, key: &str) -> Result<&Pool, Rejection> {
        let key = key.trim();
        let id = self.pool_ids.get(key).cloned().unwrap_or_else(|| key.into());
        let unchanged = || if key == DEFAULT_POOL { Some(self.operators_pool()) } else { None };
        self.pools.get(&id).or_else(unchanged).ok_or_else(|| not_found::<Pool>(key))
    }

    /// Returns all pools, the operator's first.
    pub fn all_pools(&self) -> impl Iterator<Item = &Pool> {
        [self.operators_pool()].into_iter().chain(self.pools.all().filter(|pool| !pool.is_operators()))
    }

    pub fn pool_of(&self, host: &Host) -> &Pool {
        self.pool_ids.get(&host.pool_name).and_then(|id| self.pools.get(id)).unwrap_or_else(|| self.operators_pool())
    }

    /// Whether the host belongs neither to the operator nor to that tenant.
    pub fn is_foreign(&self, host: &Host, tenant_id: &str) -> bool {
        host.belongs_to_provider() && self.pool_of(host).is_foreign_to(tenant_id)
    }

    /// Returns where events about the pool are filed: under its provider, or under the whole cloud.
    pub(crate) fn audit_scope_of(&self, name_or_id: &str) -> &str {
        self.find_pool(name_or_id).map_or(CLOUD, Pool::scope)
    }

    pub(crate) fn put_pool(&mut self, pool: Pool) {
        self.pool_ids.insert(pool.name.clone(), pool.id());
        self.pools.put(pool);
    }
}

impl Access {
    /// A pool's owner pays nothing there, and can take GPUs back from spot renters.
    pub fn owns_pool(&self, tenant_id: &str, pool: &Pool) -> bool {
        match &pool.provider_id {
            Some(provider_id) => provider_id == tenant_id,
            None => self.tenants.name_of(tenant_id) == OPERATORS_TENANT,
        }
    }
}

impl State {
    pub fn hosts_in<'a>(&'a self, pool: &'a Pool) -> impl Iterator<Item = &'a Host> {
        let members = self.market.pool_hosts.range((pool.name.as_str().into(), "".into())..);
        members.take_while(|(name, _)| *name == pool.name).filter_map(|(_, id)| self.fleet.hosts.get(id))
    }

    pub(crate) fn create_pool(&mut self, pool: Pool) -> Applied {
        self.access.tenants.require(pool.scope())?;
        if self.market.find_pool(&pool.name).is_ok() || self.market.find_pool(&pool.id).is_ok() {
            return Err(Rejection::already_exists(format!("the cloud has a pool {}; choose another name", pool.name)));
        }
        if self.market.pools.in_scope(pool.scope(), "").count() >= MAX_PER_TENANT {
            return Err(Rejection::exhausted(format!(
                "a tenant can have at most {MAX_PER_TENANT} pools; delete one first"
            )));
        }
        let id = pool.id.to_string();
        self.market.put_pool(Pool { create_time_ms: self.now_ms, ..pool });
        Ok(id)
    }

    pub(crate) fn update_pool(&mut self, UpdatePool { old, pool }: UpdatePool) -> Applied {
        let old = old.map(Pool::from);
        let pool = Pool::from(pool.unwrap_or_default());
        if Some(self.market.find_pool(&pool.id)?) != old.as_ref() {
            return Err(Rejection::stale("someone else changed the pool at the same time; try again"));
        }
        let id = pool.id.to_string();
        self.market.put_pool(pool);
        self.wake_queue();
        Ok(id)
    }

    pub(crate) fn delete_pool(&mut self, id: &str) -> Applied {
        let pool = self.market.find_pool(id)?.clone();
        if pool.is_operators() {
            return Err(Rejection::wrong_state("the operator's pool cannot be deleted"));
        }
        if let Some(host) = self.hosts_in(&pool).next() {
            let pool = &pool.name;
            let host = host.name();
            return Err(Rejection::wrong_state(format!(
                "the pool {pool} still has the host {host}; `gcloudctl host remove {host}` takes it out"
            )));
        }
        self.market.offers.remove_scope(id);
        self.fleet.join_tokens.remove_where(|token| token.pool_id.as_deref() == Some(id));
        self.market.pool_ids.remove(&pool.name);
        self.market.pools.remove(&pool.id);
        Ok(pool.id.into())
    }
}
