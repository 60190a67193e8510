//! The CA of a cluster that the cloud has made, and the tokens with which nodes join any cluster.

use std::time::Duration;

use anyhow::Result;
use gpucloud_state::store::ClusterCredential;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    PKCS_ECDSA_P256_SHA256,
};

use crate::leader::Core;

/// Each connection gets a new one, and none lasts nearly as long.
const LIFETIME_MS: i64 = 86_400_000;

/// These must never change: certificates name their issuer by them.
fn ca_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "kubernetes");
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
    params
}

/// A certificate and its key, both PEM.
pub fn generate() -> Result<(String, String)> {
    let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
    Ok((ca_params().self_signed(&key)?.pem(), key.serialize_pem()))
}

/// For the controller itself.
pub fn admin_credential(ca_key: &str, now_ms: i64) -> Result<ClusterCredential> {
    let (key, mut params) = (KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?, CertificateParams::default());
    params.distinguished_name.push(DnType::CommonName, "gpucloud");
    params.distinguished_name.push(DnType::OrganizationName, "system:masters");
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
    params.not_after = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_millis((now_ms + LIFETIME_MS).try_into()?);
    let certificate = params.signed_by(&key, &Issuer::new(ca_params(), KeyPair::from_pem(ca_key)?))?.pem();
    Ok(ClusterCredential { certificate, key: key.serialize_pem(), token: String::new() })
}

/// Its id and its secret, for one run of a VM. Every leader comes to the same, so it need not be stored.
pub fn bootstrap_token(core: &Core, vm_id: &str, run: u64) -> (String, String) {
    const DIGITS: &[u8; 32] = b"abcdefghijklmnopqrstuvwxyz234567";
    let sealed_secret = core.read(|state| {
        let cluster =
            state.kubernetes.clusters.get(&(&state.compute.vms.get(&vm_id.into())?.node().cluster_id).into())?;
        Some(cluster.sealed_secret.clone())
    });
    // The cluster's key, so that a rotation does not change the token of a node that is booting.
    let bytes = core
        .keys()
        .secrets
        .key_of(&sealed_secret.unwrap_or_default())
        .derive(&format!("bootstrap token {vm_id} {run}"));
    let digits = |bytes: &[u8]| bytes.iter().map(|byte| char::from(DIGITS[usize::from(byte % 32)])).collect();
    (digits(&bytes[..6]), digits(&bytes[6..22]))
}
