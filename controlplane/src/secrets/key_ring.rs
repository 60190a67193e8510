//! Encrypts the secrets in replicated state, with keys that stay outside it.

use anyhow::{Context, Result, anyhow, ensure};
use gpucloud_common::ids;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;

const KEY_BYTES: usize = 32;

#[derive(Clone, Copy)]
pub struct SecretsKey([u8; KEY_BYTES]);

impl SecretsKey {
    pub fn generate() -> Self {
        Self(ids::random())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// A secret that every controller can work out from `label`, and nobody else.
    pub fn derive(&self, label: &str) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.0), label.as_bytes()).as_ref().to_vec()
    }

    fn cipher(&self) -> LessSafeKey {
        LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, &self.0).expect("it has 32 bytes"))
    }

    /// Returns the nonce, followed by the ciphertext.
    pub fn seal(&self, secret: &[u8]) -> Result<Vec<u8>> {
        let nonce = ids::random::<NONCE_LEN>();
        let mut sealed = secret.to_vec();
        self.cipher()
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut sealed)
            .map_err(|_| anyhow!("the secret is too long"))?;
        Ok([&nonce, sealed.as_slice()].concat())
    }

    pub fn open(&self, sealed: &[u8]) -> Result<Vec<u8>> {
        let (nonce, ciphertext) = sealed.split_first_chunk().context("a stored secret is cut short")?;
        let mut buffer = ciphertext.to_vec();
        let secret = self.cipher().open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), &mut buffer);
        Ok(secret.map_err(|_| anyhow!("secrets.key is not this cloud's; put the original back"))?.to_vec())
    }
}

/// All secrets keys that the cloud has had, the oldest first. A rotation adds one, which seals all that is new.
///
/// What an earlier key has sealed stays as it is. Whoever has that key from a controller's disk has those secrets too.
#[derive(Clone)]
pub struct KeyRing(Vec<SecretsKey>);

impl KeyRing {
    pub fn generate() -> Self {
        Self(vec![SecretsKey::generate()])
    }

    pub fn new(bytes: &[u8]) -> Result<Self> {
        let (keys, rest) = bytes.as_chunks::<KEY_BYTES>();
        ensure!(!keys.is_empty() && rest.is_empty(), "the secrets key is damaged");
        Ok(Self(keys.iter().copied().map(SecretsKey).collect()))
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.0.iter().flat_map(|key| key.0).collect()
    }

    pub fn all(&self) -> &[SecretsKey] {
        &self.0
    }

    pub fn newest(&self) -> SecretsKey {
        *self.0.last().expect("a ring is never empty")
    }

    /// The ring after those rotations, each of which gives its key sealed with the one before.
    pub fn after<'a>(&self, rotations: impl Iterator<Item = &'a [u8]>) -> Result<Self> {
        let mut ring = Self(vec![self.0[0]]);
        for sealed_key in rotations {
            ring.0.push(Self::new(&ring.newest().open(sealed_key)?)?.newest());
        }
        Ok(ring)
    }

    pub fn seal(&self, secret: &[u8]) -> Result<Vec<u8>> {
        self.newest().seal(secret)
    }

    pub fn open(&self, sealed: &[u8]) -> Result<Vec<u8>> {
        self.key_of(sealed).open(sealed)
    }

    /// The key that has sealed an object's secret. What is derived for that object from this key outlasts rotations.
    pub fn key_of(&self, sealed: &[u8]) -> SecretsKey {
        let earlier = &self.0[..self.0.len() - 1];
        earlier.iter().copied().find(|key| key.open(sealed).is_ok()).unwrap_or_else(|| self.newest())
    }
}
