//! What each tenant and user has now, for quotas, and what each has had lately, for the queue's fair shares.

use std::collections::BTreeMap;

use gpucloud_common::ids::{TenantId, UserId};
use gpucloud_scheduler::queue::TURN_S;

use crate::State;
use crate::store::vm::Claim;
use crate::store::{RecentUse, Store, Vm};

/// In place of a user's id.
pub const WHOLE_TENANT: &str = "";
/// A week's half-life, divided by ln 2.
const MEAN_LIFE_MS: f64 = 7.0 * 86_400_000.0 / std::f64::consts::LN_2;

#[derive(Debug, Clone, Default)]
pub struct Usage {
    /// By model.
    pub on_demand_gpus: BTreeMap<String, i64>,
    pub spot_gpus: i64,
    pub held_gpus: i64,
    pub disk_mib: i64,
}

#[derive(Default)]
pub struct Usages(BTreeMap<(TenantId, UserId), Usage>);

impl Usages {
    pub fn of(&self, tenant_id: &str, user_id: &str) -> &Usage {
        static NONE: Usage = Usage { on_demand_gpus: BTreeMap::new(), spot_gpus: 0, held_gpus: 0, disk_mib: 0 };
        self.0.get(&(tenant_id.into(), user_id.into())).unwrap_or(&NONE)
    }
}

/// The tenant, and its owner unless that has been removed.
pub(crate) fn payers(owner_id: &str) -> impl Iterator<Item = &str> {
    [WHOLE_TENANT].into_iter().chain(Some(owner_id).filter(|id| !id.is_empty()))
}

impl Vm {
    /// What its root disk counts for against its host and its quotas. An ended job's disk grows no more while it is off.
    pub fn counted_disk_mib(&self) -> u32 {
        match self.written_disk_mib {
            _ if self.host_id.is_empty() => 0,
            Some(written_mib) if self.is_job_over && self.claim() == Claim::None => {
                written_mib.min(self.sizes().disk_mib)
            }
            _ => self.sizes().disk_mib,
        }
    }

    /// All of it that usage depends on.
    pub(crate) fn charge(&self) -> impl PartialEq {
        (&self.owner_id, &self.gpu_model, self.gpus.len(), self.claim, self.spec().spot, self.counted_disk_mib())
    }
}

/// e to the power of -x. Every controller must come to the same bits, which `exp` does not promise and these operations do.
fn decay(x: f64) -> f64 {
    (0..24).fold((1.0 - x / f64::from(1 << 24)).max(0.0), |factor, _| factor * factor)
}

impl RecentUse {
    fn after(self, held_gpus: i64, now_ms: i64) -> Self {
        let kept = decay(now_ms.saturating_sub(self.as_of_ms).max(0) as f64 / MEAN_LIFE_MS);
        let gpu_ms = self.gpu_ms as f64 * kept + held_gpus as f64 * MEAN_LIFE_MS * (1.0 - kept);
        Self { gpu_ms: gpu_ms as u64, as_of_ms: now_ms.max(self.as_of_ms) }
    }
}

impl State {
    /// `sign` is 1 as a VM's record comes, and -1 as it goes.
    pub(crate) fn account_for_vm(&mut self, vm: &Vm, sign: i64) {
        let gpus = sign * vm.gpus.len() as i64;
        for user_id in payers(&vm.owner_id) {
            let usage = self.usages.0.entry(((&vm.tenant_id).into(), user_id.into())).or_default();
            usage.disk_mib += sign * i64::from(vm.counted_disk_mib());
            match vm.spec().spot {
                _ if gpus == 0 => continue,
                true => usage.spot_gpus += gpus,
                false => *usage.on_demand_gpus.entry(vm.gpu_model.clone()).or_default() += gpus,
            }
            if vm.claim() != Claim::Held {
                continue;
            }
            // A snapshot is being read while there is no time, and has its own figures.
            if let Some(tenant) = self.access.tenants.get_mut(&(&vm.tenant_id).into()).filter(|_| self.now_ms != 0) {
                let recent = tenant
                    .recent_use
                    .entry(user_id.to_owned())
                    .or_insert(RecentUse { gpu_ms: 0, as_of_ms: self.now_ms });
                *recent = recent.after(usage.held_gpus, self.now_ms);
            }
            usage.held_gpus += gpus;
        }
    }

    pub(crate) fn account_for_store(&mut self, store: &Store, sign: i64) {
        let mib = if store.lost_host_id.is_empty() { i64::from(store.footprint_mib()) } else { 0 };
        for user_id in payers(&store.owner_id) {
            self.usages.0.entry(((&store.tenant_id).into(), user_id.into())).or_default().disk_mib += sign * mib;
        }
    }

    pub fn recent_gpu_ms(&self, tenant_id: &str, user_id: &str, now_ms: i64) -> u64 {
        let recent = self.access.tenants.get(&tenant_id.into()).and_then(|tenant| tenant.recent_use.get(user_id));
        recent.map_or(0, |recent| recent.after(self.usages.of(tenant_id, user_id).held_gpus, now_ms).gpu_ms)
    }

    /// In GPU-seconds.
    pub fn share_used(&self, tenant_id: &str, user_id: &str, now_ms: i64) -> u64 {
        let usage = self.usages.of(tenant_id, user_id);
        let gpus = usage.spot_gpus + usage.on_demand_gpus.values().sum::<i64>();
        self.recent_gpu_ms(tenant_id, user_id, now_ms).div_ceil(1000) + gpus as u64 * TURN_S
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_hour_counts_half_after_a_week() {
        let (hour, week) = (3_600_000, 7 * 86_400_000);
        let used = RecentUse::default().after(8, hour);
        assert_eq!((used.gpu_ms as f64 / hour as f64 * 10.0).round(), 80.0);
        assert_eq!((used.after(0, hour + week).gpu_ms as f64 / hour as f64 * 10.0).round(), 40.0);
        assert_eq!(used.after(8, 0), used, "a clock that jumps back changes nothing");
        assert_eq!(used.after(0, i64::MAX).gpu_ms, 0);
    }
}
