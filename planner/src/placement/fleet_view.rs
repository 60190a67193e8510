//! The scheduler's picture of every pool, which the leader keeps between decisions.
//!
//! The scheduler indexes a pool's hosts so that a decision looks at few of them. Building that index takes time for
//! every host, so a refresh replaces only the hosts that have changed.

use std::collections::{BTreeMap, BTreeSet};

use gpucloud_common::ids::{HostId, PoolId};
use gpucloud_scheduler as scheduler;
use gpucloud_state::{CLOUD, Host, State, Vm};

use super::host_view::{LinkStatus, ModelsByName, scheduler_host};

#[derive(Default)]
pub(super) struct PoolView {
    pub hosts: scheduler::Fleet,
    /// The GPU models that the pool's hosts have.
    pub models: ModelsByName,
}

/// The fleet as of the last refresh, plus the placements that have been decided since.
#[derive(Default)]
pub struct FleetView {
    pools_by_id: BTreeMap<PoolId, PoolView>,
    /// The hosts that a decision has changed. The decision may never be committed, so the next refresh reads them
    /// again.
    tentative_hosts: BTreeSet<HostId>,
    is_built: bool,
    /// The time of the last refresh, which is the time of every decision until the next.
    pub(super) now_ms: i64,
}

impl FleetView {
    /// Brings the view up to date. `changed_links` names the hosts whose [`LinkStatus`] has changed since the last
    /// refresh.
    pub fn refresh(
        &mut self,
        state: &State,
        changed_links: BTreeSet<HostId>,
        link_status: impl Fn(&HostId) -> LinkStatus,
        now_ms: i64,
    ) {
        let mut changed_ids = state.fleet.take_changed_hosts();
        changed_ids.extend(changed_links);
        changed_ids.append(&mut self.tentative_hosts);
        let hosts = match self.hosts_to_update(state, &changed_ids) {
            Some(hosts) => hosts,
            None => {
                *self = Self { is_built: true, ..Self::default() };
                state.fleet.hosts.in_scope(CLOUD, "").collect()
            }
        };
        // The models come first, because the view of one host depends on the models of its whole pool.
        for host in &hosts {
            let known_models = &mut self.pool_mut(&state.market.pool_of(host).id).models;
            for model in &host.inventory.models {
                if known_models.get(&model.name) != Some(model) {
                    known_models.insert(model.name.clone(), model.clone());
                }
            }
        }
        for host in hosts {
            let pool = self.pool_mut(&state.market.pool_of(host).id);
            pool.hosts.put_host(scheduler_host(state, &pool.models, host, link_status(&host.id)));
        }
        self.retain_holds(|vm_id| state.compute.vms.get(&vm_id.into()).is_some_and(Vm::is_in_queue));
        self.now_ms = now_ms;
    }

    /// Returns the changed hosts, or `None` if the whole view must be built again. The scheduler cannot remove a host,
    /// so that is necessary whenever a host has left its pool.
    fn hosts_to_update<'a>(&self, state: &'a State, changed_ids: &BTreeSet<HostId>) -> Option<Vec<&'a Host>> {
        if !self.is_built {
            return None;
        }
        let mut hosts = Vec::new();
        for id in changed_ids {
            let host = state.fleet.hosts.get(id)?;
            let has_host = |pool: &PoolView| pool.hosts.has_host(&host.id);
            let is_new_in_its_pool = !self.pools_by_id.get(&state.market.pool_of(host).id).is_some_and(has_host);
            if is_new_in_its_pool && self.pools_by_id.values().any(has_host) {
                return None;
            }
            hosts.push(host);
        }
        Some(hosts)
    }

    pub(super) fn pool_mut(&mut self, pool_id: &PoolId) -> &mut PoolView {
        self.pools_by_id.entry(pool_id.clone()).or_default()
    }

    /// Lifts every hold for the queue, except those for the VM ids that `is_still_waiting` picks.
    pub(super) fn retain_holds(&mut self, is_still_waiting: impl Fn(&str) -> bool) {
        for pool in self.pools_by_id.values_mut() {
            pool.hosts.retain_holds(&is_still_waiting);
        }
    }

    /// Notes the hosts that the scheduler has changed for a placement: the VM's own, and those of its victims.
    pub(super) fn mark_tentative(&mut self, state: &State, placement: &scheduler::Placement) {
        self.tentative_hosts.insert(HostId::from(&placement.host));
        let victims = placement.victims.iter().filter_map(|id| state.compute.vms.get(&id.into()));
        self.tentative_hosts.extend(victims.filter_map(Vm::host_id).cloned());
    }
}
