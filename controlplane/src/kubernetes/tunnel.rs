//! Lets kubectl reach a cluster through any controller's own port, with no other program running.
//!
//! Its TLS server name says which cluster, and whose API token stands behind the connection. That name travels in the
//! clear, so it only opens the way; the cluster itself checks the user, inside TLS that no controller opens.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, StreamExt, TryStreamExt};
use gpucloud_api::link::node_service_client::NodeServiceClient;
use gpucloud_api::v1::Chunk;
use gpucloud_client::{Client, Purpose};
use gpucloud_state::TUNNEL_DOMAIN;
use tokio::net::TcpStream;
use tokio::time::sleep;
use tonic::Status;

use super::route;
use crate::hosts::links::Chunks;
use crate::leader::Leader;
use crate::leader::caller::has_role;
use crate::secrets::key_ring::KeyRing;

/// Of an id, without its prefix.
const DIGITS: usize = 16;
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A key rotation ends all names, because whoever has the old key could make any of them.
pub fn server_name(secrets: &KeyRing, cluster_id: &str, token_id: &str) -> String {
    let ids = [cluster_id, token_id].map(|id| id.rsplit('_').next().unwrap_or_default()).concat();
    format!("{ids}{}.{TUNNEL_DOMAIN}", hex::encode(&secrets.newest().derive(&format!("tunnel {ids}"))[..12]))
}

/// The ids of the cluster and the token, if the cloud has given out that name.
pub fn ids_in(secrets: &KeyRing, name: &str) -> Option<(String, String)> {
    let (cluster, token) =
        (format!("cluster_{}", name.get(..DIGITS)?), format!("token_{}", name.get(DIGITS..2 * DIGITS)?));
    // Compared by their MACs, so that the time taken tells nothing.
    (secrets.newest().derive(&server_name(secrets, &cluster, &token)) == secrets.newest().derive(name))
        .then_some((cluster, token))
}

/// On the controller that the user has reached. `hello` has been read from `tcp` already.
pub async fn relay(leader: Client, name: String, hello: Vec<u8>, tcp: TcpStream) -> Result<(), Status> {
    let (reader, writer) = tcp.into_split();
    let sent = stream::iter([name.into(), hello].map(|data| Chunk { data })).chain(route::chunks_of(reader));
    let request = leader.request(sent);
    let received = NodeServiceClient::new(leader.dialer.connect(Purpose::Bulk).await?).tunnel(request).await?;
    route::pour(received.into_inner().boxed(), writer).await;
    Ok(())
}

/// On the leader.
pub async fn open(leader: Arc<Leader>, mut from_user: Chunks) -> Result<Chunks, Status> {
    let refusal = || Status::permission_denied("this kubeconfig has ended");
    let name = from_user.try_next().await?.unwrap_or_default().data;
    let (cluster_id, token_id) = ids_in(&leader.keys().secrets, &String::from_utf8_lossy(&name)).ok_or_else(refusal)?;
    let cluster = leader.read(|state| state.kubernetes.clusters.require(&cluster_id).cloned())?;
    let (core, tenant_id) = (leader.core.clone(), cluster.tenant_id.clone());
    let is_allowed = move || core.read(|state| has_role(state, &token_id, &tenant_id, core.ambient.now_ms()));
    if !is_allowed() {
        return Err(refusal());
    }
    let permit = leader.throttle.admit_stream(&(&cluster.tenant_id).into())?;
    let from_server = route::open(&leader, &cluster, 0, from_user).await?;
    let end = async move {
        let _held = permit;
        while is_allowed() {
            sleep(CHECK_INTERVAL).await;
        }
    };
    Ok(from_server.take_until(end).boxed())
}
