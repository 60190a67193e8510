//! Says which machine a call comes from, as its client certificate shows.
//!
//! A follower that forwards a call passes the origin on to the leader in a header.

use gpucloud_common::node::PUBLIC_KEY_BYTES;
use http::HeaderValue;

use super::authority::EPOCH_SUFFIX;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Origin {
    /// The connection has no client certificate. Users' calls come this way, and carry a token instead.
    Anonymous,
    Host {
        key: Vec<u8>,
    },
    Controller {
        epoch: u64,
        key: Vec<u8>,
    },
    /// A controller makes the call on behalf of its own machine.
    OwnMachine,
}

impl Origin {
    /// Reads a certificate that TLS has already verified.
    pub fn from_certificate(certificate: &[u8]) -> Self {
        let certificate = certificate.into();
        let Ok(parsed) = webpki::EndEntityCert::try_from(&certificate) else { return Self::Anonymous };
        let key_info = parsed.subject_public_key_info();
        let key = key_info[key_info.len().saturating_sub(PUBLIC_KEY_BYTES)..].to_vec();
        let parse_epoch = |name: &str| name.strip_suffix(EPOCH_SUFFIX)?.strip_prefix('e')?.parse().ok();
        match parsed.valid_dns_names().find_map(parse_epoch) {
            Some(epoch) => Self::Controller { epoch, key },
            None => Self::Host { key },
        }
    }

    pub fn to_header(&self) -> HeaderValue {
        let text = match self {
            Self::Anonymous => return HeaderValue::from_static("anonymous"),
            Self::OwnMachine => return HeaderValue::from_static("own"),
            Self::Host { key } => format!("host {}", hex::encode(key)),
            Self::Controller { epoch, key } => format!("{epoch} {}", hex::encode(key)),
        };
        text.try_into().expect("digits and hex are ASCII")
    }

    /// A header that cannot be read gives [`Origin::Anonymous`], which has the fewest rights.
    pub fn from_header(value: &HeaderValue) -> Self {
        let text = value.to_str().unwrap_or_default();
        if text == "own" {
            return Self::OwnMachine;
        }
        let Some((kind, key)) = text.split_once(' ') else { return Self::Anonymous };
        let Ok(key) = hex::decode(key) else { return Self::Anonymous };
        if kind == "host" {
            return Self::Host { key };
        }
        kind.parse().map_or(Self::Anonymous, |epoch| Self::Controller { epoch, key })
    }
}
