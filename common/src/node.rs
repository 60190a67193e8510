//! The key that identifies a machine of the cloud, and the protocol versions that the machine speaks.

use std::fmt;
use std::str::FromStr;

use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_ASN1_SIGNING as ALGORITHM, EcdsaKeyPair, KeyPair};

use crate::{Invalid, invalid};

/// The versions that this release speaks. See "Upgrades" in docs/cluster.md before changing them.
///
/// Version 2 changes what controllers apply. Its messages to and from hosts only gain fields that a host may ignore.
pub const PROTOCOLS: Protocols = Protocols { oldest: 1, newest: 2 };
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");

pub const PROTOCOL_HEADER: &str = "gpucloud-protocol";
/// This header says which of a machine's hosts a call is for.
pub const HOST_HEADER: &str = "gpucloud-host";

pub const PUBLIC_KEY_BYTES: usize = 65;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Protocols {
    pub oldest: u32,
    pub newest: u32,
}

impl Protocols {
    /// Checks that these versions include the version in force. `who` names the machine that speaks them.
    pub fn check(self, who: &str, in_force: u32) -> Result<(), Invalid> {
        let advice = match in_force {
            _ if in_force > self.newest => format!("upgrade gpucloudd on {who}"),
            _ if in_force < self.oldest => "upgrade every controller first, one release at a time".to_owned(),
            _ => return Ok(()),
        };
        let Self { oldest, newest } = self;
        Err(invalid!("{who} speaks protocol versions {oldest} to {newest}, and the cloud runs {in_force}; {advice}"))
    }
}

impl fmt::Display for Protocols {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", self.oldest, self.newest)
    }
}

impl FromStr for Protocols {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (oldest, newest) = text.split_once('-').ok_or(())?;
        Ok(Self { oldest: oldest.parse().map_err(drop)?, newest: newest.parse().map_err(drop)? })
    }
}

/// A machine's key pair. The private key is made on that machine and never leaves it.
#[derive(Clone)]
pub struct MachineKey {
    pkcs8: Vec<u8>,
    public: Vec<u8>,
}

impl MachineKey {
    pub fn generate() -> Self {
        let pkcs8 = EcdsaKeyPair::generate_pkcs8(&ALGORITHM, &SystemRandom::new()).expect("there is a random source");
        Self::from_pkcs8(pkcs8.as_ref()).expect("it has just been made")
    }

    pub fn from_pkcs8(pkcs8: &[u8]) -> Result<Self, Invalid> {
        let pair = EcdsaKeyPair::from_pkcs8(&ALGORITHM, pkcs8, &SystemRandom::new());
        let public = pair.map_err(|_| invalid!("the machine's key is damaged"))?.public_key().as_ref().to_vec();
        Ok(Self { pkcs8: pkcs8.to_vec(), public })
    }

    pub fn pkcs8(&self) -> &[u8] {
        &self.pkcs8
    }

    pub fn public(&self) -> &[u8] {
        &self.public
    }
}

/// The name or address in `HOST:PORT`.
pub fn host_of(endpoint: &str) -> &str {
    endpoint.rsplit_once(':').map_or(endpoint, |(host, _)| host).trim_matches(['[', ']'])
}
