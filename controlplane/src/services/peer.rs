//! What a controller answers to another, whether or not it leads.

use futures_util::stream;
use gpucloud_api::link::Greeting;
use gpucloud_api::link::peer_service_server::PeerService;
use gpucloud_api::v1::Chunk;
use gpucloud_raft::Inbound;
use tonic::{Request, Response, Status, Streaming};

use super::call::Reply;
use super::{Api, gate};
use crate::hosts::links::Chunks;
use crate::secrets::authority::Origin;

#[tonic::async_trait]
impl PeerService for Api {
    type RaftStream = Chunks;

    async fn raft(&self, request: Request<Streaming<Chunk>>) -> Reply<Chunks> {
        let Some(Origin::Controller { key, .. }) = request.extensions().get().cloned() else {
            return Err(Status::unauthenticated("this call needs a controller's certificate"));
        };
        let start = (self.core.clone(), key, request.into_inner(), Inbound::default());
        let replies = stream::try_unfold(start, |(core, key, mut requests, mut inbound)| async move {
            let Some(request) = requests.message().await? else { return Ok(None) };
            core.read(|state| gate::check_not_removed(state, &key))?;
            let reply = inbound.answer(&core.replica, request.data.into()).await;
            let data = reply.map_err(|cause| core.unavailable(cause))?.into();
            Ok(Some((Chunk { data }, (core, key, requests, inbound))))
        });
        Ok(Response::new(Box::pin(replies)))
    }

    async fn greet(&self, request: Request<Greeting>) -> Reply<Greeting> {
        self.core.peers.hear(super::node::sanitised(request.into_inner())?);
        Ok(Response::new(self.core.peers.own.clone()))
    }
}
