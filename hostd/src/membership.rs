//! A machine's place in a cloud: its key, its certificate, and where the controllers are. Its hosts share it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use gpucloud_api::link::link_service_client::LinkServiceClient;
use gpucloud_api::link::node_service_client::NodeServiceClient;
use gpucloud_api::link::{CertifyRequest, JoinHostsRequest};
use gpucloud_client::token::Token;
use gpucloud_client::{Channel, Client, Credentials, Dialer, Network, Purpose, call};
use gpucloud_common::hash::sha256;
use gpucloud_common::ids::HostId;
use gpucloud_common::invalid;
use gpucloud_common::node::{HOST_HEADER, NodeKey, PROTOCOL_HEADER, PROTOCOLS, Protocols};
use tokio::time::Instant;
use tonic::Status;

use crate::records::MembershipFile;

const MAX_GIVEN_ENDPOINTS: usize = 16;

/// A machine that may not have joined yet.
pub struct Candidate {
    /// `None` in a simulation.
    path: Option<PathBuf>,
    file: MembershipFile,
    key: NodeKey,
    network: Arc<dyn Network>,
    pub protocols: Protocols,
}

impl Candidate {
    /// It writes nothing.
    pub fn load(path: Option<&Path>, network: Arc<dyn Network>) -> Result<Self> {
        let mut file = path.map(MembershipFile::load).transpose()?.unwrap_or_default();
        let key = if file.key.is_empty() { NodeKey::generate() } else { NodeKey::from_pkcs8(&file.key)? };
        file.key = key.pkcs8().to_vec();
        Ok(Self { path: path.map(Path::to_owned), file, key, network, protocols: PROTOCOLS })
    }

    pub fn has_joined(&self) -> bool {
        !self.file.ca_pin.is_empty()
    }

    pub fn check_cloud(&self, cloud_pin: &[u8]) -> Result<()> {
        ensure!(
            !self.has_joined() || self.file.ca_pin == cloud_pin,
            invalid!("this data directory is that of a host of another cloud; choose another --data-dir")
        );
        Ok(())
    }

    /// A token that this machine has used before is ignored.
    pub async fn join_with(&mut self, token: &Token, request: JoinHostsRequest) -> Result<()> {
        self.check_cloud(token.cloud_pin())?;
        if self.file.spent_tokens.contains(&sha256(&token.secret)) {
            return Ok(());
        }
        let dialer = Dialer::new(self.network.clone(), Credentials::new(&token.ca_pin), token.endpoints.clone());
        let request = JoinHostsRequest { secret: token.secret.clone(), ..request };
        let joined = self.join_through(&Client::for_node(dialer, self.protocols), token.cloud_pin(), request).await?;
        joined.map_err(|refusal| anyhow!("cannot join the cloud: {}", refusal.message()))?;
        let given = &mut self.file.given_endpoints;
        given.retain(|known| !token.endpoints.contains(known));
        given.splice(0..0, token.endpoints.clone());
        given.truncate(MAX_GIVEN_ENDPOINTS);
        self.file.spent_tokens.push(sha256(&token.secret));
        self.save()
    }

    /// The inner error is the cloud's answer.
    pub async fn join_through(
        &mut self,
        client: &Client,
        cloud_pin: &[u8],
        request: JoinHostsRequest,
    ) -> Result<Result<(), Status>> {
        self.check_cloud(cloud_pin)?;
        // Before the call, so that a second try can use the token that a first one spent.
        self.save()?;
        let request = JoinHostsRequest { public_key: self.key.public().to_vec(), ..request };
        if let Err(refusal) = call!(client, NodeServiceClient.join_hosts, request).await {
            return Ok(Err(refusal));
        }
        self.file.ca_pin = cloud_pin.to_vec();
        self.file.present_ca_pin = client.dialer.credentials.trust.ca_pin();
        self.save().map(Ok)
    }

    fn save(&self) -> Result<()> {
        self.path.as_deref().map_or(Ok(()), |path| self.file.save(path))
    }

    /// `own_controller` is where a controller in this very process listens.
    pub fn into_member(self, own_controller: Option<String>) -> Arc<Membership> {
        let given = own_controller.into_iter().chain(self.file.given_endpoints.clone()).collect();
        let MembershipFile { ca_pin, present_ca_pin, .. } = &self.file;
        let credentials = Credentials::new(if present_ca_pin.is_empty() { ca_pin } else { present_ca_pin });
        let dialer = Dialer::new(self.network.clone(), credentials, given);
        dialer.learn(self.file.learned_endpoints.iter().map(String::as_str));
        Arc::new(Membership { dialer, protocols: self.protocols, machine: self.into(), renew_at: Default::default() })
    }
}

pub struct Membership {
    pub(crate) dialer: Dialer,
    protocols: Protocols,
    machine: Mutex<Candidate>,
    renew_at: tokio::sync::Mutex<Option<Instant>>,
}

impl Membership {
    pub(crate) fn epoch(&self) -> u64 {
        self.machine.lock().unwrap().file.epoch
    }

    /// It is on disk before any order of that epoch is obeyed.
    pub(crate) fn advance_epoch(&self, epoch: u64) -> Result<()> {
        self.change(|file| file.epoch = file.epoch.max(epoch))
    }

    pub(crate) fn remember_controllers(&self, controllers: Vec<String>) {
        self.dialer.learn(controllers.iter().map(String::as_str));
        if let Err(error) = self.change(|file| file.learned_endpoints = controllers) {
            tracing::warn!("cannot remember where the controllers are: {error:#}");
        }
    }

    /// From now on it trusts this CA alone. A controller of an older release names none.
    pub(crate) fn trust_ca(&self, ca_pin: Vec<u8>) -> Result<()> {
        if ca_pin.is_empty() {
            return Ok(());
        }
        self.dialer.credentials.trust.set_ca_pin(ca_pin.clone());
        self.change(|file| file.present_ca_pin = ca_pin)
    }

    fn change(&self, change: impl FnOnce(&mut MembershipFile)) -> Result<()> {
        let mut machine = self.machine.lock().unwrap();
        let mut file = machine.file.clone();
        change(&mut file);
        if let Some(path) = machine.path.as_deref().filter(|_| file != machine.file) {
            file.save(path)?;
        }
        machine.file = file;
        Ok(())
    }

    /// The certificate is not stored, and is asked for without one. So a host may be off for any length of time.
    async fn renew_if_due(&self) -> Result<(), Status> {
        let mut renew_at = self.renew_at.lock().await;
        let certificate = &self.dialer.credentials.certificate;
        if renew_at.is_some_and(|at| Instant::now() < at) && certificate.get().is_some() {
            return Ok(());
        }
        let (dialer, key) = {
            let Candidate { network, key, .. } = &*self.machine.lock().unwrap();
            let anonymous = Credentials::with_trust(self.dialer.credentials.trust.clone());
            (Dialer::new(network.clone(), anonymous, self.dialer.endpoints()), key.clone())
        };
        let client = Client::for_node(dialer, self.protocols);
        let public_key = key.public().to_vec();
        let issued = call!(client, NodeServiceClient.certify, CertifyRequest { public_key }).await?;
        certificate.set(vec![issued.certificate], &key).map_err(|error| Status::internal(error.to_string()))?;
        *renew_at = Instant::now().checked_add(Duration::from_millis(issued.renew_after_ms));
        tracing::debug!("renewed this machine's certificate");
        Ok(())
    }
}

/// One host's way to the controllers.
#[derive(Clone)]
pub struct ControllerClient {
    pub(crate) membership: Arc<Membership>,
    pub(crate) host: HostId,
}

impl ControllerClient {
    /// On a new connection. Also returns where that leads.
    pub(crate) async fn dial(&self, purpose: Purpose) -> Result<(LinkServiceClient<Channel>, String), Status> {
        self.membership.renew_if_due().await?;
        let channel = self.membership.dialer.connect(purpose).await?;
        let endpoint = channel.endpoint().to_owned();
        let protocols = self.membership.protocols.to_string();
        let channel = channel.with_header(HOST_HEADER, self.host.as_str()).with_header(PROTOCOL_HEADER, &protocols);
        Ok((LinkServiceClient::new(channel).max_decoding_message_size(usize::MAX), endpoint))
    }

    /// After a call to `endpoint` has failed.
    pub(crate) fn note_failure(&self, endpoint: &str, cause: &str) {
        self.membership.dialer.avoid(endpoint);
        // The controller's clock has jumped, or this machine was suspended and its own stood still.
        if cause.contains("alert") {
            self.membership.dialer.credentials.certificate.clear();
        }
    }
}
