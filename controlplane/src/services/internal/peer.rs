//! `PeerService`: what a controller answers to another controller, whether or not it leads.

use futures_util::stream;
use gpucloud_api::link::Greeting;
use gpucloud_api::link::peer_service_server::PeerService;
use gpucloud_api::v1::Chunk;
use gpucloud_client::parse_endpoint;
use gpucloud_common::text::printable;
use gpucloud_raft::RequestHandler;
use tonic::{Request, Response, Status, Streaming};

use crate::hosts::links::ChunkStream;
use crate::secrets::origin::Origin;
use crate::services::Api;
use crate::services::request::Reply;
use crate::services::request::authorization::{check_controller_not_removed, needs_controller_certificate};

const MAX_ADDRESS_BYTES: usize = 300;
const MAX_RELEASE_CHARS: usize = 64;

#[tonic::async_trait]
impl PeerService for Api {
    type RaftStream = ChunkStream;

    async fn raft(&self, request: Request<Streaming<Chunk>>) -> Reply<ChunkStream> {
        let Some(Origin::Controller { key, .. }) = request.extensions().get().cloned() else {
            return Err(needs_controller_certificate());
        };
        let start = (self.core.clone(), key, request.into_inner(), RequestHandler::default());
        let replies = stream::try_unfold(start, |(core, key, mut requests, mut inbound)| async move {
            let Some(request) = requests.message().await? else { return Ok(None) };
            // The stream lasts long, and the peer may have been removed since the stream was authorized.
            core.read(|state| check_controller_not_removed(state, &key))?;
            let reply = inbound.answer(&core.replica, request.data.into()).await;
            let data = reply.map_err(|cause| core.unavailable(cause))?.into();
            Ok(Some((Chunk { data }, (core, key, requests, inbound))))
        });
        Ok(Response::new(Box::pin(replies)))
    }

    async fn greet(&self, request: Request<Greeting>) -> Reply<Greeting> {
        self.core.peers.record_greeting(sanitize_greeting(request.into_inner())?);
        Ok(Response::new(self.core.peers.own_greeting.clone()))
    }
}

/// A greeting's texts end up in headers, in tokens and on terminals.
pub(super) fn sanitize_greeting(greeting: Greeting) -> Result<Greeting, Status> {
    let address = parse_endpoint(&greeting.address)?;
    if address.len() > MAX_ADDRESS_BYTES || address.contains(',') {
        return Err(Status::invalid_argument("a controller's address must be one HOST:PORT; check its --advertise"));
    }
    let release = printable(&greeting.release).chars().take(MAX_RELEASE_CHARS).collect();
    Ok(Greeting { address, release, ..greeting })
}
