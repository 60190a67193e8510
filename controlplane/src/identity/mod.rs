//! The cloud's certificate authority, its secrets, and who is calling.

pub mod authority;
pub mod caller;
pub mod gate;
pub mod lease;
pub mod secrets;
pub mod throttle;

use anyhow::Result;
use authority::Authority;
use gpucloud_api::node::NodeKey;
use secrets::SecretsKey;

use crate::state::store::Member;

/// What a controller knows outside the replicated state.
#[derive(Clone)]
pub struct Identity {
    pub member: Member,
    pub key: NodeKey,
    pub secrets: SecretsKey,
}

impl Identity {
    pub(crate) fn authority(&self) -> Result<Authority> {
        Authority::new(self.member.ca_certificate.clone(), &self.secrets.open(&self.member.sealed_ca_key)?)
    }
}
