//! Quotas. A request that takes more GPUs or disk is checked twice: when it is decided, and when it is applied.

use std::collections::BTreeMap;

use gpucloud_api::v1::amounts::OfModel;
use gpucloud_api::v1::{Amounts, GpuModel, QuotaChange};
use gpucloud_common::Rejection;
use gpucloud_common::units::format_mib;

use crate::proto::SetQuota;
use crate::rules::usage::usage_keys;
use crate::{Access, Applied, Owned, State, Usage, WHOLE_TENANT};

const MAX_MODELS: usize = 64;
const ALL_MODELS: &str = "";

/// What a request would add to a tenant's and a user's usage.
#[derive(Clone, Copy, Default)]
pub struct Demand<'a> {
    pub spot: bool,
    /// The numbers of GPUs by model. The model is "" while it is not chosen yet.
    pub gpus: &'a [(&'a str, u32)],
    pub disk_mib: u32,
}

/// This goes by the model's name alone, because no command may depend on the catalogue.
pub fn selector_matches(selector: &str, model: &str) -> bool {
    GpuModel { name: model.to_owned(), ..GpuModel::default() }.matches(selector)
}

fn counts_for(selector: &str, model: &str) -> bool {
    selector == ALL_MODELS || selector_matches(selector, model)
}

impl Usage {
    /// Counts the on-demand GPUs of the selected models. An empty selector counts all models.
    pub fn on_demand(&self, selector: &str) -> i64 {
        self.on_demand_gpus.iter().filter(|(model, _)| counts_for(selector, model)).map(|(_, gpus)| gpus).sum()
    }
}

impl Demand<'_> {
    fn gpus_of(&self, selector: &str) -> u32 {
        self.gpus.iter().filter(|(model, _)| counts_for(selector, model)).map(|(_, gpus)| gpus).sum()
    }
}

fn exceeds(limit: u32, used: i64, more: u32) -> bool {
    more > 0 && used + i64::from(more) > limit.into()
}

/// One limit on GPUs in a quota, and how much of it is left.
pub struct GpuLimit<'a> {
    /// The user's id or [`WHOLE_TENANT`], and the models that count. The limit on spot GPUs has no models.
    pub key: (&'a str, Option<&'a str>),
    pub gpus_left: i64,
}

/// A quota that a demand would exceed. Each amount is written as a message shows it.
struct Excess {
    quota: String,
    used: String,
    more: String,
}

/// Describes the first GPU limit that the demand would exceed.
fn describe_gpu_excess(quota: &Amounts, usage: &Usage, demand: Demand) -> Option<Excess> {
    let check = |what: &str, limit: Option<u32>, used: i64, more: u32| {
        let limit = limit.filter(|limit| exceeds(*limit, used, more))?;
        Some(Excess { quota: format!("{limit} {what}"), used: used.to_string(), more: more.to_string() })
    };
    if demand.spot {
        return check("spot GPUs", quota.spot_gpus, usage.spot_gpus, demand.gpus_of(ALL_MODELS));
    }
    let check_model = |OfModel { model, gpus }: &OfModel| {
        check(&format!("on-demand {model}"), *gpus, usage.on_demand(model), demand.gpus_of(model))
    };
    check("on-demand GPUs", quota.gpus, usage.on_demand(ALL_MODELS), demand.gpus_of(ALL_MODELS))
        .or_else(|| quota.models.iter().find_map(check_model))
}

fn describe_disk_excess(quota: &Amounts, usage: &Usage, demand: Demand) -> Option<Excess> {
    let limit = format_mib(quota.disk_mib.filter(|limit| exceeds(*limit, usage.disk_mib, demand.disk_mib))?);
    let used = format_mib(usage.disk_mib.try_into().unwrap_or(u32::MAX));
    let more = format_mib(demand.disk_mib);
    Some(Excess { quota: format!("{limit} of disk"), used, more })
}

fn changed_quota(old: Amounts, change: QuotaChange) -> Result<Amounts, Rejection> {
    let set = change.set.unwrap_or_default();
    let mut models: BTreeMap<_, _> =
        old.models.into_iter().chain(set.models).map(|limit| (limit.model.clone(), limit)).collect();
    models.retain(|_, limit| limit.gpus.is_some());
    if models.len() > MAX_MODELS {
        return Err(Rejection::invalid(format!(
            "a quota can name at most {MAX_MODELS} models; lift some limits first"
        )));
    }
    Ok(Amounts {
        gpus: if change.lift_gpus { None } else { set.gpus.or(old.gpus) },
        models: models.into_values().collect(),
        spot_gpus: if change.lift_spot_gpus { None } else { set.spot_gpus.or(old.spot_gpus) },
        disk_mib: if change.lift_disk { None } else { set.disk_mib.or(old.disk_mib) },
    })
}

impl Access {
    /// Returns the tenant's quota and the owner's, each with its key among the tenant's quotas.
    fn quotas_for<'a>(&'a self, owned: &Owned<'a>) -> impl Iterator<Item = (&'a str, &'a Amounts)> {
        let quotas = self.tenants.get(&owned.tenant_id.into()).map(|tenant| &tenant.quotas);
        usage_keys(owned.owner_id).filter_map(move |user_id| Some((user_id, quotas?.get(user_id)?)))
    }

    fn check_quotas<'a>(
        &self,
        owned: &Owned,
        demand: Demand,
        usage_of: impl Fn(&str) -> &'a Usage,
        explain: impl Fn(&Excess) -> String,
    ) -> Result<(), Rejection> {
        for (user_id, quota) in self.quotas_for(owned) {
            let usage = usage_of(user_id);
            let excess =
                describe_gpu_excess(quota, usage, demand).or_else(|| describe_disk_excess(quota, usage, demand));
            if let Some(excess) = excess {
                let whose = if user_id == WHOLE_TENANT { "the tenant".to_owned() } else { self.owner_name(owned) };
                return Err(Rejection::exhausted(format!(
                    "over {whose}'s quota of {}: {}. See `gcloudctl quota list`",
                    excess.quota,
                    explain(&excess)
                )));
            }
        }
        Ok(())
    }

    /// Checks the GPUs of reservations that are active together, against the quota of `owned`'s user or else its tenant.
    pub(crate) fn check_quota_of_reservations(&self, owned: &Owned, demand: Demand) -> Result<(), Rejection> {
        let no_usage = Usage::default();
        let explain = |excess: &Excess| format!("the reservations for that time would take {}", excess.more);
        self.check_quotas(owned, demand, |_| &no_usage, explain)
    }

    /// Checks that the demand would be within the quotas if nothing else were in use.
    pub fn check_quota_when_idle(&self, owned: &Owned, demand: Demand) -> Result<(), Rejection> {
        let no_usage = Usage::default();
        let explain = |excess: &Excess| format!("this alone takes {}, so waiting would not help", excess.more);
        self.check_quotas(owned, demand, |_| &no_usage, explain)
    }
}

impl State {
    pub fn check_quota(&self, owned: &Owned, demand: Demand) -> Result<(), Rejection> {
        let explain = |excess: &Excess| format!("{} in use, and this takes {}", excess.used, excess.more);
        self.access.check_quotas(owned, demand, |user_id| self.usages.of(owned.tenant_id, user_id), explain)
    }

    /// Returns the limits that a VM counts against, whichever of `models` it gets.
    pub fn gpu_limits<'a>(&'a self, owned: &Owned<'a>, spot: bool, models: &[String]) -> Vec<GpuLimit<'a>> {
        let mut limits = Vec::new();
        for (user_id, quota) in self.access.quotas_for(owned) {
            let usage = self.usages.of(owned.tenant_id, user_id);
            let mut add = |selector, limit: Option<u32>, used: i64| {
                limits.extend(
                    limit.map(|limit| GpuLimit { key: (user_id, selector), gpus_left: i64::from(limit) - used }),
                );
            };
            if spot {
                add(None, quota.spot_gpus, usage.spot_gpus);
                continue;
            }
            add(Some(ALL_MODELS), quota.gpus, usage.on_demand(ALL_MODELS));
            for OfModel { model: selector, gpus } in &quota.models {
                if models.iter().all(|model| selector_matches(selector, model)) {
                    add(Some(selector), *gpus, usage.on_demand(selector));
                }
            }
        }
        limits
    }

    pub fn check_disk_quota(&self, owned: &Owned, disk_mib: u32) -> Result<(), Rejection> {
        self.check_quota(owned, Demand { disk_mib, ..Demand::default() })
    }

    /// Returns how much more disk the quotas allow, or `None` if they set no limit.
    pub fn disk_allowance_mib(&self, owned: &Owned) -> Option<u32> {
        let left_mib = |(user_id, quota): (&str, &Amounts)| {
            Some(i64::from(quota.disk_mib?) - self.usages.of(owned.tenant_id, user_id).disk_mib)
        };
        self.access.quotas_for(owned).filter_map(left_mib).min().map(|mib| mib.try_into().unwrap_or(0))
    }

    pub(crate) fn set_quota(&mut self, SetQuota { tenant_id, user_id, change }: SetQuota) -> Applied {
        let mut tenant = self.access.tenants.require(&tenant_id)?.clone();
        let old = tenant.quotas.remove(&user_id).unwrap_or_default();
        let quota = changed_quota(old, change.unwrap_or_default())?;
        if quota != Amounts::default() {
            tenant.quotas.insert(user_id.clone(), quota);
        }
        self.access.tenants.put(tenant);
        self.wake_queue();
        Ok(user_id)
    }
}
