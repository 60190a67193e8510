//! The three ways to become a controller: found a cloud, restore one, or join one. None of them touches a file.

use anyhow::{Result, anyhow, ensure};
use gpucloud_api::link::node_service_client::NodeServiceClient;
use gpucloud_api::link::{AddOperatorTokenRequest, JoinControllerRequest};
use gpucloud_api::v1::user::Role;
use gpucloud_client::token::Token;
use gpucloud_client::{Client, Credentials, Dialer, call, host_of};
use gpucloud_common::hash::sha256;
use gpucloud_common::ids::{self, CloudId, TenantId, UserId};
use gpucloud_common::node::NodeKey;
use gpucloud_raft::StateMachine;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::{Cloud, Command, Controller, Found, Member, Restore, Settings, Tenant, User};

use crate::config::Config;
use crate::replicated::ReplicatedState;
use crate::secrets::Identity;
use crate::secrets::key_ring::KeyRing;
use crate::secrets::keys::{Keys, token_for};

const DEFAULT_SPOT_NOTICE_S: u32 = 120;
const REJOIN_CERTIFICATE_MS: i64 = 3_600_000;

/// A cloud of one controller, ready for [`Store::seed`](gpucloud_raft::Store::seed).
pub struct Genesis {
    pub identity: Identity,
    pub state: ReplicatedState,
    /// The operator's.
    pub token: Token,
}

/// With its CA, its operator and the tenant `default`.
pub fn found(config: &Config, name: &str) -> Result<Genesis> {
    let ((ca_certificate, ca_key), secrets) = (config.ambient.new_ca(0)?, KeyRing::generate());
    let tenant = Tenant {
        id: TenantId::from_entropy(config.ambient.entropy()).to_string(),
        name: "default".into(),
        ..Tenant::default()
    };
    let user = User {
        id: UserId::from_entropy(config.ambient.entropy()).to_string(),
        name: "admin".into(),
        tenant_ids: vec![tenant.id.clone()],
        roles: [(tenant.id.clone(), Role::Admin.into())].into(),
        operator: true,
        ..User::default()
    };
    let cloud = Cloud {
        id: CloudId::from_entropy(config.ambient.entropy()).to_string(),
        ca_certificate,
        sealed_ca_key: secrets.seal(&ca_key)?,
        settings: Some(Settings { spot_notice_s: DEFAULT_SPOT_NOTICE_S, ..Settings::default() }),
        protocol: config.protocols.newest,
        ..Cloud::default()
    };
    let mut state = ReplicatedState::default();
    let found = Found { cloud: Some(cloud), tenant: Some(tenant), user: Some(user) };
    apply(config, &mut state, Action::Found(found))?;
    restore(config, name, state, secrets, Past::Whole)
}

/// How far the state that a cloud starts from can be trusted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Past {
    /// Nothing has happened since.
    Whole,
    /// Tokens may have been revoked since, users removed, and payments made.
    Outdated { keeps_tokens: bool },
}

/// In a new epoch, which shuts out the controllers that the state had.
pub fn restore(
    config: &Config,
    name: &str,
    mut state: ReplicatedState,
    secrets: KeyRing,
    past: Past,
) -> Result<Genesis> {
    ensure!(state.is_founded(), "it holds no cloud");
    config.protocols.check("this machine", state.cloud.protocol)?;
    let (key, secret) = (NodeKey::generate(), ids::random::<32>().to_vec());
    let controller = Controller {
        name: name.to_owned(),
        public_key: key.public().to_vec(),
        greeting: Some(config.greeting(0)),
        ..Controller::default()
    };
    let restore = Restore {
        controller: Some(controller),
        token: Some(AddOperatorTokenRequest { secret_sha256: sha256(&secret), ..Default::default() }),
        is_recovery: past != Past::Whole,
        keeps_tokens: past != Past::Outdated { keeps_tokens: false },
    };
    let id = apply(config, &mut state, Action::Restore(restore))?.parse()?;
    let member = Member { id, epoch: state.cloud.epoch, ..Member::default() }.with_keys_of(&state.cloud);
    let token = token_for(&member, vec![config.address.clone()], secret);
    let secrets = Keys::new(member.clone(), &secrets)?.secrets;
    let identity = Identity { member, key, secrets };
    Ok(Genesis { identity, state, token })
}

fn apply(config: &Config, state: &mut ReplicatedState, action: Action) -> Result<String> {
    let outcome = state.apply(Command { time_ms: config.ambient.now_ms(), action: Some(action), ..Command::default() });
    ensure!(outcome.code == 0, outcome.message);
    Ok(outcome.object_id)
}

/// The new controller then starts with an empty store.
pub async fn join(config: &Config, name: &str, key: NodeKey, token: &Token) -> Result<Identity> {
    let dialer = Dialer::new(config.network.clone(), Credentials::new(&token.ca_pin), token.endpoints.clone());
    ask(config, dialer, name, key, &token.secret).await
}

/// For a controller whose store is lost. Its key is its proof.
pub async fn rejoin(config: &Config, old: &Identity) -> Result<Identity> {
    let others = old.member.addresses.iter().filter(|(id, _)| **id != old.member.id);
    let others: Vec<_> = others.map(|(_, address)| address.clone()).collect();
    ensure!(!others.is_empty(), "there is no other controller to rejoin; `gpucloudd restore` starts from a backup");
    let authority = old.keys()?.authority;
    let (credentials, expire_ms) =
        (Credentials::new(&authority.pin()), config.ambient.now_ms() + REJOIN_CERTIFICATE_MS);
    let chain = authority.controller_chain(old.key.public(), old.member.epoch, host_of(&config.address), expire_ms)?;
    credentials.certificate.set(chain, &old.key)?;
    ask(config, Dialer::new(config.network.clone(), credentials, others), "", old.key.clone(), &[]).await
}

async fn ask(config: &Config, dialer: Dialer, name: &str, key: NodeKey, secret: &[u8]) -> Result<Identity> {
    let request = JoinControllerRequest {
        secret: secret.to_vec(),
        public_key: key.public().to_vec(),
        name: name.to_owned(),
        greeting: Some(config.greeting(0)),
    };
    let client = Client::for_node(dialer, config.protocols);
    let welcome = call!(client, NodeServiceClient.join_controller, request).await;
    let welcome = welcome.map_err(|refusal| anyhow!("cannot join the cloud: {}", refusal.message()))?;
    let member = Member {
        id: welcome.id,
        epoch: welcome.epoch,
        ca_certificate: welcome.ca_certificate,
        sealed_ca_key: welcome.sealed_ca_key,
        earlier_keys: welcome.earlier_keys,
        addresses: welcome.addresses.into_iter().collect(),
        ..Member::default()
    };
    Ok(Identity { member, key, secrets: KeyRing::new(&welcome.secrets_key)? })
}
