//! Verifies that a server is a controller of the client's cloud.
//!
//! A client has the pin of one CA: the SHA-256 of its certificate. After a key rotation, a controller's chain holds the
//! new CA, signed by each earlier CA. A client that follows such a signature trusts only the new CA from then on.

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

    /// Returns the pin of the CA that is trusted now.
    pub fn ca_pin(&self) -> Vec<u8> {
        self.ca_pin.read().unwrap().clone()
    }

    pub fn set_ca_pin(&self, ca_pin: Vec<u8>) {
        *self.ca_pin.write().unwrap() = ca_pin;
    }

    /// Trusts servers with these public keys, whatever their CA. The other controllers must still be able to reach a
    /// controller that has missed a rotation, so that it can catch up.
    pub fn set_controller_keys(&self, keys: Vec<Vec<u8>>) {
        *self.controller_keys.write().unwrap() = keys;
    }
}

/// Saves the newest CA that a token's cloud has shown, so that later commands no longer trust the CA in the token.
pub struct CaCache {
    path: PathBuf,
    trust: Arc<Trust>,
    recalled_pin: Vec<u8>,
}

impl CaCache {
    /// Makes `trust` use the saved CA, if there is one. A newer CA that `trust` learns is saved when the result is
    /// dropped.
    pub fn load(token: &Token, trust: &Arc<Trust>) -> Option<Self> {
        let digest = sha256(&[&token.ca_pin[..], &token.secret].concat());
        let path = paths::client_cache().ok()?.join(format!("ca-{}", hex::encode(&digest[..16])));
        if let Ok(pin) = fs::read(&path) {
            trust.set_ca_pin(pin);
        }
        Some(Self { path, trust: trust.clone(), recalled_pin: trust.ca_pin() })
    }
}

impl Drop for CaCache {
    fn drop(&mut self) {
        if self.trust.ca_pin() != self.recalled_pin {
            // Without the file, the next command follows the old CA's signature again.
            if let Some(directory) = self.path.parent() {
                files::create_private_dir(directory).ok();
            }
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
        // The chain ends with the current CA.
        let current = chain.last().unwrap_or(pinned);
        if current == pinned {
            return verify(pinned, &[]);
        }
        verify(pinned, chain)?;
        let verified = verify(current, &[])?;
        self.set_ca_pin(sha256(current));
        Ok(verified)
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
