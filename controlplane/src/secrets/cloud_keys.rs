//! The cloud's CA and its secrets keys, as they are after some number of rotations.

use anyhow::Result;
use gpucloud_client::token::Token;
use gpucloud_common::hash::sha256;
use gpucloud_state::proto::Member;
use gpucloud_state::{ApiToken, State};

use super::authority::CertificateAuthority;
use super::key_ring::KeyRing;

pub struct CloudKeys {
    /// This controller's record, with the certificates and the sealed keys of this generation.
    pub member: Member,
    pub secrets: KeyRing,
    pub authority: CertificateAuthority,
}

impl CloudKeys {
    /// `secrets` may be of any generation, because the member's record leads from the oldest key to all later keys.
    pub fn new(member: Member, secrets: &KeyRing) -> Result<Self> {
        let rotations = member.earlier_keys.iter().map(|keys| keys.sealed_next_secrets_key.as_slice());
        let secrets = secrets.replay_rotations(rotations)?;
        let mut generations = Vec::new();
        for keys in &member.earlier_keys {
            generations.push((keys.ca_certificate.clone(), secrets.open(&keys.sealed_ca_key)?));
        }
        generations.push((member.ca_certificate.clone(), secrets.open(&member.sealed_ca_key)?));
        Ok(Self { authority: CertificateAuthority::new(generations)?, member, secrets })
    }

    /// How many rotations there have been.
    pub fn generation(&self) -> usize {
        self.member.earlier_keys.len()
    }

    /// Whether a token's secret can be derived from its id and the oldest secrets key. Releases without key rotation
    /// made their tokens that way.
    pub fn can_derive_secret(&self, token_id: &str, secret_sha256: &[u8]) -> bool {
        sha256(&self.secrets.oldest().derive(token_id)) == secret_sha256
    }

    /// Whether somebody who has a removed controller's disk, or the old secrets key, also has this token.
    pub fn is_token_exposed(&self, state: &State, token: &ApiToken) -> bool {
        let is_removed = |number| state.fleet.controllers.all().all(|controller| controller.number != number);
        let is_on_removed_controller = token.controller_number.is_some_and(is_removed);
        is_on_removed_controller || self.can_derive_secret(&token.id, &token.secret_sha256)
    }
}

/// Makes the token with which a client finds the cloud at `endpoints`, checks the cloud's CA, and presents `secret`.
pub fn make_token(member: &Member, endpoints: Vec<String>, secret: Vec<u8>) -> Token {
    let first_ca_pin = if member.earlier_keys.is_empty() { Vec::new() } else { member.cloud_pin() };
    Token { endpoints, ca_pin: sha256(&member.ca_certificate), secret, first_ca_pin }
}
