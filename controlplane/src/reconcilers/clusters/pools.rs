//! Keeps each pool at its size.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Duration;

use gpucloud_api::v1::Scaling;
use gpucloud_api::v1::cluster_node::Step;
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_common::ids::MAX_NAME_LENGTH;
use gpucloud_common::units::format_duration;
use gpucloud_planner::expiry::UNUSABLE;
use gpucloud_planner::kubernetes::shape::{check_images, node_of};
use gpucloud_state::store::command::Action;
use gpucloud_state::store::vm::Claim;
use gpucloud_state::store::{NodePool, Vm};
use tokio::time::Instant;

use super::drain::pods_on;
use super::{Roster, commit, create};
use crate::kubernetes::client::Kube;
use crate::leader::Leader;
use crate::leader::sight::Sight;

/// A node is replaced once its host has been unreachable for this long, which is longer than a daemon's restart.
const SILENCE: Duration = Duration::from_secs(60);
const FIRST_BACKOFF: Duration = Duration::from_secs(30);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1800);
/// After a paid node was of no use. The next one would most likely only cost as much again.
const PAUSE_AFTER_UNUSABLE_NODE: Duration = Duration::from_secs(86_400);
const SUFFIX_BYTES: usize = 3;

struct Setback {
    cause: String,
    since: Instant,
    pause: Duration,
    /// The pool's other VMs then. Only a newer one shows that nodes come up again.
    witnesses: Vec<String>,
    /// A change to this ends the pause, so that the pool's owner can ask for another try.
    scaling: Scaling,
}

#[derive(Default)]
pub struct Memory {
    /// By VM id.
    silent_since: HashMap<String, Instant>,
    /// By pool id.
    setbacks: HashMap<String, Setback>,
}

impl Memory {
    fn set_back(&mut self, roster: &Roster, pool: &NodePool, cause: String) {
        let pause = match self.setbacks.get(&pool.id) {
            _ if cause.contains(UNUSABLE) => PAUSE_AFTER_UNUSABLE_NODE,
            // Nodes that were made together count once.
            Some(last) if last.since.elapsed() < last.pause => return,
            Some(last) => LONGEST_BACKOFF.min(last.pause * 2),
            None => FIRST_BACKOFF,
        };
        let witnesses = roster.staying_in(pool).map(|vm| vm.id.clone()).collect();
        self.setbacks.insert(
            pool.id.clone(),
            Setback { cause, since: Instant::now(), pause, witnesses, scaling: pool.scaling() },
        );
    }

    /// Whether its host has been silent for so long that the pool needs another node in its place.
    fn is_lost(&self, vm: &Vm) -> bool {
        self.silent_since.get(&vm.id).is_some_and(|since| since.elapsed() >= SILENCE)
    }

    /// Deletes the nodes that are down or too many. Of the latter, those with the fewest pods go.
    ///
    /// A node whose host is silent may still be at work, so it is left alone until that host reports again.
    pub async fn prune(&mut self, leader: &Leader, roster: &Roster, sight: &Sight, mut kube: Option<&mut Kube>) {
        self.silent_since.retain(|id, _| roster.silent.contains(id));
        self.setbacks
            .retain(|id, setback| roster.pools.iter().any(|pool| pool.id == *id && pool.scaling() == setback.scaling));
        for pool in &roster.pools {
            let mut sound = Vec::new();
            for vm in roster.staying_in(pool) {
                if matches!(vm.state(), VmState::Stopped | VmState::Failed) {
                    self.set_back(roster, pool, format!("{} was {}: {}", vm.name, vm.state().as_str_name(), vm.reason));
                    commit(leader, Action::DeleteVm(vm.id.clone())).await;
                } else if roster.silent.contains(&vm.id) {
                    self.silent_since.entry(vm.id.clone()).or_insert_with(Instant::now);
                } else {
                    sound.push(vm);
                }
            }
            let mut pods = HashMap::new();
            for vm in sound.iter().filter(|vm| sound.len() > pool.size as usize && is_ready(sight, vm)) {
                let Some(asked) = &mut kube else { break };
                match pods_on(asked, &vm.name).await {
                    Ok(all) => {
                        pods.insert(vm.id.clone(), all.iter().filter(|pod| !pod.belongs_to_node()).count());
                    }
                    Err(_) => kube = None,
                }
            }
            let busiest = |vm: &Vm| Reverse(pods.get(&vm.id).copied());
            sound.sort_by_key(|vm| (vm.claim() != Claim::Held, !is_ready(sight, vm), busiest(vm), vm.create_time_ms));
            for surplus in sound.iter().skip(pool.size as usize) {
                commit(leader, Action::DeleteVm(surplus.id.clone())).await;
            }
        }
    }

    pub async fn fill(&mut self, leader: &Leader, roster: &Roster, sight: &mut Sight) {
        for pool in &roster.pools {
            let is_proof = |setback: &Setback, vm: &Vm| is_ready(sight, vm) && !setback.witnesses.contains(&vm.id);
            if self.setbacks.get(&pool.id).is_some_and(|it| roster.staying_in(pool).any(|vm| is_proof(it, vm))) {
                self.setbacks.remove(&pool.id);
            }
            for _ in roster.staying_in(pool).filter(|vm| !self.is_lost(vm)).count()..pool.size as usize {
                if let Err(obstacle) = self.add(leader, roster, pool, sight).await {
                    sight.pools.insert(pool.id.clone(), obstacle);
                    break;
                }
            }
        }
    }

    async fn add(&self, leader: &Leader, roster: &Roster, pool: &NodePool, sight: &Sight) -> Result<(), String> {
        if let Some(Setback { cause, pause, .. }) =
            self.setbacks.get(&pool.id).filter(|it| it.since.elapsed() < it.pause)
        {
            return Err(format!("it waits {}, since {cause}", format_duration(*pause)));
        }
        let vm = leader.read(|state| {
            let vm = node_of(state, &roster.cluster, pool, sight.has_network_add_on);
            check_images(state, &vm, &sight.version).map(|()| vm)
        })?;
        let mut stem = format!("{}-{}", roster.cluster.name, pool.name);
        stem.truncate(MAX_NAME_LENGTH - 1 - 2 * SUFFIX_BYTES);
        let name = format!("{stem}-{}", hex::encode(&leader.ambient.entropy()[..SUFFIX_BYTES]));
        create(leader, &roster.cluster, Vm { name, ..vm }).await
    }
}

pub fn is_ready(sight: &Sight, vm: &Vm) -> bool {
    vm.state() == VmState::Running && sight.nodes.get(&vm.id).is_some_and(|(step, _)| *step == Step::Ready)
}
