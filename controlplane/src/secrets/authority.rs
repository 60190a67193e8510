//! The cloud's own CA. A certificate says what kind of machine holds a key, and the state says whether that key is in.

use std::time::Duration;

use anyhow::{Context, Result};
use gpucloud_client::CONTROLLER_NAME;
use gpucloud_common::hash::sha256;
use gpucloud_common::node::PUBLIC_KEY_BYTES;
use http::HeaderValue;
use rcgen::ExtendedKeyUsagePurpose::{self, ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData,
    SignatureAlgorithm,
};

const HOST_NAME: &str = "host.gpucloud.internal";
const EPOCH_SUFFIX: &str = ".epoch.gpucloud.internal";

/// A client whose token is older than this many rotations needs a new token.
const MAX_ENDORSEMENTS: usize = 16;

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: Vec<u8>,
    /// This CA as each earlier CA has signed it, the latest first, and then those CAs' own certificates.
    endorsements: Vec<Vec<u8>>,
}

/// The names must never change: certificates name their issuer by them. `generation` counts the rotations before it.
fn ca_params(generation: usize) -> CertificateParams {
    let mut params = CertificateParams::default();
    let name = if generation == 0 { "gpucloud CA".to_owned() } else { format!("gpucloud CA {}", generation + 1) };
    params.distinguished_name.push(DnType::CommonName, name);
    // The one CA below it is its successor.
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(1));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

impl Authority {
    /// A new CA's certificate and key, both DER.
    ///
    /// P-256, since rcgen's default of P-384 is many times slower to verify.
    pub fn generate(generation: usize) -> Result<(Vec<u8>, Vec<u8>)> {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        Ok((ca_params(generation).self_signed(&key)?.der().to_vec(), key.serialize_der()))
    }

    /// From the certificate and the key of each CA that the cloud has had, the oldest first.
    pub fn new(mut generations: Vec<(Vec<u8>, Vec<u8>)>) -> Result<Self> {
        let (certificate, key) = generations.pop().context("the cloud has no CA")?;
        let key = KeyPair::try_from(key)?;
        let params = ca_params(generations.len());
        let mut endorsed = params.clone();
        endorsed.use_authority_key_identifier_extension = true;
        let (mut endorsements, mut earlier_certificates) = (Vec::new(), Vec::new());
        for (generation, (earlier, earlier_key)) in generations.into_iter().enumerate().rev().take(MAX_ENDORSEMENTS) {
            let issuer = Issuer::new(ca_params(generation), KeyPair::try_from(earlier_key)?);
            endorsements.push(endorsed.signed_by(&key, &issuer)?.der().to_vec());
            earlier_certificates.push(earlier);
        }
        endorsements.extend(earlier_certificates);
        Ok(Self { issuer: Issuer::new(params, key), certificate, endorsements })
    }

    pub fn pin(&self) -> Vec<u8> {
        sha256(&self.certificate)
    }

    pub fn pem(&self) -> String {
        pem::encode(&pem::Pem::new("CERTIFICATE", self.certificate.as_slice()))
    }

    /// It is valid from long ago, so that a clock that is behind does no harm.
    fn issue(
        &self,
        key: &[u8],
        names: Vec<String>,
        usages: &[ExtendedKeyUsagePurpose],
        expire_ms: i64,
    ) -> Result<Vec<u8>> {
        let mut params = CertificateParams::new(names.clone())?;
        params.distinguished_name.push(DnType::CommonName, names[0].as_str());
        params.extended_key_usages = usages.to_vec();
        params.use_authority_key_identifier_extension = true;
        params.serial_number = Some(gpucloud_common::ids::random::<16>().to_vec().into());
        params.not_after = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_millis(expire_ms.try_into()?);
        Ok(params.signed_by(&Point(key), &self.issuer)?.der().to_vec())
    }

    /// It ends with the CA, since a client has only its pin. `host` serves clients such as grpcurl, which check the
    /// address that they dialled.
    pub fn controller_chain(&self, key: &[u8], epoch: u64, host: &str, expire_ms: i64) -> Result<Vec<Vec<u8>>> {
        let names = [CONTROLLER_NAME, &format!("e{epoch}{EPOCH_SUFFIX}"), "localhost", "127.0.0.1", host];
        let own = self.issue(key, names.map(String::from).into(), &[ServerAuth, ClientAuth], expire_ms)?;
        Ok([vec![own], self.endorsements.clone(), vec![self.certificate.clone()]].concat())
    }

    pub fn host_certificate(&self, key: &[u8], expire_ms: i64) -> Result<Vec<u8>> {
        self.issue(key, vec![HOST_NAME.to_owned()], &[ClientAuth], expire_ms)
    }
}

struct Point<'a>(&'a [u8]);

impl PublicKeyData for Point<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

/// The machine that a call comes from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Origin {
    Anonymous,
    Host {
        key: Vec<u8>,
    },
    Controller {
        epoch: u64,
        key: Vec<u8>,
    },
    /// A controller, on behalf of its own machine.
    Own,
}

impl Origin {
    /// TLS has verified the certificate already.
    pub fn of(certificate: &[u8]) -> Self {
        let certificate = certificate.into();
        let Ok(parsed) = webpki::EndEntityCert::try_from(&certificate) else { return Self::Anonymous };
        let info = parsed.subject_public_key_info();
        let key = info[info.len().saturating_sub(PUBLIC_KEY_BYTES)..].to_vec();
        let epoch = |name: &str| name.strip_suffix(EPOCH_SUFFIX)?.strip_prefix('e')?.parse().ok();
        match parsed.valid_dns_names().find_map(epoch) {
            Some(epoch) => Self::Controller { epoch, key },
            None => Self::Host { key },
        }
    }

    pub fn to_header(&self) -> HeaderValue {
        let text = match self {
            Self::Anonymous => return HeaderValue::from_static("anonymous"),
            Self::Own => return HeaderValue::from_static("own"),
            Self::Host { key } => format!("host {}", hex::encode(key)),
            Self::Controller { epoch, key } => format!("{epoch} {}", hex::encode(key)),
        };
        text.try_into().expect("it is ASCII")
    }

    pub fn from_header(value: &HeaderValue) -> Self {
        let text = value.to_str().unwrap_or_default();
        let keyed = text.split_once(' ').and_then(|(kind, key)| Some((kind, hex::decode(key).ok()?)));
        match keyed {
            Some(("host", key)) => Self::Host { key },
            Some((epoch, key)) => epoch.parse().map_or(Self::Anonymous, |epoch| Self::Controller { epoch, key }),
            None if text == "own" => Self::Own,
            None => Self::Anonymous,
        }
    }
}
