//! The cloud's own CA, which signs the certificates of controllers and hosts.
//!
//! A certificate says only what kind of machine holds a key. The replicated state says whether that key still belongs
//! to the cloud, so removing a machine needs no revocation list.

use std::time::Duration;

use anyhow::{Context, Result};
use gpucloud_client::CONTROLLER_NAME;
use gpucloud_common::hash::sha256;
use gpucloud_common::ids;
use rcgen::ExtendedKeyUsagePurpose::{self, ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData,
    SignatureAlgorithm,
};

const HOST_NAME: &str = "host.gpucloud.internal";
/// A controller's certificate carries its epoch as the DNS name `e<EPOCH>` with this suffix.
pub(super) const EPOCH_SUFFIX: &str = ".epoch.gpucloud.internal";

/// How many earlier CAs cross-sign the current CA. A client whose token is older than this many rotations needs a new
/// token.
const MAX_CROSS_SIGNATURES: usize = 16;

pub struct CertificateAuthority {
    issuer: Issuer<'static, KeyPair>,
    certificate: Vec<u8>,
    /// Lets a client that has pinned an earlier CA trust this CA. The list has this CA as each earlier CA has signed
    /// it, the latest first, and then the earlier CAs' own certificates.
    cross_certificates: Vec<Vec<u8>>,
}

/// Describes the CA that the cloud has after `generation` rotations.
///
/// The names must never change, because certificates refer to their issuer by its name.
fn ca_params(generation: usize) -> CertificateParams {
    let name = if generation == 0 { "gpucloud CA".to_owned() } else { format!("gpucloud CA {}", generation + 1) };
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    // A chain may have one CA below this CA, because this CA will cross-sign its successors.
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(1));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

impl CertificateAuthority {
    /// Makes a new CA. Returns its certificate and its key, both in DER.
    ///
    /// The key is P-256, because rcgen's default of P-384 is many times slower to verify.
    pub fn generate(generation: usize) -> Result<(Vec<u8>, Vec<u8>)> {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let certificate = ca_params(generation).self_signed(&key)?;
        Ok((certificate.der().to_vec(), key.serialize_der()))
    }

    /// `generations` has the certificate and the key of each CA that the cloud has had, the oldest first.
    pub fn new(mut generations: Vec<(Vec<u8>, Vec<u8>)>) -> Result<Self> {
        let (certificate, key) = generations.pop().context("the cloud has no CA")?;
        let key = KeyPair::try_from(key)?;
        let params = ca_params(generations.len());
        let mut cross_params = params.clone();
        cross_params.use_authority_key_identifier_extension = true;

        let mut cross_certificates = Vec::new();
        let mut earlier_certificates = Vec::new();
        let latest_first = generations.into_iter().enumerate().rev().take(MAX_CROSS_SIGNATURES);
        for (generation, (earlier_certificate, earlier_key)) in latest_first {
            let issuer = Issuer::new(ca_params(generation), KeyPair::try_from(earlier_key)?);
            cross_certificates.push(cross_params.signed_by(&key, &issuer)?.der().to_vec());
            earlier_certificates.push(earlier_certificate);
        }
        cross_certificates.extend(earlier_certificates);
        Ok(Self { issuer: Issuer::new(params, key), certificate, cross_certificates })
    }

    /// The hash of the CA's certificate, which tokens carry so that a client can recognise the cloud.
    pub fn pin(&self) -> Vec<u8> {
        sha256(&self.certificate)
    }

    pub fn pem(&self) -> String {
        pem::encode(&pem::Pem::new("CERTIFICATE", self.certificate.as_slice()))
    }

    /// Issues a controller's certificate, followed by its chain.
    ///
    /// The chain ends with the CA's own certificate, because a client has only the pin. The certificate also names
    /// `host`, for clients such as grpcurl that check the address that they dialled.
    pub fn issue_controller_chain(&self, key: &[u8], epoch: u64, host: &str, expire_ms: i64) -> Result<Vec<Vec<u8>>> {
        let names = [CONTROLLER_NAME, &format!("e{epoch}{EPOCH_SUFFIX}"), "localhost", "127.0.0.1", host];
        let leaf = self.issue(key, names.map(String::from).into(), &[ServerAuth, ClientAuth], expire_ms)?;
        Ok([vec![leaf], self.cross_certificates.clone(), vec![self.certificate.clone()]].concat())
    }

    pub fn issue_host_certificate(&self, key: &[u8], expire_ms: i64) -> Result<Vec<u8>> {
        self.issue(key, vec![HOST_NAME.to_owned()], &[ClientAuth], expire_ms)
    }

    /// The certificate is valid from long ago, so that a machine whose clock is behind accepts it.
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
        params.serial_number = Some(ids::random::<16>().to_vec().into());
        params.not_after = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_millis(expire_ms.try_into()?);
        Ok(params.signed_by(&P256PublicKey(key), &self.issuer)?.der().to_vec())
    }
}

/// A machine's raw public key, in the form that rcgen signs.
struct P256PublicKey<'a>(&'a [u8]);

impl PublicKeyData for P256PublicKey<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}
