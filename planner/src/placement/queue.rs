//! One pass over the queue, in its order: what fits is placed, and the first of what does not has hosts kept for it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use gpucloud_common::ids::VmId;
use gpucloud_scheduler::queue::{self, Shares, Waiter};
use gpucloud_state::store::command::Action;
use gpucloud_state::store::{RefuseVm, StartVm, StartVms, Vm, VmSpec};
use gpucloud_state::{Object, State, WHOLE_TENANT};
use prost::Message;

use super::fleet::{Denial, Fleet};
use super::host_view::seconds;

/// One for each kind of request, so that a long line of large ones does not keep a host each.
const MAX_HOLDS: usize = 16;
/// Of one tenant's different requests that do not fit. It bounds the time of a pass.
const MAX_TRIES: usize = 64;
const MAX_STARTS: usize = 256;

#[derive(Default)]
pub struct Line {
    /// As of the last pass: the first VM of each request, and what it waits for.
    pub waiting: Vec<(VmId, Arc<str>)>,
    /// Some are missing from that, whose start was rejected.
    pub is_incomplete: bool,
    /// The hosts that are kept, by the VM that they are kept for.
    kept: HashMap<String, Vec<String>>,
}

struct Recent<'a>(&'a State, i64);

impl Shares for Recent<'_> {
    fn used(&self, tenant: &str, user: Option<&str>) -> u64 {
        self.0.share_used(tenant, user.unwrap_or(WHOLE_TENANT), self.1)
    }

    fn weight(&self, tenant: &str) -> u32 {
        self.0.access.tenants.get(&tenant.into()).map_or(1, |tenant| tenant.queue_weight())
    }
}

/// With those that wait to start with it.
pub fn party_of<'a>(state: &'a State, vm: &'a Vm) -> Vec<&'a Vm> {
    [vm].into_iter().chain(state.compute.vms.mates_of(vm).filter(|mate| mate.is_in_line())).collect()
}

/// Requests that have the same meet the same fate.
fn likeness<'a>(party: &[&'a Vm]) -> impl std::hash::Hash + Eq + 'a {
    let (vm, spec) = (party[0], party[0].spec());
    let VmSpec { gpu, spot, vcpus, memory_mib, disk_mib, image, labels, shares, timeouts, ports, limits, mig, .. } =
        spec;
    let own_data = (vm.has_disk() || !vm.volumes.is_empty()).then_some(&vm.id);
    let sizes = (spot, vcpus, memory_mib, disk_mib, timeouts, limits, ports.is_empty(), party.len());
    let terms = (&spec.pool_id, spec.max_price_micros, spec.trusts_provider, vm.node.is_some());
    (&vm.tenant_id, &vm.owner_id, gpu, image, mig, labels, shares, sizes, terms, own_data)
}

impl Line {
    /// Returns the commands to commit.
    pub fn serve(&mut self, state: &State, fleet: &mut Fleet) -> Vec<Action> {
        let before = std::mem::take(self).kept;
        fleet.retain_holds(|_| false);
        let is_first = |party: &Vec<&Vm>| party.iter().all(|mate| mate.id >= party[0].id);
        let parties: Vec<_> = state.compute.vms.in_line().map(|vm| party_of(state, vm)).filter(is_first).collect();
        let waiters: Vec<_> = parties.iter().map(|party| waiter(party)).collect();

        let (mut actions, mut tries, mut held) = (Vec::new(), BTreeMap::<&str, usize>::new(), HashSet::new());
        let (mut causes, untried) = (HashMap::new(), Arc::<str>::from("the requests that are ahead of it"));
        for position in queue::order(&waiters, &Recent(state, fleet.now_ms), seconds(fleet.now_ms)) {
            let (party, vm) = (&parties[position], parties[position][0]);
            let (key, tries) = (likeness(party), tries.entry(&vm.tenant_id).or_default());
            let known = causes.get(&key).or((*tries == MAX_TRIES || actions.len() == MAX_STARTS).then_some(&untried));
            if let Some(cause) = known {
                self.waiting.push((vm.id(), cause.clone()));
                continue;
            }
            let Denial { cause, claim, .. } = match fleet.place(state, party, true) {
                Ok(Ok(placements)) => {
                    let start = |(vm, placement): (&&Vm, _)| StartVm {
                        id: vm.id.clone(),
                        placement: Some(placement),
                        ..StartVm::default()
                    };
                    actions.push(Action::StartVms(StartVms { vms: party.iter().zip(placements).map(start).collect() }));
                    continue;
                }
                Ok(Err(denial)) => denial,
                Err(hopeless) => {
                    actions.push(Action::RefuseVm(RefuseVm { id: vm.id.clone(), reason: hopeless.message }));
                    continue;
                }
            };
            let kind = (
                vm.spec().gpu().encode_to_vec(),
                vm.spec().spot,
                party.len(),
                &vm.spec().labels,
                claim.as_ref().map(|it| it.0.clone()),
            );
            if let Some((pool_id, request)) = claim.filter(|_| self.kept.len() < MAX_HOLDS && !held.contains(&kind)) {
                let hosts = fleet.venue(&pool_id).hosts.hold(
                    &vm.id,
                    &request,
                    party.len() as u32,
                    before.get(&vm.id).map_or(&[], Vec::as_slice),
                );
                if !hosts.is_empty() {
                    self.kept.insert(vm.id.clone(), hosts);
                    held.insert(kind);
                }
            }
            *tries += 1;
            self.waiting.push((vm.id(), causes.entry(key).or_insert(Arc::<str>::from(cause)).clone()));
        }
        actions
    }
}

fn waiter<'a>(party: &[&'a Vm]) -> Waiter<'a> {
    let (vm, count) = (party[0], party.len() as u32);
    let (priority, gpus) = (vm.spec().priority, vm.spec().gpu().count * count);
    Waiter { tenant: &vm.tenant_id, user: &vm.owner_id, priority, gpus, since_s: seconds(vm.queue_time_ms) }
}
