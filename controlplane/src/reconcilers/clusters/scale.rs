//! The autoscaler. It changes pools' sizes, and `pools` makes the VMs.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use gpucloud_api::v1::vm::State::{Failed, Stopped};
use gpucloud_planner::kubernetes::demand::{Bin, Offer, Shape, Wish, pack};
use gpucloud_planner::kubernetes::objects::{Node, Pod, amounts};
use gpucloud_planner::kubernetes::shape::{node_of, shapes_of};
use gpucloud_state::store::command::Action;
use gpucloud_state::store::{NodePool, ScalePool, Vm};
use tokio::time::Instant;

use super::drain::pods_on;
use super::nodes::Joined;
use super::pools::is_ready;
use super::{Roster, commit};
use crate::kubernetes::client::{Failure, Kube, Outcome, brief};
use crate::leader::Leader;
use crate::leader::sight::Sight;

/// The scheduler tries a pod again within 10 s of a change.
const SETTLING: Duration = Duration::from_secs(60);
/// What kept a pod off an empty node may have been mended.
const DESPAIR: Duration = Duration::from_secs(3600);
/// That of Kubernetes's own autoscaler.
const KEEP: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";

/// Since when each key has been there in every round.
#[derive(Default)]
struct Ages {
    last_round: HashMap<String, Instant>,
    this_round: HashMap<String, Instant>,
}

impl Ages {
    fn of(&mut self, key: String) -> Duration {
        let since = self.last_round.get(&key).copied().unwrap_or_else(Instant::now);
        self.this_round.insert(key, since);
        since.elapsed()
    }

    fn end_round(&mut self) {
        self.last_round = std::mem::take(&mut self.this_round);
    }
}

#[derive(Default)]
pub struct Memory {
    ages: Ages,
    hopeless: HashSet<(String, String)>,
}

impl Memory {
    pub async fn scale(
        &mut self,
        leader: &Leader,
        kube: &mut Kube,
        roster: &Roster,
        joined: &Joined,
        sight: &mut Sight,
    ) -> Outcome {
        let mut pools: Vec<_> = roster.pools.iter().filter(|pool| pool.scaling().autoscale()).collect();
        pools.retain(|pool| pool.scaling().min() < pool.scaling().max());
        pools.sort_by_key(|pool| pool.spec.as_ref().map(|spec| (spec.gpu().count, !spec.spot)));
        if pools.is_empty() {
            *self = Self::default();
            return Ok(());
        }
        let mut pending = pods_on(kube, "").await?;
        pending.retain(|pod| pod.is_unschedulable() && !pod.belongs_to_node());
        let mut bins = Vec::new();
        for vm in roster.workers.iter().filter(|vm| !vm.is_leaving() && !roster.silent.contains(&vm.id)) {
            let node = joined.get(&vm.id);
            let pods = if node.is_some() { pods_on(kube, &vm.name).await? } else { Vec::new() };
            pending.retain(|pod| pods.iter().all(|bound| bound.metadata.uid != pod.metadata.uid));
            bins.extend(self.bin(leader, vm, node, &pods, sight));
        }
        bins.sort_by_key(|bin| (!bin.is_open, bin.is_empty));

        let mut offers = Vec::new();
        for pool in &roster.pools {
            let shapes = match pending.is_empty() {
                true => Vec::new(),
                false => leader
                    .read(|state| shapes_of(state, &node_of(state, &roster.cluster, pool, sight.has_network_add_on))),
            };
            let unmade = || Bin { pool_id: pool.id.clone(), shapes: shapes.clone(), is_empty: true, ..Bin::default() };
            bins.extend((roster.staying_in(pool).count()..pool.size as usize).map(|_| unmade()));
            let spare = pool.scaling().max().saturating_sub(pool.size);
            offers.push(Offer { pool_id: pool.id.clone(), shapes, spare, taken: 0, is_short: false });
        }
        let take = |pool: &&NodePool| Some(offers.swap_remove(offers.iter().position(|it| it.pool_id == pool.id)?));
        let mut offers: Vec<_> = pools.iter().filter_map(take).collect();

        let mut is_old = |pod: &Pod| self.ages.of(pod.metadata.uid.clone()) >= SETTLING;
        let wishes: Vec<_> = pending.iter().map(|pod| Wish { is_old: is_old(pod), pod: pod.clone() }).collect();
        self.hopeless.retain(|(uid, pool)| {
            pending.iter().any(|pod| pod.metadata.uid == *uid) && self.ages.of(format!("{uid} {pool}")) < DESPAIR
        });
        let mut hopeless = std::mem::take(&mut self.hopeless);
        // The tenant's pods decide how long it takes.
        let packing = tokio::task::spawn_blocking(move || {
            pack(&wishes, &mut bins, &mut offers, &mut hopeless);
            (bins, offers, hopeless)
        });
        (bins, offers, self.hopeless) = packing.await.map_err(Failure::silence)?;

        for (pool, offer) in pools.into_iter().zip(&offers) {
            sight.pools.extend(self.obstacle(pool, offer, &pending).map(|text| (pool.id.clone(), text)));
            if let Some((size, vm_id)) = self.resize(pool, offer, &bins) {
                commit(leader, Action::ScalePool(ScalePool { id: pool.id.clone(), old_size: pool.size, size, vm_id }))
                    .await;
            }
        }
        self.ages.end_round();
        Ok(())
    }

    /// `None` for one that is off, and stays so.
    fn bin(&mut self, leader: &Leader, vm: &Vm, node: Option<&Node>, pods: &[Pod], sight: &Sight) -> Option<Bin> {
        // With a reason, it waits for the tenant's own device plugin.
        let is_open = is_ready(sight, vm) && sight.nodes.get(&vm.id).is_some_and(|(_, reason)| reason.is_empty());
        let is_cordoned = node.is_some_and(|node| node.spec.unschedulable);
        let mut shapes = match node.filter(|_| is_open) {
            _ if is_cordoned => Vec::new(),
            Some(Node { metadata, spec, status }) => {
                vec![Shape {
                    labels: metadata.labels.clone(),
                    taints: spec.taints.clone(),
                    room: amounts(&status.allocatable),
                }]
            }
            None => leader.read(|state| shapes_of(state, vm)),
        };
        pods.iter().map(Pod::requests).for_each(|taken| shapes.iter_mut().for_each(|shape| shape.occupy(&taken)));
        let is_kept = node.is_some_and(|node| node.metadata.annotations.get(KEEP).is_some_and(|it| it == "true"));
        // Taints that Kubernetes lifts a moment after a node turns Ready.
        let is_passing = |key: &str| ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"].contains(&key);
        shapes.iter_mut().for_each(|shape| shape.taints.retain(|taint| !is_passing(&taint.key)));
        (![Stopped, Failed].contains(&vm.state())).then(|| Bin {
            vm_id: vm.id.clone(),
            pool_id: vm.node().pool_id.clone(),
            shapes,
            is_open: is_open && !is_cordoned,
            is_settled: self.ages.of(format!("{} {is_open} {}", vm.id, pods.len())) >= SETTLING,
            is_empty: pods.iter().all(Pod::belongs_to_node) && !is_kept,
            is_wanted: false,
        })
    }

    fn obstacle(&self, pool: &NodePool, offer: &Offer, pending: &[Pod]) -> Option<String> {
        let stuck = pending.iter().find(|pod| self.hopeless.contains(&(pod.metadata.uid.clone(), pool.id.clone())));
        let stuck = stuck.map(|pod| {
            format!("an empty node did not take the pod {}, so it gets no other", brief(&pod.metadata.name))
        });
        offer.is_short.then(|| "pods wait, but it is at its --max".to_owned()).or(stuck)
    }

    /// Its new size, and any VM that goes. It shrinks by one in a round, and first by what is least far along.
    fn resize(&mut self, pool: &NodePool, offer: &Offer, bins: &[Bin]) -> Option<(u32, String)> {
        let (delay, mut due) = (Duration::from_secs(pool.scaling().scale_down_delay_s().into()), None);
        for bin in bins.iter().filter(|bin| bin.pool_id == pool.id && bin.is_empty && !bin.is_wanted) {
            if self.ages.of(format!("idle {} {}", pool.id, bin.vm_id)) >= delay {
                due = Some(bin.vm_id.clone());
            }
        }
        match offer.taken {
            0 => due.filter(|_| pool.size > pool.scaling().min()).map(|vm_id| (pool.size - 1, vm_id)),
            more => Some((pool.size + more, String::new())),
        }
    }
}
