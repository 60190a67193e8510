//! Quotas. Whatever takes more checks them, both when it is decided and when it is applied.

use std::collections::BTreeMap;

use gpucloud_api::v1::amounts::OfModel;
use gpucloud_api::v1::{Amounts, GpuModel};
use gpucloud_common::Rejection;
use gpucloud_common::units::format_mib;

use super::usage::{Usage, WHOLE_TENANT, payers};
use crate::store::SetQuota;
use crate::{Applied, Owned, State};

const MAX_MODELS: usize = 64;

/// What is to be added.
#[derive(Clone, Copy, Default)]
pub struct Demand<'a> {
    pub spot: bool,
    /// Each with its model, or "" where that is still open.
    pub gpus: &'a [(&'a str, u32)],
    pub disk_mib: u32,
}

/// By its name alone, since no command may depend on the catalogue.
pub fn covers(selector: &str, model: &str) -> bool {
    GpuModel { name: model.to_owned(), ..GpuModel::default() }.matches(selector)
}

impl Usage {
    /// Of all models with "".
    pub fn on_demand(&self, selector: &str) -> i64 {
        self.on_demand_gpus
            .iter()
            .filter(|(model, _)| selector.is_empty() || covers(selector, model))
            .map(|(_, gpus)| gpus)
            .sum()
    }
}

fn excess(quota: &Amounts, usage: &Usage, demand: Demand) -> Option<String> {
    let more = |selector: &str| {
        demand
            .gpus
            .iter()
            .filter(|(model, _)| selector.is_empty() || covers(selector, model))
            .map(|(_, gpus)| gpus)
            .sum::<u32>()
    };
    let is_over = |limit: u32, used: i64, more: u32| more > 0 && used + i64::from(more) > limit.into();
    let of_gpus = |what: &str, limit: Option<u32>, used: i64, more: u32| {
        limit
            .filter(|limit| is_over(*limit, used, more))
            .map(|limit| format!("{limit} {what}: {used} in use, and this takes {more}"))
    };
    let of_model = |it: &OfModel| {
        of_gpus(&format!("on-demand {}", it.model), it.gpus, usage.on_demand(&it.model), more(&it.model))
    };
    let gpus = match demand.spot {
        true => of_gpus("spot GPUs", quota.spot_gpus, usage.spot_gpus, more("")),
        false => of_gpus("on-demand GPUs", quota.gpus, usage.on_demand(""), more(""))
            .or_else(|| quota.models.iter().find_map(of_model)),
    };
    gpus.or_else(|| {
        let limit = quota.disk_mib.filter(|limit| is_over(*limit, usage.disk_mib, demand.disk_mib))?;
        let [limit, used, more] =
            [limit, usage.disk_mib.try_into().unwrap_or(u32::MAX), demand.disk_mib].map(format_mib);
        Some(format!("{limit} of disk: {used} in use, and this takes {more}"))
    })
}

impl State {
    fn quotas_over<'a>(&'a self, owned: &Owned<'a>) -> impl Iterator<Item = (&'a str, &'a Amounts)> {
        let quotas = self.access.tenants.get(&owned.tenant_id.into()).map(|tenant| &tenant.quotas);
        payers(owned.owner_id).filter_map(move |user_id| Some((user_id, quotas?.get(user_id)?)))
    }

    fn check_against<'a>(
        &self,
        owned: &Owned,
        demand: Demand,
        usage: impl Fn(&str) -> &'a Usage,
    ) -> Result<(), Rejection> {
        for (user_id, quota) in self.quotas_over(owned) {
            let Some(excess) = excess(quota, usage(user_id), demand) else { continue };
            let whose = if user_id == WHOLE_TENANT { "the tenant".to_owned() } else { self.owner_name(owned) };
            return Err(Rejection::exhausted(format!("over {whose}'s quota of {excess}. See `gcloudctl quota list`")));
        }
        Ok(())
    }

    pub fn check_quota(&self, owned: &Owned, demand: Demand) -> Result<(), Rejection> {
        self.check_against(owned, demand, |user_id| self.usages.of(owned.tenant_id, user_id))
    }

    /// Whether it would be within them with nothing else in use.
    pub fn check_quota_ever(&self, owned: &Owned, demand: Demand) -> Result<(), Rejection> {
        let none = Usage::default();
        self.check_against(owned, demand, |_| &none)
    }

    pub fn check_disk_quota(&self, owned: &Owned, disk_mib: u32) -> Result<(), Rejection> {
        self.check_quota(owned, Demand { disk_mib, ..Demand::default() })
    }

    pub fn disk_allowance_mib(&self, owned: &Owned) -> Option<u32> {
        let left = |(user_id, quota): (&str, &Amounts)| {
            Some(i64::from(quota.disk_mib?) - self.usages.of(owned.tenant_id, user_id).disk_mib)
        };
        self.quotas_over(owned).filter_map(left).min().map(|mib| mib.try_into().unwrap_or(0))
    }

    pub(crate) fn set_quota(&mut self, SetQuota { tenant_id, user_id, change }: SetQuota) -> Applied {
        let (mut tenant, change) = (self.access.tenants.require(&tenant_id)?.clone(), change.unwrap_or_default());
        let (old, set) = (tenant.quotas.remove(&user_id).unwrap_or_default(), change.set.unwrap_or_default());
        let mut models: BTreeMap<_, _> =
            old.models.into_iter().chain(set.models).map(|it| (it.model.clone(), it)).collect();
        models.retain(|_, it| it.gpus.is_some());
        if models.len() > MAX_MODELS {
            return Err(Rejection::invalid(format!("a quota can name at most {MAX_MODELS} models")));
        }
        let quota = Amounts {
            gpus: set.gpus.or(old.gpus).filter(|_| !change.lift_gpus),
            models: models.into_values().collect(),
            spot_gpus: set.spot_gpus.or(old.spot_gpus).filter(|_| !change.lift_spot_gpus),
            disk_mib: set.disk_mib.or(old.disk_mib).filter(|_| !change.lift_disk),
        };
        tenant.quotas.extend((quota != Amounts::default()).then(|| (user_id.clone(), quota)));
        self.access.tenants.put(tenant);
        self.stir_queue();
        Ok(user_id)
    }
}
