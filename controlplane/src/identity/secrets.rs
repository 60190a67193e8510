//! Encrypts the secrets in replicated state, with a key that stays outside it.

use anyhow::{Context, Result, anyhow};
use gpucloud_api::ids;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;

#[derive(Clone)]
pub struct SecretsKey([u8; 32]);

impl SecretsKey {
    pub fn generate() -> Self {
        Self(ids::random())
    }

    pub fn new(bytes: &[u8]) -> Result<Self> {
        Ok(Self(bytes.try_into().map_err(|_| anyhow!("the secrets key is damaged"))?))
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

    /// The nonce, then the ciphertext.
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
