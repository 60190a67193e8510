//! An operator's own certificate for the port, from `--tls-cert` and `--tls-key`.
//!
//! It is meant for browsers. gpucloud's programs ask for another server name, and so still get the cloud's certificate.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gpucloud_client::crypto_provider;
use gpucloud_common::{Invalid, invalid, text};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::sign::CertifiedKey;

/// The files are read again this often, so that a renewal needs no restart.
const RELOAD_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct PublicCertificate {
    chain_path: PathBuf,
    key_path: PathBuf,
    loaded: Mutex<Loaded>,
}

#[derive(Debug)]
struct Loaded {
    read_at: Instant,
    pair: Arc<CertifiedKey>,
}

impl PublicCertificate {
    pub fn open([chain_path, key_path]: [PathBuf; 2]) -> Result<Self, Invalid> {
        let loaded = Loaded { read_at: Instant::now(), pair: read_pair(&chain_path, &key_path)? };
        Ok(Self { chain_path, key_path, loaded: Mutex::new(loaded) })
    }

    /// Returns the certificate and its key, if the certificate is valid for that server name.
    pub fn for_name(&self, name: &str) -> Option<Arc<CertifiedKey>> {
        let mut loaded = self.loaded.lock().unwrap();
        if loaded.read_at.elapsed() > RELOAD_INTERVAL {
            loaded.read_at = Instant::now();
            match read_pair(&self.chain_path, &self.key_path) {
                Ok(renewed) => loaded.pair = renewed,
                Err(cause) => tracing::warn!("the old certificate stays in use: {cause}"),
            }
        }
        let leaf = webpki::EndEntityCert::try_from(loaded.pair.cert.first()?).ok()?;
        leaf.verify_is_valid_for_subject_name(&ServerName::try_from(name).ok()?).ok()?;
        Some(loaded.pair.clone())
    }
}

fn read_pair(chain_path: &Path, key_path: &Path) -> Result<Arc<CertifiedKey>, Invalid> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(text::read_file(chain_path)?.as_bytes()).flatten().collect();
    if chain.is_empty() {
        return Err(invalid!("--tls-cert: {} has no certificate in PEM", chain_path.display()));
    }
    let key = PrivateKeyDer::from_pem_slice(text::read_file(key_path)?.as_bytes())
        .map_err(|_| invalid!("--tls-key: {} has no private key in PEM without a passphrase", key_path.display()))?;
    let pair = CertifiedKey::from_der(chain, key, &crypto_provider())
        .map_err(|cause| invalid!("--tls-key does not go with the first certificate of --tls-cert: {cause}"))?;
    Ok(Arc::new(pair))
}
