//! Following a cluster or its nodes until they get somewhere.

use std::time::Duration;

use gpucloud_api::v1::cluster::State;
use gpucloud_api::v1::cluster_node::Step;
use gpucloud_api::v1::{Cluster, NodePool, Vm};
use gpucloud_common::text::printable;

use super::show::{self, with_reason};
use crate::error::{Exit, Result};
use crate::session::Session;
use crate::wait::{Waiting, poll};

const POLL: Duration = Duration::from_millis(500);

fn describe(cluster: &Cluster) -> String {
    with_reason(format!("the cluster {} is {}", cluster.name, cluster.state().as_str_name()), &cluster.reason)
}

/// `awaited` says what is still missing, if anything is.
async fn follow(
    session: &Session,
    waiting: Waiting,
    id: &str,
    awaited: impl Fn(&Cluster) -> Result<Option<String>>,
) -> Result<Cluster> {
    let (mut told, mut pause) = (String::new(), Duration::ZERO);
    let wait = async {
        loop {
            let cluster = poll(pause, async || super::get(session, id).await).await?;
            let Some(news) = awaited(&cluster)?.filter(|_| !waiting.no_wait) else { return Ok(cluster) };
            if news != told {
                eprintln!("{}", printable(&news));
            }
            (told, pause) = (news, POLL);
        }
    };
    waiting.bound(wait).await.unwrap_or_else(|(exit, what)| {
        Err(exit.because(format!("{what}; {told}. The work goes on, and `gcloudctl cluster get` shows it")))
    })
}

/// What there is to wait for, unless waiting will not help.
fn readiness(cluster: &Cluster) -> Result<Option<String>> {
    match cluster.state() {
        State::Ready => Ok(None),
        State::Starting if cluster.simulated => {
            eprintln!("Its control plane is simulated, so it runs no Kubernetes and gets no nodes.");
            Ok(None)
        }
        State::Starting => Ok(Some(describe(cluster))),
        _ => Err(Exit::Failed.because(format!("{}. It stays, and the cloud goes on trying", describe(cluster)))),
    }
}

pub async fn until_ready(session: &Session, waiting: Waiting, cluster: Cluster) -> Result<Cluster> {
    if waiting.no_wait { Ok(cluster) } else { follow(session, waiting, &cluster.id, readiness).await }
}

pub async fn until_gone(session: &Session, waiting: Waiting, cluster: Cluster) -> Result {
    match follow(session, waiting, &cluster.id, |cluster| Ok(Some(describe(cluster)))).await {
        Err(error) if error.exit != Exit::NotFound => Err(error),
        _ => Ok(()),
    }
}

pub async fn until_joined(session: &Session, waiting: Waiting, vm: &Vm) -> Result {
    if waiting.no_wait || vm.cluster.is_empty() || vm.simulated {
        return Ok(());
    }
    let awaited = |cluster: &Cluster| match cluster.nodes.iter().find(|node| node.vm_id == vm.id) {
        Some(node) if node.step() == Step::Ready => Ok(None),
        Some(node) if matches!(node.step(), Step::Draining | Step::Leaving | Step::Stopped) => {
            Err(Exit::Failed.because(show::node(node)))
        }
        Some(node) => Ok(readiness(cluster)?.or(Some(show::node(node)))),
        None => Err(Exit::NotFound.because(format!("the VM {} was deleted", vm.name))),
    };
    follow(session, waiting, &vm.cluster, awaited).await.map(drop)
}

/// Until it has as many nodes as it keeps, and all are ready.
pub async fn until_whole(session: &Session, waiting: Waiting, pool: NodePool) -> Result<NodePool> {
    if waiting.no_wait {
        return Ok(pool);
    }
    let find = |cluster: &Cluster| {
        let found = cluster.node_pools.iter().find(|it| it.id == pool.id).cloned();
        found.ok_or_else(|| Exit::NotFound.because(format!("the node pool {} was deleted", pool.name)))
    };
    let awaited = |cluster: &Cluster| {
        let pool = find(cluster)?;
        let (ready, late) = (show::ready(&pool.nodes), pool.nodes.iter().find(|node| node.step() != Step::Ready));
        let progress =
            with_reason(format!("{ready} of {} nodes are ready", pool.size), &late.map_or(pool.reason, show::node));
        match late.is_none() && ready == pool.size as usize {
            true => Ok(None),
            false if cluster.state() == State::Ready => Ok(Some(progress)),
            false => readiness(cluster),
        }
    };
    find(&follow(session, waiting, &pool.cluster, awaited).await?)
}
