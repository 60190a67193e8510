//! Tenants.

use gpucloud_api::v1::{IoLimits, UpdateTenantRequest};
use gpucloud_common::Rejection;
use gpucloud_common::ids::TenantId;

use crate::store::Tenant;
use crate::table::object;
use crate::{Applied, CLOUD, Object, State, Topic};

const DEFAULT_REQUESTS_PER_SECOND: u32 = 100;

object!(Tenant, TenantId, "tenant", "tenant list", |it| (&it.name, CLOUD));

impl Tenant {
    pub fn queue_weight(&self) -> u32 {
        self.weight.unwrap_or(1)
    }

    pub fn rate(&self) -> u32 {
        self.requests_per_second.unwrap_or(DEFAULT_REQUESTS_PER_SECOND)
    }
}

/// `old`, with the fields that `change` sets.
pub fn changed_limits(old: Option<IoLimits>, change: Option<IoLimits>) -> Option<IoLimits> {
    let (old, change) = (old.unwrap_or_default(), change.unwrap_or_default());
    let pick = |field: fn(IoLimits) -> Option<u32>| field(change).or(field(old)).filter(|limit| *limit > 0);
    let limits = IoLimits {
        net_mbit_per_s: pick(|limits| limits.net_mbit_per_s),
        disk_mib_per_s: pick(|limits| limits.disk_mib_per_s),
        disk_iops: pick(|limits| limits.disk_iops),
    };
    Some(limits).filter(|limits| *limits != IoLimits::default())
}

impl State {
    pub fn tenant_name(&self, id: &str) -> String {
        self.access.tenants.get(&id.into()).map_or("", Object::name).to_owned()
    }

    pub(crate) fn create_tenant(&mut self, tenant: Tenant) -> Applied {
        self.access.tenants.check_name(&tenant)?;
        let id = tenant.id.clone();
        if tenant.name == crate::market::pool::OPERATORS_TENANT {
            self.fleet.touched_hosts.get_mut().unwrap().extend(self.fleet.hosts.all().map(Object::id));
        }
        self.access.tenants.put(tenant);
        if self.access.tenants.all().take(3).count() == 2 {
            // Hosts now need the images for scrub VMs.
            self.changes.push(Topic::Surroundings);
        }
        Ok(id)
    }

    pub(crate) fn update_tenant(&mut self, update: UpdateTenantRequest) -> Applied {
        let old = self.access.tenants.require(&update.tenant)?.clone();
        self.access.tenants.put(Tenant {
            requests_per_second: update.requests_per_second.or(old.requests_per_second),
            allowed_ranges: update.allowed_ranges.map_or(old.allowed_ranges, |ranges| ranges.values),
            bridge: update.bridge.unwrap_or(old.bridge),
            vm_limits: changed_limits(old.vm_limits, update.vm_limits),
            weight: update.weight.or(old.weight),
            ..old
        });
        self.renew_orders_of(&update.tenant);
        Ok(update.tenant)
    }

    pub(crate) fn delete_tenant(&mut self, id: &str) -> Applied {
        let name = &self.access.tenants.require(id)?.name;
        if let Some(owned) = self.possessions(id).chain(self.images_of(id).map(Into::into)).next() {
            return Err(Rejection::wrong_state(format!(
                "the tenant {name} still has the {} {}; delete its clusters, VMs, volumes, shares and images first",
                owned.kind, owned.name
            )));
        }
        self.check_settled(id)?;
        if self.access.tenants.all().nth(1).is_none() {
            return Err(Rejection::wrong_state("it is the cloud's only tenant; create another first"));
        }
        self.access.tenants.remove(&id.into());
        self.delete_webhooks_of(id);
        for user in self.access.users.members(id, "").cloned().collect::<Vec<_>>() {
            self.put_user(user.without(id));
        }
        Ok(id.to_owned())
    }
}
