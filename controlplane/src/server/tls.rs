//! The TLS of the controller's port, which follows each rotation of the cloud's keys.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use gpucloud_client::{CONTROLLER_NAME, Certificate, crypto_provider};
use gpucloud_state::State;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use rustls::{RootCertStore, ServerConfig};

use super::public_tls::PublicCertificate;
use crate::leader::Core;
use crate::secrets::authority::Origin;

#[derive(Debug)]
struct Certificates {
    own: Arc<Certificate>,
    public: Option<PublicCertificate>,
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().filter(|name| *name != CONTROLLER_NAME);
        self.public.as_ref().zip(name).and_then(|(public, name)| public.for_name(name)).or_else(|| self.own.get())
    }
}

fn verifier<'a>(cas: impl Iterator<Item = &'a Vec<u8>>) -> Result<Arc<dyn ClientCertVerifier>> {
    let mut roots = RootCertStore::empty();
    for certificate in cas {
        roots.add(certificate.clone().into())?;
    }
    let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), crypto_provider());
    builder.allow_unauthenticated().build().context("the cloud has no CA")
}

pub struct ServerTls {
    core: Arc<Core>,
    certificates: Arc<Certificates>,
    /// With the generation of the keys that it was made for.
    config: Mutex<Option<(usize, Arc<ServerConfig>)>>,
}

impl ServerTls {
    pub fn new(core: Arc<Core>, public: Option<PublicCertificate>) -> Result<Self> {
        let certificates = Arc::new(Certificates { own: core.peers.credentials.certificate.clone(), public });
        let tls = Self { core, certificates, config: Mutex::default() };
        tls.config().map(|_| tls)
    }

    /// It takes client certificates from earlier CAs too, because the state decides whether a machine's key is in.
    pub fn config(&self) -> Result<Arc<ServerConfig>> {
        let keys = self.core.keys();
        let mut made = self.config.lock().unwrap();
        if let Some((_, config)) = made.as_ref().filter(|(generation, _)| *generation == keys.generation()) {
            return Ok(config.clone());
        }
        let earlier = keys.member.earlier_keys.iter().map(|keys| &keys.ca_certificate);
        let mut config = ServerConfig::builder_with_provider(crypto_provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(verifier(earlier.chain([&keys.member.ca_certificate]))?)
            .with_cert_resolver(self.certificates.clone());
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        config.send_tls13_tickets = 0;
        Ok(made.insert((keys.generation(), config.into())).1.clone())
    }

    /// Who has shown this chain, which the handshake has verified.
    ///
    /// A controller that is behind takes an unknown controller at its certificate's word. A removed controller can make
    /// such a certificate with an earlier CA's key, so an unknown key counts only with the present CA.
    pub fn origin_of(&self, chain: &[CertificateDer<'_>]) -> Origin {
        let Some((leaf, intermediates)) = chain.split_first() else { return Origin::Anonymous };
        let origin = Origin::of(leaf);
        let Origin::Controller { epoch, key } = &origin else { return origin };
        let is_known = |state: &State| {
            state.controller_with_key(key).is_some() || state.cloud.removed_controller_keys.contains(key)
        };
        let is_of_present_ca = || {
            let present = verifier([&self.core.keys().member.ca_certificate].into_iter());
            present.is_ok_and(|verifier| verifier.verify_client_cert(leaf, intermediates, UnixTime::now()).is_ok())
        };
        // The gate turns away a removed controller, and one of an earlier epoch, with the reason.
        if *epoch < self.core.epoch || self.core.read(is_known) || is_of_present_ca() {
            origin
        } else {
            Origin::Anonymous
        }
    }
}
