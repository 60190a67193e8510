//! One running controller. It wires the replica, the reconcilers, the services and the server together.

use std::sync::Arc;

use anyhow::{Context, Result};
use gpucloud_client::{Channel, Client, Credentials, Dialer};
use gpucloud_raft::{Replica, Standing, Store};
use gpucloud_state::State;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::config::{Config, End};
use crate::leader::{Core, Seat};
use crate::peers::Peers;
use crate::reconcilers::{self, certificate, greetings};
use crate::replicated::ReplicatedState;
use crate::secrets::Identity;
use crate::secrets::authority::Origin;
use crate::server;
use crate::server::public_tls::PublicCertificate;
use crate::server::routing::Router;
use crate::services;

#[derive(Clone)]
pub struct Controller {
    pub(crate) core: Arc<Core>,
    router: Arc<Router>,
}

impl Controller {
    /// A lone controller keeps users waiting until [`open`](Self::open).
    pub async fn start(config: Config, identity: Identity, store: Store) -> Result<Self> {
        let keys = identity.keys()?;
        let id = identity.member.id;
        let peers = Arc::new(Peers::new(&config, &identity, Credentials::new(&keys.authority.pin())));
        let replica = Replica::<ReplicatedState>::start(id, store, peers.clone(), config.min_log_bytes).await?;
        if let Some(in_force) = replica.read(|state| state.is_founded().then_some(state.cloud.protocol)) {
            config.protocols.check("this machine", in_force).context("this release cannot use the data directory")?;
        }
        let open = watch::Sender::new(replica.read(|state| state.fleet.controllers.all().count() != 1));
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
        tokio::spawn(reconcilers::run(core.clone(), seats));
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
            end = greetings::keep_in_touch(&self.core) => {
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
        Client::for_node(dialer, gpucloud_state::protocols_of(&peers.own))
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
