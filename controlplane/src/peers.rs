//! The other controllers: where they are, and connections to them.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};

use futures_util::future::BoxFuture;
use gpucloud_api::link::Greeting;
use gpucloud_api::link::peer_service_client::PeerServiceClient;
use gpucloud_api::v1::Chunk;
use gpucloud_client::{Channel, Credentials, Network, Purpose};
use gpucloud_common::node::PROTOCOL_HEADER;
use gpucloud_raft::{Line, Transport};
use gpucloud_state::{State, protocols_of};
use prost::bytes::Bytes;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use crate::config::Config;
use crate::secrets::Identity;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Raft,
    /// For forwarded calls, which must not hold up Raft.
    Calls,
    /// A new connection each time.
    Bulk,
}

type Slot = Arc<tokio::sync::Mutex<Option<Channel>>>;

pub struct Peers {
    pub own: Greeting,
    pub credentials: Credentials,
    network: Arc<dyn Network>,
    /// Of all controllers, by number. They are not taken from the log alone: one that has moved must be found
    /// before anything can be committed.
    pub addresses: watch::Sender<BTreeMap<u64, String>>,
    /// What each has last said of itself.
    heard: Mutex<BTreeMap<u64, Greeting>>,
    connections: Mutex<BTreeMap<(String, Lane), Slot>>,
}

impl Peers {
    pub fn new(config: &Config, identity: &Identity, credentials: Credentials) -> Self {
        let own = config.greeting(identity.member.id);
        let known = identity.member.addresses.clone().into_iter().chain([(own.id, own.address.clone())]);
        Self {
            credentials,
            network: config.network.clone(),
            addresses: watch::Sender::new(known.collect()),
            heard: Mutex::new([(own.id, own.clone())].into()),
            connections: Mutex::default(),
            own,
        }
    }

    /// Takes in what the state knows. Numbers above its last are of controllers that it has yet to hear of.
    pub fn follow(&self, state: &State) {
        self.credentials
            .trust
            .set_controller_keys(state.fleet.controllers.all().map(|known| known.public_key.clone()).collect());
        let heard = self.heard.lock().unwrap();
        self.addresses.send_if_modified(|addresses| {
            let mut new = addresses.clone();
            new.retain(|id, _| *id > state.cloud.last_controller_number);
            for controller in state.fleet.controllers.all() {
                let said = heard.get(&controller.number).map_or(controller.address(), |said| &said.address);
                new.insert(controller.number, said.to_owned());
            }
            std::mem::replace(addresses, new) != *addresses
        });
        let addresses = self.addresses.borrow();
        self.connections.lock().unwrap().retain(|(address, _), _| addresses.values().any(|known| known == address));
    }

    pub fn hear(&self, greeting: Greeting) {
        let (id, address) = (greeting.id, greeting.address.clone());
        if id != self.own.id {
            self.heard.lock().unwrap().insert(id, greeting);
            self.addresses.send_if_modified(|all| all.insert(id, address.clone()).is_none_or(|old| old != address));
        }
    }

    pub fn heard(&self, id: u64) -> Option<Greeting> {
        self.heard.lock().unwrap().get(&id).cloned()
    }

    /// This controller's first.
    pub fn endpoints(&self) -> Vec<String> {
        let mut all = vec![self.own.address.clone()];
        for address in self.addresses.borrow().values() {
            all.extend((!all.contains(address)).then(|| address.clone()));
        }
        all
    }

    pub fn header(&self) -> Option<http::HeaderValue> {
        self.endpoints().join(",").try_into().ok()
    }

    /// A connection that fails is replaced at the next call.
    pub async fn channel(&self, id: u64, lane: Lane) -> Result<Channel, Status> {
        let address = self.addresses.borrow().get(&id).cloned();
        let address = address.ok_or_else(|| Status::unavailable("its address is not known yet"))?;
        let connect = |purpose| self.network.connect(&address, &self.credentials, purpose);
        if lane == Lane::Bulk {
            return connect(Purpose::Bulk).await;
        }
        let slot = self.connections.lock().unwrap().entry((address.clone(), lane)).or_default().clone();
        let mut held = slot.lock().await;
        if let Some(channel) = &*held {
            return Ok(channel.clone());
        }
        let inner = connect(if lane == Lane::Raft { Purpose::Calls } else { Purpose::Link }).await?;
        let owner = Arc::downgrade(&slot);
        let channel = Channel::new(&address, move |request| {
            let (response, owner) = (inner.send(request), owner.clone());
            Box::pin(async move {
                response.await.inspect_err(|_| {
                    owner.upgrade().and_then(|slot| slot.try_lock().ok()?.take());
                })
            })
        });
        Ok(held.insert(channel).clone())
    }

    pub async fn client(&self, id: u64, lane: Lane) -> Result<PeerServiceClient<Channel>, Status> {
        let channel = self.channel(id, lane).await?.with_header(PROTOCOL_HEADER, &protocols_of(&self.own).to_string());
        Ok(PeerServiceClient::new(channel))
    }
}

impl Transport for Peers {
    fn open(&self, to: u64) -> BoxFuture<'_, io::Result<Box<dyn Line>>> {
        Box::pin(async move {
            let (requests, outgoing) = mpsc::channel(1);
            let open = async { self.client(to, Lane::Raft).await?.raft(ReceiverStream::new(outgoing)).await };
            let replies = open.await.map_err(io::Error::other)?.into_inner();
            Ok(Box::new(RaftLine { requests, replies }) as Box<dyn Line>)
        })
    }
}

struct RaftLine {
    requests: mpsc::Sender<Chunk>,
    replies: Streaming<Chunk>,
}

impl Line for RaftLine {
    fn exchange(&mut self, request: Bytes) -> BoxFuture<'_, io::Result<Bytes>> {
        Box::pin(async move {
            self.requests.send(Chunk { data: request.into() }).await.map_err(io::Error::other)?;
            let reply = self.replies.message().await.map_err(io::Error::other)?;
            Ok(reply.ok_or(io::ErrorKind::UnexpectedEof)?.data.into())
        })
    }
}
