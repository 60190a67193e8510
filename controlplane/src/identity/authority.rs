//! The cloud's own CA. A certificate says what kind of machine holds a key, and the state says whether that key is in.

use std::time::Duration;

use anyhow::Result;
use gpucloud_api::client::CONTROLLER_NAME;
use gpucloud_api::node::PUBLIC_KEY_BYTES;
use gpucloud_api::token::sha256;
use http::HeaderValue;
use rcgen::ExtendedKeyUsagePurpose::{self, ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData,
    SignatureAlgorithm,
};

const HOST_NAME: &str = "host.gpucloud.internal";
const EPOCH_SUFFIX: &str = ".epoch.gpucloud.internal";

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: Vec<u8>,
}

/// These must never change: certificates name their issuer by them.
fn ca_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "gpucloud CA");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

impl Authority {
    /// A new CA's certificate and key, both DER.
    ///
    /// P-256, since rcgen's default of P-384 is many times slower to verify.
    pub fn generate() -> Result<(Vec<u8>, Vec<u8>)> {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        Ok((ca_params().self_signed(&key)?.der().to_vec(), key.serialize_der()))
    }

    pub fn new(certificate: Vec<u8>, key: &[u8]) -> Result<Self> {
        Ok(Self { issuer: Issuer::new(ca_params(), KeyPair::try_from(key)?), certificate })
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
        params.serial_number = Some(gpucloud_api::ids::random::<16>().to_vec().into());
        params.not_after = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_millis(expire_ms.try_into()?);
        Ok(params.signed_by(&Point(key), &self.issuer)?.der().to_vec())
    }

    /// It includes the CA, since a client has only its pin. `host` serves clients such as grpcurl, which check the
    /// address that they dialled.
    pub fn controller_chain(&self, key: &[u8], epoch: u64, host: &str, expire_ms: i64) -> Result<Vec<Vec<u8>>> {
        let names = [CONTROLLER_NAME, &format!("e{epoch}{EPOCH_SUFFIX}"), "localhost", "127.0.0.1", host];
        let own = self.issue(key, names.map(String::from).into(), &[ServerAuth, ClientAuth], expire_ms)?;
        Ok(vec![own, self.certificate.clone()])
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
