//! A machine's membership of a cloud: its key, its certificate and the controllers' addresses.
//!
//! A machine starts as a [`Candidate`], and becomes a [`Membership`] once it has joined. All hosts of one daemon share
//! that membership, and each host calls the controllers through its own [`ControllerClient`].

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
use gpucloud_common::node::{HOST_HEADER, MachineKey, PROTOCOL_HEADER, PROTOCOLS, Protocols};
use tokio::time::Instant;
use tonic::Status;

use crate::records::MembershipFile;

const MAX_GIVEN_ENDPOINTS: usize = 16;

/// A machine that may not have joined yet.
pub struct Candidate {
    /// Where the membership is stored. A simulation stores nothing.
    path: Option<PathBuf>,
    file: MembershipFile,
    key: MachineKey,
    network: Arc<dyn Network>,
    pub protocols: Protocols,
}

impl Candidate {
    /// Loads the machine's membership, or makes a new key if there is none. Nothing is written yet.
    pub fn load(path: Option<&Path>, network: Arc<dyn Network>) -> Result<Self> {
        let mut file = path.map(MembershipFile::load).transpose()?.unwrap_or_default();
        let key = if file.key.is_empty() { MachineKey::generate() } else { MachineKey::from_pkcs8(&file.key)? };
        file.key = key.pkcs8().to_vec();
        Ok(Self { path: path.map(Path::to_owned), file, key, network, protocols: PROTOCOLS })
    }

    pub fn has_joined(&self) -> bool {
        !self.file.ca_pin.is_empty()
    }

    /// Fails if the machine has joined a cloud other than the one with this CA pin.
    pub fn check_cloud(&self, cloud_pin: &[u8]) -> Result<()> {
        ensure!(
            !self.has_joined() || self.file.ca_pin == cloud_pin,
            invalid!("this data directory is that of a host of another cloud; choose another --data-dir")
        );
        Ok(())
    }

    /// Joins the cloud that the token names. A token that this machine has used before is ignored.
    pub async fn join_with(&mut self, token: &Token, request: JoinHostsRequest) -> Result<()> {
        self.check_cloud(token.cloud_pin())?;
        if self.file.spent_tokens.contains(&sha256(&token.secret)) {
            return Ok(());
        }
        let dialer = Dialer::new(self.network.clone(), Credentials::new(&token.ca_pin), token.endpoints.clone());
        let request = JoinHostsRequest { secret: token.secret.clone(), ..request };
        let joined =
            self.join_through(&Client::for_machine(dialer, self.protocols), token.cloud_pin(), request).await?;
        joined.map_err(|refusal| anyhow!("cannot join the cloud: {}", refusal.message()))?;
        let given = &mut self.file.given_endpoints;
        given.retain(|known| !token.endpoints.contains(known));
        given.splice(0..0, token.endpoints.clone());
        given.truncate(MAX_GIVEN_ENDPOINTS);
        self.file.spent_tokens.push(sha256(&token.secret));
        self.save()
    }

    /// Asks a controller to admit this machine. The inner error is the cloud's refusal, and the outer one is local.
    pub async fn join_through(
        &mut self,
        client: &Client,
        cloud_pin: &[u8],
        request: JoinHostsRequest,
    ) -> Result<Result<(), Status>> {
        self.check_cloud(cloud_pin)?;
        // Save the key before the call, so that a second try can use the token that the first try spent.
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

    /// `own_controller` is the address of a controller that runs in this same process, if there is one.
    pub fn into_member(self, own_controller: Option<String>) -> Arc<Membership> {
        let given = own_controller.into_iter().chain(self.file.given_endpoints.clone()).collect();
        let MembershipFile { ca_pin, present_ca_pin, .. } = &self.file;
        let credentials = Credentials::new(if present_ca_pin.is_empty() { ca_pin } else { present_ca_pin });
        let dialer = Dialer::new(self.network.clone(), credentials, given);
        dialer.update_endpoints(self.file.learned_endpoints.iter().map(String::as_str));
        Arc::new(Membership { dialer, protocols: self.protocols, identity: self.into(), renew_at: Default::default() })
    }
}

/// A machine that has joined a cloud.
pub struct Membership {
    pub(crate) dialer: Dialer,
    protocols: Protocols,
    identity: Mutex<Candidate>,
    /// When the certificate is due for renewal. The lock also keeps two hosts from renewing at once.
    renew_at: tokio::sync::Mutex<Option<Instant>>,
}

impl Membership {
    pub(crate) fn epoch(&self) -> u64 {
        self.identity.lock().unwrap().file.epoch
    }

    /// Saves the epoch. Call it before obeying any order of that epoch.
    pub(crate) fn advance_epoch(&self, epoch: u64) -> Result<()> {
        self.update_file(|file| file.epoch = file.epoch.max(epoch))
    }

    pub(crate) fn remember_controllers(&self, controllers: Vec<String>) {
        self.dialer.update_endpoints(controllers.iter().map(String::as_str));
        if let Err(error) = self.update_file(|file| file.learned_endpoints = controllers) {
            tracing::warn!("cannot save the controllers' addresses in the data directory: {error:#}");
        }
    }

    /// Trusts only this CA from now on. Controllers of the previous release send an empty pin, which changes nothing.
    pub(crate) fn trust_ca(&self, ca_pin: Vec<u8>) -> Result<()> {
        if ca_pin.is_empty() {
            return Ok(());
        }
        self.dialer.credentials.trust.set_ca_pin(ca_pin.clone());
        self.update_file(|file| file.present_ca_pin = ca_pin)
    }

    fn update_file(&self, change: impl FnOnce(&mut MembershipFile)) -> Result<()> {
        let mut identity = self.identity.lock().unwrap();
        let mut file = identity.file.clone();
        change(&mut file);
        if file != identity.file
            && let Some(path) = &identity.path
        {
            file.save(path)?;
        }
        identity.file = file;
        Ok(())
    }

    /// Gets a new certificate if the machine needs one.
    ///
    /// The certificate is not stored, and the request needs no certificate. A host may therefore be off for any length
    /// of time.
    async fn renew_if_due(&self) -> Result<(), Status> {
        let mut renew_at = self.renew_at.lock().await;
        let certificate = &self.dialer.credentials.certificate;
        if renew_at.is_some_and(|at| Instant::now() < at) && certificate.get().is_some() {
            return Ok(());
        }
        let (dialer, key) = {
            let Candidate { network, key, .. } = &*self.identity.lock().unwrap();
            let anonymous = Credentials::with_trust(self.dialer.credentials.trust.clone());
            (Dialer::new(network.clone(), anonymous, self.dialer.endpoints()), key.clone())
        };
        let client = Client::for_machine(dialer, self.protocols);
        let public_key = key.public().to_vec();
        let issued = call!(client, NodeServiceClient.certify, CertifyRequest { public_key }).await?;
        certificate.set(vec![issued.certificate], &key).map_err(|error| Status::internal(error.to_string()))?;
        *renew_at = Instant::now().checked_add(Duration::from_millis(issued.renew_after_ms));
        tracing::debug!("renewed this machine's certificate");
        Ok(())
    }
}

/// Makes one host's calls to the controllers.
#[derive(Clone)]
pub struct ControllerClient {
    pub(crate) membership: Arc<Membership>,
    pub(crate) host: HostId,
}

impl ControllerClient {
    /// Opens a new connection to a controller. Returns the client and the controller's address.
    pub(crate) async fn dial(&self, purpose: Purpose) -> Result<(LinkServiceClient<Channel>, String), Status> {
        self.membership.renew_if_due().await?;
        let channel = self.membership.dialer.connect(purpose).await?;
        let endpoint = channel.endpoint().to_owned();
        let protocols = self.membership.protocols.to_string();
        let channel = channel.with_header(HOST_HEADER, self.host.as_str()).with_header(PROTOCOL_HEADER, &protocols);
        Ok((LinkServiceClient::new(channel).max_decoding_message_size(usize::MAX), endpoint))
    }

    /// Records that a call to `endpoint` has failed, so that the next call tries another controller first.
    pub(crate) fn note_failure(&self, endpoint: &str, cause: &str) {
        self.membership.dialer.avoid(endpoint);
        // A TLS alert means that the controller refuses the certificate. Either the controller's clock has jumped, or
        // this machine was suspended and its own clock stood still.
        if cause.contains("alert") {
            self.membership.dialer.credentials.certificate.clear();
        }
    }
}
