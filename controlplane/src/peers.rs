//! The other controllers: their addresses, and connections to them.
//!
//! Raft's messages and the calls that a follower forwards to the leader both travel over these connections.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, Weak};

use futures_util::future::BoxFuture;
use gpucloud_api::link::Greeting;
use gpucloud_api::link::peer_service_client::PeerServiceClient;
use gpucloud_api::v1::Chunk;
use gpucloud_client::{Channel, Credentials, Network, Purpose};
use gpucloud_common::node::PROTOCOL_HEADER;
use gpucloud_raft::{Connection, Transport};
use gpucloud_state::{State, protocols_of};
use prost::bytes::Bytes;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use crate::config::Config;
use crate::secrets::Identity;

/// Each kind of traffic has its own connection to a peer, so that forwarded calls cannot hold up Raft.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ConnectionKind {
    Raft,
    /// Calls that a follower forwards to the leader.
    Calls,
    /// A forwarded call that moves much data. Each such call gets a new connection.
    Bulk,
}

/// A shared connection, or `None` while there is none. The lock is held while connecting, so callers dial only once.
type CachedChannel = tokio::sync::Mutex<Option<Channel>>;

pub struct Peers {
    /// What this controller tells the others about itself.
    pub own_greeting: Greeting,
    pub credentials: Credentials,
    network: Arc<dyn Network>,
    /// The address of every controller, by its number. Greetings update these as well as the log does, because a
    /// controller that has moved must be found before anything can be committed.
    pub addresses: watch::Sender<BTreeMap<u64, String>>,
    /// The latest greeting from each controller, by its number.
    greetings: Mutex<BTreeMap<u64, Greeting>>,
    connections: Mutex<BTreeMap<(String, ConnectionKind), Arc<CachedChannel>>>,
}

impl Peers {
    pub fn new(config: &Config, identity: &Identity, credentials: Credentials) -> Self {
        let own_greeting = config.greeting(identity.member.id);
        let mut addresses = identity.member.addresses.clone();
        addresses.insert(own_greeting.id, own_greeting.address.clone());
        Self {
            credentials,
            network: config.network.clone(),
            addresses: watch::Sender::new(addresses),
            greetings: Mutex::new([(own_greeting.id, own_greeting.clone())].into()),
            connections: Mutex::default(),
            own_greeting,
        }
    }

    pub fn own_address(&self) -> &str {
        &self.own_greeting.address
    }

    /// Takes the controllers' keys and addresses from the state, and closes connections to any other address.
    pub fn update_from_state(&self, state: &State) {
        let keys = state.fleet.controllers.all().map(|controller| controller.public_key.clone()).collect();
        self.credentials.trust.set_controller_keys(keys);

        let greetings = self.greetings.lock().unwrap();
        self.addresses.send_if_modified(|addresses| {
            let mut updated = addresses.clone();
            // A higher number belongs to a controller that this copy of the state has yet to hear of.
            updated.retain(|number, _| *number > state.cloud.last_controller_number);
            for controller in state.fleet.controllers.all() {
                let greeting = greetings.get(&controller.number);
                let address = greeting.map_or(controller.address(), |greeting| &greeting.address);
                updated.insert(controller.number, address.to_owned());
            }
            let has_changed = updated != *addresses;
            *addresses = updated;
            has_changed
        });

        let addresses = self.addresses.borrow();
        self.connections.lock().unwrap().retain(|(address, _), _| addresses.values().any(|known| known == address));
    }

    pub fn record_greeting(&self, greeting: Greeting) {
        let number = greeting.id;
        if number == self.own_greeting.id {
            return;
        }
        let address = greeting.address.clone();
        self.greetings.lock().unwrap().insert(number, greeting);
        self.addresses.send_if_modified(|addresses| {
            let old_address = addresses.insert(number, address.clone());
            old_address != Some(address)
        });
    }

    pub fn last_greeting(&self, number: u64) -> Option<Greeting> {
        self.greetings.lock().unwrap().get(&number).cloned()
    }

    /// The addresses of all controllers, beginning with this controller's.
    pub fn endpoints(&self) -> Vec<String> {
        let mut endpoints = vec![self.own_greeting.address.clone()];
        for address in self.addresses.borrow().values() {
            if !endpoints.contains(address) {
                endpoints.push(address.clone());
            }
        }
        endpoints
    }

    /// The endpoints as a reply's header, from which clients learn of new controllers.
    pub fn endpoints_header(&self) -> Option<http::HeaderValue> {
        self.endpoints().join(",").try_into().ok()
    }

    /// Returns the connection of that kind to a controller, and opens it if necessary.
    pub async fn channel(&self, number: u64, kind: ConnectionKind) -> Result<Channel, Status> {
        let Some(address) = self.addresses.borrow().get(&number).cloned() else {
            return Err(Status::unavailable(format!("the address of controller number {number} is not known yet")));
        };
        let connect = |purpose| self.network.connect(&address, &self.credentials, purpose);
        let purpose = match kind {
            ConnectionKind::Bulk => return connect(Purpose::Bulk).await,
            ConnectionKind::Raft => Purpose::Calls,
            ConnectionKind::Calls => Purpose::Link,
        };
        let cache = self.connections.lock().unwrap().entry((address.clone(), kind)).or_default().clone();
        let mut cached = cache.lock().await;
        if let Some(channel) = &*cached {
            return Ok(channel.clone());
        }
        let channel = uncache_on_failure(connect(purpose).await?, &address, Arc::downgrade(&cache));
        Ok(cached.insert(channel).clone())
    }

    pub async fn client(&self, number: u64, kind: ConnectionKind) -> Result<PeerServiceClient<Channel>, Status> {
        let channel = self.channel(number, kind).await?;
        let protocols = protocols_of(&self.own_greeting).to_string();
        Ok(PeerServiceClient::new(channel.with_header(PROTOCOL_HEADER, &protocols)))
    }
}

/// Wraps a connection so that a failed call empties `cache`. The next call then opens a new connection.
fn uncache_on_failure(channel: Channel, address: &str, cache: Weak<CachedChannel>) -> Channel {
    Channel::new(address, move |request| {
        let response = channel.send(request);
        let cache = cache.clone();
        Box::pin(async move {
            let response = response.await;
            if response.is_err()
                && let Some(cache) = cache.upgrade()
                && let Ok(mut cached) = cache.try_lock()
            {
                *cached = None;
            }
            response
        })
    })
}

impl Transport for Peers {
    fn open(&self, to: u64) -> BoxFuture<'_, io::Result<Box<dyn Connection>>> {
        Box::pin(async move {
            let (requests, outgoing) = mpsc::channel(1);
            let mut client = self.client(to, ConnectionKind::Raft).await.map_err(io::Error::other)?;
            let replies = client.raft(ReceiverStream::new(outgoing)).await.map_err(io::Error::other)?.into_inner();
            Ok(Box::new(RaftStream { requests, replies }) as Box<dyn Connection>)
        })
    }
}

/// One gRPC stream to a peer, on which each Raft request gets one reply.
struct RaftStream {
    requests: mpsc::Sender<Chunk>,
    replies: Streaming<Chunk>,
}

impl Connection for RaftStream {
    fn exchange(&mut self, request: Bytes) -> BoxFuture<'_, io::Result<Bytes>> {
        Box::pin(async move {
            self.requests.send(Chunk { data: request.into() }).await.map_err(io::Error::other)?;
            let reply = self.replies.message().await.map_err(io::Error::other)?;
            Ok(reply.ok_or(io::ErrorKind::UnexpectedEof)?.data.into())
        })
    }
}
