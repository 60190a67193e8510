//! What a controller is started with, and why it stops.

use std::sync::Arc;

use gpucloud_api::link::Greeting;
use gpucloud_client::{Network, Tls};
use gpucloud_common::ids;
use gpucloud_common::node::{PROTOCOLS, Protocols, RELEASE};

use crate::secrets::authority::Authority;

#[derive(Clone)]
pub struct Config {
    /// `HOST:PORT` as others reach it.
    pub address: String,
    pub protocols: Protocols,
    /// The log is not compacted before it has this size.
    pub min_log_bytes: usize,
    pub ambient: Arc<dyn Ambient>,
    pub network: Arc<dyn Network>,
}

impl Config {
    pub fn new(address: String) -> Self {
        Self {
            address,
            protocols: PROTOCOLS,
            min_log_bytes: 1 << 20,
            ambient: Arc::new(System),
            network: Arc::new(Tls),
        }
    }

    pub(crate) fn greeting(&self, id: u64) -> Greeting {
        let Protocols { oldest: oldest_protocol, newest: newest_protocol } = self.protocols;
        Greeting { id, address: self.address.clone(), release: RELEASE.to_owned(), oldest_protocol, newest_protocol }
    }
}

/// The clock and the source of ids, so that a simulation can supply its own.
pub trait Ambient: Send + Sync {
    fn now_ms(&self) -> i64;
    fn entropy(&self) -> [u8; 8];

    /// The certificate and the key of a new CA.
    fn new_ca(&self, generation: usize) -> anyhow::Result<(Vec<u8>, Vec<u8>)> {
        Authority::generate(generation)
    }
}

pub struct System;

impl Ambient for System {
    fn now_ms(&self) -> i64 {
        jiff::Timestamp::now().as_millisecond()
    }

    fn entropy(&self) -> [u8; 8] {
        ids::random()
    }
}

/// Why a controller has stopped serving.
#[derive(Debug)]
pub enum End {
    /// It has been removed from the cloud, or the cloud has been restored without it.
    LockedOut(String),
    Incompatible(String),
    Failed(String),
}
