//! Starts this process's hosts, joins them to the cloud, and keeps each host's link to the controllers running.
//!
//! A process has at most one real host, and any number of simulated hosts.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use gpucloud_api::link::JoinHostsRequest;
use gpucloud_api::link::join_hosts_request::Applicant;
use gpucloud_client::token::Token;
use gpucloud_controlplane::Controller;
use gpucloud_hostd::{Backend, Candidate, LocalHost, Membership, SimulatedHost};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tonic::{Code, Status};

use crate::data_dir::DataDir;
use crate::startup::HostsSetup;

/// Hosts connect in batches of this size. More at once would only queue for their handshakes.
const CONNECT_BATCH: usize = 64;

/// Lets a caller try again while no leader is available, and turns any other failure into an error.
pub fn fail_unless_unavailable(failure: Status) -> Result<()> {
    if failure.code() != Code::Unavailable {
        bail!("{}", failure.message());
    }
    Ok(())
}

/// Hosts that have started, but are not connected to the cloud yet.
pub struct Hosts {
    machine: Candidate,
    local: Option<LocalHost>,
    simulated: Vec<SimulatedHost>,
    request: JoinHostsRequest,
}

impl Hosts {
    /// If `is_unnamed`, nobody has chosen the real host's name, so the cloud may change the name.
    pub async fn start(setup: HostsSetup, is_unnamed: bool, dir: &DataDir) -> Result<Self> {
        fn applicant(host: &impl Backend) -> Applicant {
            Applicant { id: host.id().to_string(), name: host.inventory().name }
        }
        let local = match setup.local {
            Some(config) => Some(LocalHost::start(&dir.host(), config).await.context("cannot start the host")?),
            None => None,
        };
        let hosts = local.iter().map(applicant).chain(setup.simulated.iter().map(applicant)).collect();
        let request = JoinHostsRequest { hosts, may_rename: is_unnamed && local.is_some(), ..Default::default() };
        Ok(Self { machine: setup.machine, local, simulated: setup.simulated, request })
    }

    pub async fn join_with_token(&mut self, token: &Token) -> Result<()> {
        match self.machine.join_with(token, self.request.clone()).await {
            // A host that has joined before goes on, because its VMs need it and the cloud probably still knows it.
            Err(error) if self.machine.has_joined() => tracing::warn!("--join is ignored: {error:#}"),
            outcome => outcome?,
        }
        Ok(())
    }

    /// Joins through the controller in this process, which needs no token.
    pub async fn join_through_own_controller(&mut self, controller: &Controller) -> Result<()> {
        let client = controller.own_client();
        let pin = controller.cloud_pin();
        while let Err(failure) = self.machine.join_through(&client, &pin, self.request.clone()).await? {
            fail_unless_unavailable(failure)?;
        }
        Ok(())
    }

    /// Returns once each host has connected or has been refused. It is an error if no host has connected.
    pub async fn connect(self, own_controller: Option<String>) -> Result<Links> {
        let membership = self.machine.into_member(own_controller);
        let mut links = Links { membership, running: JoinSet::new(), connecting: Vec::new(), has_connected: false };
        if let Some(local) = self.local {
            links.add(local).await;
        }
        for simulated in self.simulated {
            links.add(simulated).await;
        }
        links.wait_for_batch().await;
        if links.has_connected { Ok(links) } else { Err(links.wait_until_all_end().await) }
    }
}

/// The tasks that keep the hosts connected, one for each host.
pub struct Links {
    membership: Arc<Membership>,
    running: JoinSet<anyhow::Error>,
    /// Each receiver gets a message when its host first connects, and is closed if the host is refused.
    connecting: Vec<oneshot::Receiver<()>>,
    has_connected: bool,
}

impl Links {
    async fn add(&mut self, host: impl Backend) {
        let (on_connected, connected) = oneshot::channel();
        self.running.spawn(gpucloud_hostd::serve(Arc::new(host), self.membership.clone(), on_connected));
        self.connecting.push(connected);
        if self.connecting.len() == CONNECT_BATCH {
            self.wait_for_batch().await;
        }
    }

    async fn wait_for_batch(&mut self) {
        for connected in self.connecting.drain(..) {
            self.has_connected |= connected.await.is_ok();
        }
    }

    /// Returns why the last link ended. The causes for the other links are logged.
    pub async fn wait_until_all_end(mut self) -> anyhow::Error {
        while let Some(ended) = self.running.join_next().await {
            let cause = ended.unwrap_or_else(Into::into);
            if self.running.is_empty() {
                return cause;
            }
            tracing::warn!("{cause:#}");
        }
        anyhow!("there is no host")
    }
}
