//! The controller: replicated state, the API that changes it, and the loops that act on it.

mod certificate;
mod cluster;
mod contact;
mod core;
mod gateway;
mod identity;
mod kubernetes;
mod links;
mod loops;
mod market;
mod metrics;
mod public_tls;
mod routing;
mod server;
mod server_tls;
mod services;
mod state;
mod strangers;
mod traces;
mod warnings;
mod webhook;

use std::sync::Arc;

use anyhow::{Context, Result};
use gpucloud_api::link::Greeting;
use gpucloud_client::{Channel, Client, Credentials, Dialer, Network, Tls};
use gpucloud_common::node::{PROTOCOLS, Protocols, RELEASE};
use gpucloud_raft::Replica;
pub use gpucloud_raft::{Standing, Store};
use tokio::net::TcpListener;
use tokio::sync::watch;

pub use crate::cluster::genesis;
pub use crate::cluster::home::Home;
use crate::cluster::peers::{self, Peers};
pub use crate::core::{Ambient, System};
use crate::core::{Core, Seat};
pub use crate::identity::Identity;
use crate::identity::authority::Origin;
pub use crate::public_tls::PublicCertificate;
use crate::routing::Router;
pub use crate::state::{State, store};

#[derive(Clone)]
pub struct Config {
    /// `HOST:PORT` as others reach it.
    pub address: String,
    pub protocols: Protocols,
    /// The log is not compacted before it has this size.
    pub min_log_bytes: usize,
    pub ambient: Arc<dyn Ambient>,
    pub network: Arc<dyn Network>,
}

impl Config {
    pub fn new(address: String) -> Self {
        Self {
            address,
            protocols: PROTOCOLS,
            min_log_bytes: 1 << 20,
            ambient: Arc::new(System),
            network: Arc::new(Tls),
        }
    }

    fn greeting(&self, id: u64) -> Greeting {
        let Protocols { oldest: oldest_protocol, newest: newest_protocol } = self.protocols;
        Greeting { id, address: self.address.clone(), release: RELEASE.to_owned(), oldest_protocol, newest_protocol }
    }
}

/// Why a controller has stopped serving.
#[derive(Debug)]
pub enum End {
    /// It has been removed from the cloud, or the cloud has been restored without it.
    LockedOut(String),
    Incompatible(String),
    Failed(String),
}

#[derive(Clone)]
pub struct Controller {
    core: Arc<Core>,
    router: Arc<Router>,
}

impl Controller {
    /// A lone controller keeps users waiting until [`open`](Self::open).
    pub async fn start(config: Config, identity: Identity, store: Store) -> Result<Self> {
        let keys = identity.keys()?;
        let id = identity.member.id;
        let peers = Arc::new(Peers::new(&config, &identity, Credentials::new(&keys.authority.pin())));
        let replica = Replica::<State>::start(id, store, peers.clone(), config.min_log_bytes).await?;
        if let Some(in_force) = replica.read(|state| state.is_founded().then_some(state.cloud.protocol)) {
            config.protocols.check("this machine", in_force).context("this release cannot use the data directory")?;
        }
        let open = watch::Sender::new(replica.read(|state| state.controllers.all().count() != 1));
        let core = Arc::new(Core {
            replica,
            ambient: config.ambient,
            epoch: identity.member.epoch,
            key: identity.key,
            keys: watch::Sender::new(keys.into()),
            peers,
            open,
        });
        core.read(|state| core.peers.follow(state));
        certificate::keep_current(core.clone())?;

        let (seats, seat) = watch::channel(Seat::Adrift);
        tokio::spawn(loops::run(core.clone(), seats));
        let routes = services::routes(core.clone())?.prepare();
        let router = Arc::new(Router { core: core.clone(), seat, routes, calls: Default::default() });
        Ok(Self { core, router })
    }

    pub fn listen(&self, listener: TcpListener, public: Option<PublicCertificate>) -> Result<()> {
        server::spawn(listener, self.router.clone(), self.own_client(), public)
    }

    /// Lets users in. Called once the local hosts have linked, so that a first request never meets an empty fleet.
    pub fn open(&self) {
        self.core.open.send_replace(true);
    }

    /// Keeps in touch with the other controllers, until this one can no longer serve.
    pub async fn run(&self) -> End {
        tokio::select! {
            error = self.core.replica.failure() => End::Failed(format!("the controller has stopped: {error}")),
            end = peers::keep_in_touch(&self.core) => {
                self.core.replica.shut_down().await;
                end
            }
        }
    }

    /// What a connection with that client certificate, which TLS has verified, leads to.
    pub fn channel(&self, certificate: Option<&[u8]>) -> Channel {
        self.router.channel(certificate.map_or(Origin::Anonymous, Origin::of))
    }

    /// Calls the leader from within this process, with a controller's rights.
    pub fn own_client(&self) -> Client {
        let (network, peers) = (self.router.channel(Origin::Own), &self.core.peers);
        let dialer = Dialer::new(Arc::new(network), peers.credentials.clone(), vec![peers.own.address.clone()]);
        Client::for_node(dialer, state::protocols_of(&peers.own))
    }

    /// See [`Token::cloud_pin`](gpucloud_client::token::Token::cloud_pin).
    pub fn cloud_pin(&self) -> Vec<u8> {
        self.core.keys().member.cloud_pin()
    }

    pub fn standing(&self) -> watch::Receiver<Standing> {
        self.core.replica.standing()
    }

    pub fn members(&self) -> Vec<gpucloud_raft::Member> {
        self.core.replica.members()
    }

    /// This controller's copy of the state, which may be behind.
    pub fn inspect<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        self.core.read(read)
    }
}
