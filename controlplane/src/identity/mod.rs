//! The cloud's certificate authority, its secrets, and who is calling.

pub mod authority;
pub mod caller;
pub mod gate;
pub mod keys;
pub mod lease;
pub mod new_secrets;
pub mod secrets;
pub mod throttle;

use anyhow::Result;
use gpucloud_common::node::NodeKey;
use keys::Keys;
use secrets::KeyRing;

use crate::state::store::Member;

/// What a controller knows outside the replicated state.
#[derive(Clone)]
pub struct Identity {
    pub member: Member,
    pub key: NodeKey,
    pub secrets: KeyRing,
}

impl Identity {
    pub(crate) fn keys(&self) -> Result<Keys> {
        Keys::new(self.member.clone(), &self.secrets)
    }
}
