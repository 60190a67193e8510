//! How a client recognises its cloud's controllers.
//!
//! A client has the pin of one CA. After a key rotation, a controller's chain has the new CA with a signature of each
//! earlier one. A client that follows such a signature trusts only the new CA from then on.

use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, RwLock};

use gpucloud_common::hash::sha256;
use gpucloud_common::{files, paths};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme, crypto};

use crate::crypto_provider;
use crate::token::Token;

#[derive(Debug)]
pub struct Trust {
    ca_pin: RwLock<Vec<u8>>,
    controller_keys: RwLock<Vec<Vec<u8>>>,
}

impl Trust {
    pub(super) fn new(ca_pin: &[u8]) -> Self {
        Self { ca_pin: ca_pin.to_vec().into(), controller_keys: RwLock::default() }
    }

    /// The SHA-256 of the certificate of the CA that it trusts now.
    pub fn ca_pin(&self) -> Vec<u8> {
        self.ca_pin.read().unwrap().clone()
    }

    pub fn set_ca_pin(&self, ca_pin: Vec<u8>) {
        *self.ca_pin.write().unwrap() = ca_pin;
    }

    /// Servers with these public keys are trusted whatever their CA. A controller that has missed a rotation must still
    /// be reached by the others, so that it can catch up.
    pub fn set_controller_keys(&self, keys: Vec<Vec<u8>>) {
        *self.controller_keys.write().unwrap() = keys;
    }
}

/// Keeps the newest CA that a token's cloud has shown, so that later commands no longer trust the one in the token.
pub struct CaMemory {
    path: PathBuf,
    trust: Arc<Trust>,
    recalled_pin: Vec<u8>,
}

impl CaMemory {
    /// Moves `trust` on to the remembered CA. What it learns is saved when this is dropped.
    pub fn recall(token: &Token, trust: &Arc<Trust>) -> Option<Self> {
        let digest = sha256(&[&token.ca_pin[..], &token.secret].concat());
        let path = paths::client_cache().ok()?.join(format!("ca-{}", hex::encode(&digest[..16])));
        if let Ok(pin) = fs::read(&path) {
            trust.set_ca_pin(pin);
        }
        Some(Self { path, trust: trust.clone(), recalled_pin: trust.ca_pin() })
    }
}

impl Drop for CaMemory {
    fn drop(&mut self) {
        if self.trust.ca_pin() != self.recalled_pin {
            // Without the file, the next command follows the old CA's signature again.
            self.path.parent().map(files::create_private_dir);
            files::write_private(&self.path, self.trust.ca_pin()).ok();
        }
    }
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let key_info = ParsedCertificate::try_from(leaf)?.subject_public_key_info();
        if self.controller_keys.read().unwrap().iter().any(|key| !key.is_empty() && key_info.ends_with(key)) {
            return Ok(ServerCertVerified::assertion());
        }
        let verify = |ca: &CertificateDer<'_>, intermediates: &[CertificateDer<'_>]| {
            let mut roots = RootCertStore::empty();
            roots.add(ca.clone())?;
            WebPkiServerVerifier::builder_with_provider(roots.into(), crypto_provider())
                .build()
                .map_err(|error| rustls::Error::General(error.to_string()))?
                .verify_server_cert(leaf, intermediates, name, ocsp, now)
        };
        let pin = self.ca_pin();
        let pinned = chain.iter().find(|ca| sha256(ca) == pin).ok_or(CertificateError::UnknownIssuer)?;
        // The chain ends with the present CA.
        let present = chain.last().unwrap_or(pinned);
        if present == pinned {
            return verify(pinned, &[]);
        }
        verify(pinned, chain)?;
        verify(present, &[]).inspect(|_| self.set_ca_pin(sha256(present)))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(
            message,
            certificate,
            signature,
            &crypto_provider().signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(
            message,
            certificate,
            signature,
            &crypto_provider().signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        crypto_provider().signature_verification_algorithms.supported_schemes()
    }
}
