//! Keeps each Kubernetes cluster and its VMs in step.
//!
//! A round first does what needs no API server: the control plane's VM, and whatever is to go. Only then does it ask the
//! cluster, and only a round that got all its answers makes a node. Hosts keep the deadlines, so no cluster can hold up a
//! preemption.

mod claims;
mod drain;
mod failure;
mod join_deadline;
mod nodes;
mod pools;
mod scale;
mod survey;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use gpucloud_api::link::Dial;
use gpucloud_api::v1::cluster::State as ClusterState;
use gpucloud_common::ids::{ClusterId, VmId};
use gpucloud_planner::expiry::stop_unusable;
use gpucloud_planner::kubernetes::address;
use gpucloud_planner::placement::Wish;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::{Cluster, NodePool, ReleaseNode, Vm};
use gpucloud_state::{Object, State, Topic};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::supervisor::supervised;
use crate::kubernetes::client::{Failure, Kube};
use crate::kubernetes::{members, route};
use crate::leader::Leader;
use crate::leader::sight::Sight;

const ROUND_INTERVAL: Duration = Duration::from_secs(2);
/// A large cluster then takes at most a quarter of the time.
const REST: u32 = 3;
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
const HOSTS_PER_ROUND: usize = 3;
/// Each new connection surveys the cluster again.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(300);

/// Each cluster has a task of its own, so that none takes time from the placement loop.
pub async fn run(leader: &Arc<Leader>) {
    let (mut made, mut known, mut tenders) =
        (leader.replica.subscribe(Topic::Clusters), HashSet::new(), JoinSet::new());
    leader.until_open().await;
    loop {
        let ids: Vec<_> = leader.read(|state| state.kubernetes.clusters.all().map(Object::id).collect());
        for id in ids.into_iter().filter(|id| known.insert(id.clone())) {
            let leader = leader.clone();
            tenders.spawn(async move {
                supervised!("cluster", tend(&leader, &id)).await;
                id
            });
        }
        tokio::select! {
            biased;
            () = made.changed() => {}
            Some(ended) = tenders.join_next() => ended.iter().for_each(|id| _ = known.remove(id)),
        }
    }
}

/// A cluster as the state had it at one moment.
#[derive(Default)]
struct Roster {
    cluster: Cluster,
    dial: Dial,
    control_plane: Option<Vm>,
    pools: Vec<NodePool>,
    workers: Vec<Vm>,
    /// The ids of those whose hosts are unreachable.
    silent: HashSet<String>,
}

impl Roster {
    fn read(state: &State, id: &ClusterId) -> Option<Self> {
        let cluster = state.kubernetes.clusters.get(id)?;
        let is_silent = |vm: &&Vm| state.fleet.hosts.get(&(&vm.host_id).into()).is_some_and(|host| host.unreachable);
        Some(Self {
            cluster: cluster.clone(),
            dial: address::dial(state, cluster),
            control_plane: state.control_plane_of(cluster).cloned(),
            pools: state.kubernetes.node_pools.in_scope(&cluster.id, "").cloned().collect(),
            workers: state.workers_of(cluster).cloned().collect(),
            silent: state.workers_of(cluster).filter(is_silent).map(|vm| vm.id.clone()).collect(),
        })
    }

    /// Those that count for its size.
    fn staying_in<'a>(&'a self, pool: &'a NodePool) -> impl Iterator<Item = &'a Vm> {
        self.workers.iter().filter(|vm| vm.node().pool_id == pool.id && !vm.is_leaving())
    }
}

/// What one leader remembers of one cluster. The next can do without.
#[derive(Default)]
struct Tender {
    sight: Sight,
    connection: Option<(Kube, Instant)>,
    /// In a row.
    failures: u32,
    /// Chooses the host that dials.
    attempt: usize,
    retry_at: Option<Instant>,
    nodes: nodes::Memory,
    join_deadline: join_deadline::Memory,
    pools: pools::Memory,
    scaler: scale::Memory,
}

async fn tend(leader: &Leader, id: &ClusterId) {
    let mut tender = Tender::default();
    while let Some(roster) = leader.read(|state| Roster::read(state, id)) {
        let start = Instant::now();
        tender.round(leader, &roster).await;
        leader.sights.publish(id, Some(tender.sight.clone()));
        let is_hurried = roster.workers.iter().any(Vm::is_leaving) || tender.failures > 0;
        sleep(if is_hurried { ROUND_INTERVAL / 2 } else { ROUND_INTERVAL.max(start.elapsed() * REST) }).await;
    }
    leader.sights.publish(id, None);
}

/// What fails comes round again.
async fn commit(leader: &Leader, action: Action) {
    leader.commit(None, action).await.ok();
}

async fn release(leader: &Leader, vm: &Vm) {
    if !vm.node().is_drained {
        commit(leader, Action::ReleaseNode(ReleaseNode { vm_id: vm.id.clone(), run: vm.run })).await;
    }
}

/// It waits in the queue if there is no room.
async fn create(leader: &Leader, cluster: &Cluster, vm: Vm) -> Result<(), String> {
    if cluster.owner_id.is_empty() {
        return Err(format!("the cluster's owner has left; run `gcloudctl user give USER cluster {}`", cluster.name));
    }
    let (id, owner_id) = (VmId::from_entropy(leader.ambient.entropy()).to_string(), cluster.owner_id.clone());
    let wish = Wish::Create(vec![Vm { id, owner_id, queue_time_ms: 1, ..vm }]);
    leader.placer.place(None, wish).await.map(drop).map_err(|refusal| refusal.message().to_owned())
}

impl Tender {
    async fn round(&mut self, leader: &Leader, roster: &Roster) {
        let cluster = &roster.cluster;
        if !self.sight.is_of(cluster, &roster.dial) {
            (self.connection, self.failures, self.retry_at) = Default::default();
            self.sight = Sight::new(cluster, &roster.dial);
        }
        if let Some(model) =
            cluster.control_plane.as_ref().filter(|_| roster.control_plane.is_none() && !cluster.deleting)
        {
            let made = create(leader, cluster, model.clone()).await;
            self.sight.state = if made.is_ok() { ClusterState::Starting } else { ClusterState::Unreachable };
            self.sight.reason =
                made.err().map(|cause| format!("its control plane has no VM: {cause}")).unwrap_or_default();
            (self.connection, self.failures, self.retry_at) = Default::default();
            return;
        }
        self.pools.prune(leader, roster, &self.sight, self.connection.as_mut().map(|(kube, _)| kube)).await;

        let is_hurried = roster.workers.iter().any(|vm| vm.is_leaving() && !roster.silent.contains(&vm.id));
        if is_hurried || cluster.deleting || self.retry_at.is_none_or(|due| due <= Instant::now()) {
            let was_connected = self.connection.is_some();
            match self.consult(leader, roster).await {
                // A connection may break for many reasons, and the next one tells.
                Err(failure) if was_connected && failure.code.is_none() => {}
                Ok(()) => (self.failures, self.retry_at) = (0, None),
                Err(failure) => self.note(leader, roster, &failure),
            }
        }
        for (vm, cause) in self.join_deadline.overdue(roster, &self.sight, Instant::now()) {
            commit(leader, leader.read(|state| stop_unusable(state, vm, &cause))).await;
        }
        if cluster.deleting {
            self.tear_down(leader, roster).await;
        }
    }

    fn note(&mut self, leader: &Leader, roster: &Roster, failure: &Failure) {
        (self.failures, self.attempt) =
            (self.failures.saturating_add(1), self.attempt + usize::from(failure.code.is_none()));
        failure::record_failure(
            &mut self.sight,
            &roster.cluster,
            roster.control_plane.as_ref(),
            failure,
            leader.ambient.now_ms(),
        );
        let backoff = LONGEST_BACKOFF.min(Duration::from_secs(1 << self.failures.min(5)));
        self.retry_at = (self.sight.state != ClusterState::Starting).then(|| Instant::now() + backoff);
    }

    /// It stays with the host that gets through.
    async fn connect(&mut self, leader: &Leader, cluster: &Cluster) -> Result<Kube, Failure> {
        let mut connected = Kube::connect(leader, cluster, self.attempt).await;
        for _ in 1..route::ways(leader, cluster).min(HOSTS_PER_ROUND) {
            if let Err(first) = connected {
                self.attempt += 1;
                connected = Kube::connect(leader, cluster, self.attempt).await.or(Err(first));
            }
        }
        connected
    }

    async fn consult(&mut self, leader: &Leader, roster: &Roster) -> Result<(), Failure> {
        let (mut kube, since) = match self.connection.take().filter(|(_, since)| since.elapsed() < CONNECTION_LIFETIME)
        {
            Some(open) => open,
            None => {
                let mut kube = self.connect(leader, &roster.cluster).await?;
                survey::survey(&mut kube, &roster.cluster, &mut self.sight).await?;
                (kube, Instant::now())
            }
        };
        let joined = self.nodes.tend(leader, &mut kube, roster, &mut self.sight).await?;
        if !roster.cluster.is_attached() {
            members::dismiss_former(leader, &mut kube, &roster.cluster).await?;
        }
        self.sight.pools.clear();
        self.scaler.scale(leader, &mut kube, roster, &joined, &mut self.sight).await?;
        (self.sight.state, self.sight.reason) = (ClusterState::Ready, String::new());
        if let Some(scaled) = leader.read(|state| Roster::read(state, &roster.cluster.id())) {
            self.pools.fill(leader, &scaled, &mut self.sight).await;
        }
        self.connection = Some((kube, since));
        Ok(())
    }

    /// Lets the volume for claims go if no claim is to be retained. Returns false if the cluster is to be asked again.
    async fn settle_claims(&mut self, leader: &Leader, cluster: &Cluster) -> bool {
        if !cluster.keeps_claims {
            return true;
        }
        let Some((kube, _)) = &mut self.connection else { return self.failures > 1 };
        match claims::any_is_retained(kube, cluster).await {
            Ok(false) => leader.commit(None, Action::ReleaseClaims(cluster.id.clone())).await.is_ok(),
            // Claims are kept when in doubt.
            Ok(true) | Err(_) => true,
        }
    }

    /// A node whose host is silent stays as a tombstone, and does not keep its cluster.
    async fn tear_down(&mut self, leader: &Leader, roster: &Roster) {
        for vm in &roster.workers {
            if !vm.is_deleted() {
                commit(leader, Action::DeleteVm(vm.id.clone())).await;
            } else if self.failures > 1 || roster.silent.contains(&vm.id) {
                release(leader, vm).await;
            }
        }
        match &roster.control_plane {
            _ if roster.workers.len() > roster.silent.len() || roster.workers.iter().any(|vm| !vm.is_deleted()) => {}
            Some(vm) if vm.is_deleted() => {}
            Some(vm) => {
                if self.settle_claims(leader, &roster.cluster).await {
                    commit(leader, Action::DeleteVm(vm.id.clone())).await;
                }
            }
            None => commit(leader, Action::ForgetCluster(roster.cluster.id.clone())).await,
        }
    }
}
