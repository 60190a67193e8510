//! The cloud's CA and its secrets keys, as of one rotation.

use anyhow::Result;
use gpucloud_client::token::Token;
use gpucloud_common::hash::sha256;

use super::authority::Authority;
use super::secrets::KeyRing;
use crate::state::store::{Cloud, Member};

pub struct Keys {
    /// This controller's record, with the certificates and the sealed keys of this generation.
    pub member: Member,
    pub secrets: KeyRing,
    pub authority: Authority,
}

impl Member {
    /// The pin of the cloud's first CA, by which machines and tokens tell one cloud from another.
    pub fn cloud_pin(&self) -> Vec<u8> {
        sha256(self.earlier_keys.first().map_or(&self.ca_certificate, |first| &first.ca_certificate))
    }

    pub fn token(&self, endpoints: Vec<String>, secret: Vec<u8>) -> Token {
        let first_ca_pin = if self.earlier_keys.is_empty() { Vec::new() } else { self.cloud_pin() };
        Token { endpoints, ca_pin: sha256(&self.ca_certificate), secret, first_ca_pin }
    }

    pub(crate) fn with_keys_of(self, cloud: &Cloud) -> Self {
        let Cloud { ca_certificate, sealed_ca_key, earlier_keys, .. } = cloud.clone();
        Self { ca_certificate, sealed_ca_key, earlier_keys, ..self }
    }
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
