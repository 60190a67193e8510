//! What each tenant and user has now, for quotas, and what each has used lately, for fair shares in the queue.

use std::collections::BTreeMap;

use gpucloud_common::ids::{TenantId, UserId};
use gpucloud_scheduler::queue::TURN_S;

use crate::proto::RecentUse;
use crate::{State, Store, Vm};

/// This stands in for a user's id where a figure is for the whole tenant.
pub const WHOLE_TENANT: &str = "";
/// Past use decays with a half-life of a week. The mean life is the half-life divided by ln 2.
const MEAN_LIFE_MS: f64 = 7.0 * 86_400_000.0 / std::f64::consts::LN_2;

#[derive(Debug, Clone, Default)]
pub struct Usage {
    /// The reserved and held on-demand GPUs, by model.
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

    fn of_mut(&mut self, tenant_id: &TenantId, user_id: &str) -> &mut Usage {
        self.0.entry((tenant_id.clone(), user_id.into())).or_default()
    }

    /// `sign` is 1 when the store's record is added, and -1 when it is removed.
    pub(crate) fn count_store(&mut self, store: &Store, sign: i64) {
        let mib = if store.lost_host_id.is_none() { i64::from(store.footprint_mib()) } else { 0 };
        for user_id in usage_keys(store.owner.user_id()) {
            self.of_mut(&store.tenant_id, user_id).disk_mib += sign * mib;
        }
    }
}

/// Returns whom a resource counts for: the whole tenant, and the owner unless that user has been removed.
pub(crate) fn usage_keys(owner_id: Option<&str>) -> impl Iterator<Item = &str> {
    [WHOLE_TENANT].into_iter().chain(owner_id)
}

impl Vm {
    /// Returns what the root disk and any saved memory count for against the VM's host and its quotas.
    pub fn counted_disk_mib(&self) -> u32 {
        self.counted_root_disk_mib().saturating_add(self.saved_memory_mib())
    }

    /// An ended job's disk cannot grow while its VM is off, so only the written part counts then.
    pub(crate) fn counted_root_disk_mib(&self) -> u32 {
        if self.host_id().is_none() {
            return 0;
        }
        let shrunk = self.job.as_ref().filter(|job_node| job_node.is_job_over || job_node.is_disk_shrunk);
        match shrunk.and_then(|job_node| job_node.written_disk_mib) {
            Some(written_mib) if !self.has_claim() => written_mib.min(self.sizes().disk_mib),
            _ => self.sizes().disk_mib,
        }
    }

    pub(crate) fn has_same_usage(&self, other: &Self) -> bool {
        self.owner.user_id() == other.owner.user_id()
            && self.gpu_model() == other.gpu_model()
            && self.gpus().len() == other.gpus().len()
            && self.claim() == other.claim()
            && self.spec.spot == other.spec.spot
            && self.counted_disk_mib() == other.counted_disk_mib()
    }
}

/// Returns e to the power of -x. Every controller must get the same bits, which `exp` does not promise and these
/// operations do.
fn decay(x: f64) -> f64 {
    (0..24).fold((1.0 - x / f64::from(1 << 24)).max(0.0), |factor, _| factor * factor)
}

impl RecentUse {
    /// Returns the figure at `now_ms`, if `held_gpus` have been held since it was last updated.
    fn after(self, held_gpus: i64, now_ms: i64) -> Self {
        let kept = decay(now_ms.saturating_sub(self.as_of_ms).max(0) as f64 / MEAN_LIFE_MS);
        let gpu_ms = self.gpu_ms as f64 * kept + held_gpus as f64 * MEAN_LIFE_MS * (1.0 - kept);
        Self { gpu_ms: gpu_ms as u64, as_of_ms: now_ms.max(self.as_of_ms) }
    }
}

impl State {
    /// `sign` is 1 when the VM's record is added, and -1 when it is removed.
    pub(crate) fn count_vm_usage(&mut self, vm: &Vm, sign: i64) {
        let gpus = sign * vm.gpus().len() as i64;
        let is_importing = self.is_importing();
        for user_id in usage_keys(vm.owner.user_id()) {
            let usage = self.usages.of_mut(&vm.tenant_id, user_id);
            usage.disk_mib += sign * i64::from(vm.counted_disk_mib());
            if gpus == 0 {
                continue;
            }
            if vm.spec.spot {
                usage.spot_gpus += gpus;
            } else {
                *usage.on_demand_gpus.entry(vm.gpu_model().unwrap_or_default().to_owned()).or_default() += gpus;
            }
            if !vm.holds_placement() {
                continue;
            }
            // A snapshot brings its own figures of recent use.
            if !is_importing && let Some(tenant) = self.access.tenants.get_mut(&vm.tenant_id) {
                let unused = RecentUse { gpu_ms: 0, as_of_ms: self.now_ms };
                let recent = tenant.recent_use.entry(user_id.to_owned()).or_insert(unused);
                *recent = recent.after(usage.held_gpus, self.now_ms);
            }
            usage.held_gpus += gpus;
        }
    }

    pub fn recent_gpu_ms(&self, tenant_id: &str, user_id: &str, now_ms: i64) -> u64 {
        let recent = self.access.tenants.get(&tenant_id.into()).and_then(|tenant| tenant.recent_use.get(user_id));
        recent.map_or(0, |recent| recent.after(self.usages.of(tenant_id, user_id).held_gpus, now_ms).gpu_ms)
    }

    /// Returns the GPU-seconds that count against a fair share: the recent use, plus one turn for each current GPU.
    pub fn fair_share_used_s(&self, tenant_id: &str, user_id: &str, now_ms: i64) -> u64 {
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
        let hour = 3_600_000;
        let week = 7 * 86_400_000;
        let used = RecentUse::default().after(8, hour);
        assert_eq!((used.gpu_ms as f64 / hour as f64 * 10.0).round(), 80.0);
        assert_eq!((used.after(0, hour + week).gpu_ms as f64 / hour as f64 * 10.0).round(), 40.0);
        assert_eq!(used.after(8, 0), used, "a clock that jumps back changes nothing");
        assert_eq!(used.after(0, i64::MAX).gpu_ms, 0);
    }
}
