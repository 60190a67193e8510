//! The secrets of new API tokens and join tokens.
//!
//! They are random and only their hashes are stored, so no controller's disk gives them away. The leader remembers each
//! for a while, so that a request that is repeated gets the same token.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use gpucloud_common::hash::sha256;
use gpucloud_common::ids;
use tokio::time::Instant;

const KEEP: Duration = Duration::from_secs(3600);
const MAX_KEPT: usize = 10_000;

struct NewSecret {
    secret: Vec<u8>,
    hash: Vec<u8>,
    made: Instant,
}

/// The oldest secret comes first.
#[derive(Default)]
pub struct NewSecrets(Mutex<VecDeque<NewSecret>>);

impl NewSecrets {
    /// Makes a secret, and returns its hash.
    pub fn make(&self) -> Vec<u8> {
        let mut kept = self.0.lock().unwrap();
        while kept.len() >= MAX_KEPT || kept.front().is_some_and(|oldest| oldest.made.elapsed() > KEEP) {
            kept.pop_front();
        }
        let secret = ids::random::<32>().to_vec();
        let hash = sha256(&secret);
        kept.push_back(NewSecret { secret, hash: hash.clone(), made: Instant::now() });
        hash
    }

    pub fn with_hash(&self, wanted: &[u8]) -> Option<Vec<u8>> {
        self.0.lock().unwrap().iter().rev().find(|new| new.hash == wanted).map(|new| new.secret.clone())
    }
}
