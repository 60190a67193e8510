//! The cloud's certificate authority and its keys, and this controller's own identity.

pub mod authority;
pub mod key_ring;
pub mod keys;
pub mod new_secrets;

use anyhow::Result;
use gpucloud_common::node::NodeKey;
use gpucloud_state::store::Member;
use key_ring::KeyRing;
use keys::Keys;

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
