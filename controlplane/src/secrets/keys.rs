//! The cloud's CA and its secrets keys, as of one rotation.

use anyhow::Result;
use gpucloud_client::token::Token;
use gpucloud_common::hash::sha256;
use gpucloud_state::State;
use gpucloud_state::store::{ApiToken, Member};

use super::authority::Authority;
use super::key_ring::KeyRing;

pub struct Keys {
    /// This controller's record, with the certificates and the sealed keys of this generation.
    pub member: Member,
    pub secrets: KeyRing,
    pub authority: Authority,
}

/// The token with which a client finds the cloud at `endpoints`, checks its CA, and proves `secret`.
pub fn token_for(member: &Member, endpoints: Vec<String>, secret: Vec<u8>) -> Token {
    let first_ca_pin = if member.earlier_keys.is_empty() { Vec::new() } else { member.cloud_pin() };
    Token { endpoints, ca_pin: sha256(&member.ca_certificate), secret, first_ca_pin }
}

impl Keys {
    /// `secrets` may be of any generation, since the member's record leads from the first key to the others.
    pub fn new(member: Member, secrets: &KeyRing) -> Result<Self> {
        let secrets = secrets.after(member.earlier_keys.iter().map(|keys| keys.sealed_next_secrets_key.as_slice()))?;
        let mut generations = Vec::new();
        for keys in &member.earlier_keys {
            generations.push((keys.ca_certificate.clone(), secrets.open(&keys.sealed_ca_key)?));
        }
        generations.push((member.ca_certificate.clone(), secrets.open(&member.sealed_ca_key)?));
        Ok(Self { authority: Authority::new(generations)?, member, secrets })
    }

    /// How many rotations there have been.
    pub fn generation(&self) -> usize {
        self.member.earlier_keys.len()
    }
}

/// Whether the token's secret follows from its id and a secrets key, as it did before there was key rotation.
pub fn is_derivable(keys: &Keys, id: &str, secret_sha256: &[u8]) -> bool {
    sha256(&keys.secrets.all()[0].derive(id)) == secret_sha256
}

/// Whether somebody who has a removed controller's disk, or the old secrets key, has this token.
pub fn is_exposed(keys: &Keys, state: &State, token: &ApiToken) -> bool {
    let is_removed =
        |number| number != 0 && state.fleet.controllers.all().all(|controller| controller.number != number);
    is_removed(token.controller_number) || is_derivable(keys, &token.id, &token.secret_sha256)
}
