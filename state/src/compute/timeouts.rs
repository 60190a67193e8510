//! Idle timeouts and maximum durations. A host watches for the first, and `loops/expiry` for the second.

use gpucloud_api::v1::Timeouts;

use crate::store::vm::Claim;
use crate::store::{ExpireVm, SetTimeouts, Tenant, Vm};
use crate::{Applied, State};

fn combined(a: Option<Timeouts>, b: Option<Timeouts>, pick: fn(Option<u32>, Option<u32>) -> Option<u32>) -> Timeouts {
    let (a, b) = (a.unwrap_or_default(), b.unwrap_or_default());
    Timeouts {
        idle_timeout_s: pick(a.idle_timeout_s, b.idle_timeout_s),
        max_duration_s: pick(a.max_duration_s, b.max_duration_s),
    }
}

fn least(a: Option<Timeouts>, b: Option<Timeouts>) -> Timeouts {
    combined(a, b, |a, b| a.into_iter().chain(b).min())
}

/// `old`, with the fields that `change` sets.
pub fn changed_timeouts(old: Option<Timeouts>, change: Option<Timeouts>) -> Option<Timeouts> {
    Some(combined(old, change, |old, new| new.or(old).filter(|seconds| *seconds > 0)))
        .filter(|it| *it != Timeouts::default())
}

impl Tenant {
    pub fn timeouts(&self) -> Timeouts {
        least(self.operators_timeouts, self.admins_timeouts)
    }
}

impl State {
    /// A tenant's would stop a cluster's control plane, which always seems idle, and all of its nodes with it.
    pub fn timeouts_of(&self, vm: &Vm) -> Timeouts {
        let tenant = self
            .access
            .tenants
            .get(&(&vm.tenant_id).into())
            .filter(|_| !vm.node().is_control_plane || vm.spec().gpu().count > 0);
        least(vm.spec().timeouts, tenant.map(Tenant::timeouts))
    }

    pub fn end_time_ms(&self, vm: &Vm) -> Option<i64> {
        let seconds = self.timeouts_of(vm).max_duration_s.filter(|_| vm.claim() != Claim::None)?;
        Some(vm.claim_time_ms.saturating_add(i64::from(seconds) * 1000))
    }

    pub(crate) fn set_timeouts(&mut self, SetTimeouts { tenant_id, timeouts, by_operator }: SetTimeouts) -> Applied {
        let mut tenant = self.access.tenants.require(&tenant_id)?.clone();
        let own = if by_operator { &mut tenant.operators_timeouts } else { &mut tenant.admins_timeouts };
        *own = changed_timeouts(*own, timeouts);
        self.access.tenants.put(tenant);
        self.renew_orders_of(&tenant_id);
        for host_id in self.compute.vms.in_scope(&tenant_id, "").map(|vm| vm.host_id.clone()).collect::<Vec<_>>() {
            self.touch_host(&host_id);
        }
        Ok(tenant_id)
    }

    pub(crate) fn expire_vm(&mut self, ExpireVm { id, claim_time_ms, notice_s, reason }: ExpireVm) -> Applied {
        let vm = self.compute.vms.require(&id)?;
        if vm.claim() == Claim::Held && !vm.is_leaving() && vm.claim_time_ms == claim_time_ms {
            self.give_notice(Vm { has_expired: true, ..vm.clone() }, notice_s, &reason);
        }
        Ok(id)
    }
}
