//! An operator's own certificate, for browsers. Our programs ask for another name, and so still get the cloud's.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gpucloud_client::crypto_provider;
use gpucloud_common::{Invalid, invalid, text};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::sign::CertifiedKey;

/// The files are read again this often, so that a renewal needs no restart.
const FRESH_FOR: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct PublicCertificate {
    /// Of the chain, and of the key.
    paths: [PathBuf; 2],
    loaded: Mutex<(Instant, Arc<CertifiedKey>)>,
}

fn load([chain_path, key_path]: &[PathBuf; 2]) -> Result<Arc<CertifiedKey>, Invalid> {
    let chain = Vec::from_iter(CertificateDer::pem_slice_iter(text::read_file(chain_path)?.as_bytes()).flatten());
    if chain.is_empty() {
        return Err(invalid!("--tls-cert: {} has no certificate in PEM", chain_path.display()));
    }
    let key = PrivateKeyDer::from_pem_slice(text::read_file(key_path)?.as_bytes())
        .map_err(|_| invalid!("--tls-key: {} has no private key in PEM without a passphrase", key_path.display()))?;
    let pair = CertifiedKey::from_der(chain, key, &crypto_provider());
    pair.map(Arc::new)
        .map_err(|cause| invalid!("--tls-key does not go with the first certificate of --tls-cert: {cause}"))
}

impl PublicCertificate {
    pub fn open(paths: [PathBuf; 2]) -> Result<Self, Invalid> {
        Ok(Self { loaded: (Instant::now(), load(&paths)?).into(), paths })
    }

    /// `None` unless it has that name.
    pub fn for_name(&self, name: &str) -> Option<Arc<CertifiedKey>> {
        let (read_at, pair) = &mut *self.loaded.lock().unwrap();
        if read_at.elapsed() > FRESH_FOR {
            *read_at = Instant::now();
            match load(&self.paths) {
                Ok(renewed) => *pair = renewed,
                Err(cause) => tracing::warn!("the old certificate stays in use: {cause}"),
            }
        }
        let own = webpki::EndEntityCert::try_from(pair.cert.first()?).ok()?;
        own.verify_is_valid_for_subject_name(&ServerName::try_from(name).ok()?).ok().map(|()| pair.clone())
    }
}
