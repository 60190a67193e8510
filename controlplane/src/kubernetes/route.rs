//! Byte streams to a cluster's API server, or to a webhook's. A controller dials nothing that a tenant has chosen: a host does, from that
//! tenant's network.

use std::net::Ipv4Addr;

use futures_util::stream::{self, Stream, StreamExt};
use gpucloud_api::link::open::Target;
use gpucloud_api::link::{Dial, Open};
use gpucloud_api::v1::Chunk;
use gpucloud_common::ids::HostId;
use gpucloud_planner::kubernetes::address::{dial, dial_to, serving_vm, vm_at};
use gpucloud_state::store::vm::Claim;
use gpucloud_state::store::{Cluster, Host, Vm};
use gpucloud_state::{Object, State};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tonic::Status;

use crate::hosts::links::Chunks;
use crate::leader::Leader;

const CHUNK_BYTES: usize = 64 << 10;

pub fn chunks_of(reader: impl AsyncRead + Unpin + Send + 'static) -> impl Stream<Item = Chunk> + Send + 'static {
    stream::unfold(reader, |mut reader| async {
        let mut data = Vec::with_capacity(CHUNK_BYTES);
        reader.read_buf(&mut data).await.is_ok_and(|length| length > 0).then_some((Chunk { data }, reader))
    })
}

pub async fn pour(mut chunks: Chunks, mut writer: impl AsyncWrite + Unpin) {
    while let Some(Ok(chunk)) = chunks.next().await
        && writer.write_all(&chunk.data).await.is_ok()
    {}
    writer.shutdown().await.ok();
}

fn dialling(dial: Dial) -> Open {
    Open { target: Target::Dial.into(), dial: Some(dial), ..Open::default() }
}

fn able_hosts<'a>(leader: &Leader, state: &'a State, dial: &Dial) -> Vec<&'a Host> {
    let has_bridge = |host: &Host| dial.bridge.is_empty() || host.inventory().bridges.contains(&dial.bridge);
    state
        .fleet
        .hosts
        .all()
        .filter(|host| {
            !host.is_providers() && host.is_routed() && has_bridge(host) && leader.links.is_connected(&host.id())
        })
        .collect()
}

/// How many hosts could dial it.
pub fn ways(leader: &Leader, cluster: &Cluster) -> usize {
    leader.read(|state| {
        serving_vm(state, cluster).map_or_else(|| able_hosts(leader, state, &dial(state, cluster)).len(), |_| 1)
    })
}

/// Hosts differ in what they reach, so each further `attempt` takes another.
fn way(
    leader: &Leader,
    state: &State,
    vm: Option<Option<&Vm>>,
    dial: Dial,
    attempt: usize,
) -> Result<(HostId, Open), Status> {
    let refusal = match vm {
        Some(Some(vm)) if vm.claim() == Claim::Held => {
            let port = dial.server.rsplit(':').next().and_then(|port| port.parse().ok()).unwrap_or(0);
            let open = Open { vm_id: vm.id.clone(), target: Target::Port.into(), port, ..Open::default() };
            return Ok(((&vm.host_id).into(), open));
        }
        Some(Some(vm)) => format!("the VM {} is {}", vm.name, vm.state().as_str_name()),
        Some(None) => "no VM has that address".to_owned(),
        None => {
            let hosts = able_hosts(leader, state, &dial);
            match hosts.get(attempt % hosts.len().max(1)) {
                Some(host) => return Ok((host.id(), dialling(dial))),
                None => {
                    "no host of the operator's with --net routed, and any bridge of this tenant's, is linked".to_owned()
                }
            }
        }
    };
    Err(Status::failed_precondition(refusal))
}

pub async fn open(leader: &Leader, cluster: &Cluster, attempt: usize, to_server: Chunks) -> Result<Chunks, Status> {
    let (host, open) =
        leader.read(|state| way(leader, state, serving_vm(state, cluster), dial(state, cluster), attempt))?;
    leader.links.open(host, open, to_server).await
}

pub async fn open_server(
    leader: &Leader,
    tenant_id: &str,
    server: &str,
    attempt: usize,
    to_server: Chunks,
) -> Result<Chunks, Status> {
    let (host, open) = leader.read(|state| {
        way(leader, state, vm_at(state, tenant_id, server), dial_to(state, tenant_id, server), attempt)
    })?;
    leader.links.open(host, open, to_server).await
}

/// As a socket, what `open` makes of the bytes that are written to that.
pub async fn socket<F>(open: impl FnOnce(Chunks) -> F) -> anyhow::Result<DuplexStream>
where
    F: Future<Output = Result<Chunks, Status>>,
{
    let (near, far) = tokio::io::duplex(CHUNK_BYTES);
    let (reader, writer) = tokio::io::split(far);
    let opened = open(chunks_of(reader).map(Ok).boxed()).await;
    tokio::spawn(pour(opened.map_err(|refusal| anyhow::anyhow!("{}", refusal.message()))?, writer));
    Ok(near)
}

/// The address at which an API server outside sees that host.
pub async fn source_address(leader: &Leader, cluster: &Cluster, host: HostId) -> Option<Ipv4Addr> {
    let open = dialling(Dial { only_source: true, ..leader.read(|state| dial(state, cluster)) });
    let answer = leader.links.open(host, open, stream::pending().boxed()).await.ok()?.next().await?.ok()?;
    String::from_utf8(answer.data).ok()?.parse().ok()
}
