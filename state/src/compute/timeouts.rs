//! Idle timeouts and maximum durations.
//!
//! The leader enforces the maximum duration. The host judges idleness, so that readings stay out of the log and the
//! timeout holds while the controllers are down.

use gpucloud_api::v1::Timeouts;

use crate::convert::non_zero;
use crate::proto::{ExpireVm, SetTimeouts};
use crate::{Access, Applied, State, Tenant, Vm};

/// Combines two sets of timeouts field by field.
fn combine(a: Option<Timeouts>, b: Option<Timeouts>, pick: fn(Option<u32>, Option<u32>) -> Option<u32>) -> Timeouts {
    let a = a.unwrap_or_default();
    let b = b.unwrap_or_default();
    Timeouts {
        idle_timeout_s: pick(a.idle_timeout_s, b.idle_timeout_s),
        max_duration_s: pick(a.max_duration_s, b.max_duration_s),
    }
}

fn shortest(a: Option<Timeouts>, b: Option<Timeouts>) -> Timeouts {
    combine(a, b, |a, b| a.into_iter().chain(b).min())
}

/// Returns `old` with the fields that `change` sets. A value of 0 removes a timeout.
pub fn changed_timeouts(old: Option<Timeouts>, change: Option<Timeouts>) -> Option<Timeouts> {
    let timeouts = combine(old, change, |old, new| new.or(old).and_then(non_zero));
    if timeouts == Timeouts::default() { None } else { Some(timeouts) }
}

impl Tenant {
    pub fn timeouts(&self) -> Timeouts {
        shortest(self.operators_timeouts, self.admins_timeouts)
    }
}

impl Access {
    /// Returns the shorter of the VM's own timeouts and its tenant's.
    pub fn timeouts_of(&self, vm: &Vm) -> Timeouts {
        // A control plane always seems idle, and stopping it would take its whole cluster down.
        let is_exempt = vm.is_control_plane() && vm.spec.gpu().count == 0;
        let tenant = if is_exempt { None } else { self.tenants.get(&vm.tenant_id) };
        shortest(vm.spec.timeouts, tenant.map(Tenant::timeouts))
    }

    /// Returns when the VM's active run reaches its maximum duration.
    pub fn end_time_ms(&self, vm: &Vm) -> Option<i64> {
        if !vm.has_claim() {
            return None;
        }
        let seconds = self.timeouts_of(vm).max_duration_s?;
        Some(vm.latest_run.claim_time_ms.saturating_add(i64::from(seconds) * 1000))
    }
}

impl State {
    pub(crate) fn set_timeouts(&mut self, SetTimeouts { tenant_id, timeouts, by_operator }: SetTimeouts) -> Applied {
        let mut tenant = self.access.tenants.require(&tenant_id)?.clone();
        let stored = if by_operator { &mut tenant.operators_timeouts } else { &mut tenant.admins_timeouts };
        *stored = changed_timeouts(*stored, timeouts);
        self.access.tenants.put(tenant);
        self.renew_orders_for_tenant(&tenant_id);
        self.fleet.mark_changed(self.compute.vms.in_scope(&tenant_id, "").filter_map(Vm::host_id));
        Ok(tenant_id)
    }

    pub(crate) fn expire_vm(&mut self, ExpireVm { id, claim_time_ms, notice_s, reason }: ExpireVm) -> Applied {
        let mut vm = self.compute.vms.require(&id)?.clone();
        if vm.holds_placement() && !vm.is_leaving() && vm.latest_run.claim_time_ms == claim_time_ms {
            vm.update_run(|run| run.has_expired = true);
            self.give_notice(vm, notice_s, &reason);
        }
        Ok(id)
    }
}
