//! Byte streams to a cluster's API server. A controller dials nothing that a tenant has chosen: a host does, from that
//! tenant's network.

use std::net::Ipv4Addr;

use futures_util::stream::{self, Stream, StreamExt};
use gpucloud_api::client::host_of;
use gpucloud_api::guest::is_private;
use gpucloud_api::ids::HostId;
use gpucloud_api::link::{Dial, Open, open::Target};
use gpucloud_api::v1::Chunk;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tonic::Status;

use crate::core::Leader;
use crate::links::Chunks;
use crate::state::store::vm::Claim;
use crate::state::store::{Cluster, Host, Vm};
use crate::state::{Object, State};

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

/// `None` if its server is outside the tenant's private network, and else the VM at that address, if there is one.
pub fn serving_vm<'a>(state: &'a State, cluster: &'a Cluster) -> Option<Option<&'a Vm>> {
    let host = host_of(&cluster.server);
    match host.parse::<Ipv4Addr>() {
        _ if !cluster.is_attached() => Some(state.control_plane_of(cluster)),
        Ok(address) => is_private(address)
            .then(|| state.vms.in_scope(&cluster.tenant_id, "").find(|vm| vm.ip_address == address.to_bits())),
        Err(_) => state.vms.find(&cluster.tenant_id, host.trim_end_matches(".internal")).ok().map(Some),
    }
}

pub fn dial(state: &State, cluster: &Cluster) -> Dial {
    let tenant = state.tenants.get(&(&cluster.tenant_id).into());
    let (allowed_ranges, bridge) = tenant.map(|it| (it.allowed_ranges.clone(), it.bridge.clone())).unwrap_or_default();
    Dial {
        tenant_id: cluster.tenant_id.clone(),
        server: cluster.server.clone(),
        allowed_ranges,
        bridge,
        only_source: false,
    }
}

fn dialling(dial: Dial) -> Open {
    Open { target: Target::Dial.into(), dial: Some(dial), ..Open::default() }
}

fn able_hosts<'a>(leader: &Leader, state: &'a State, dial: &Dial) -> Vec<&'a Host> {
    let has_bridge = |host: &Host| dial.bridge.is_empty() || host.inventory().bridges.contains(&dial.bridge);
    state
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
fn way(leader: &Leader, state: &State, cluster: &Cluster, attempt: usize) -> Result<(HostId, Open), Status> {
    let refusal = match serving_vm(state, cluster) {
        Some(Some(vm)) if vm.claim() == Claim::Held => {
            let port = cluster.server.rsplit(':').next().and_then(|port| port.parse().ok()).unwrap_or(0);
            let open = Open { vm_id: vm.id.clone(), target: Target::Port.into(), port, ..Open::default() };
            return Ok(((&vm.host_id).into(), open));
        }
        Some(Some(vm)) => format!("the VM {} is {}", vm.name, vm.state().as_str_name()),
        Some(None) => "no VM has that address".to_owned(),
        None => {
            let dial = dial(state, cluster);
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
    let (host, open) = leader.read(|state| way(leader, state, cluster, attempt))?;
    leader.links.open(host, open, to_server).await
}

/// The address at which an API server outside sees that host.
pub async fn source_address(leader: &Leader, cluster: &Cluster, host: HostId) -> Option<Ipv4Addr> {
    let open = dialling(Dial { only_source: true, ..leader.read(|state| dial(state, cluster)) });
    let answer = leader.links.open(host, open, stream::pending().boxed()).await.ok()?.next().await?.ok()?;
    String::from_utf8(answer.data).ok()?.parse().ok()
}
