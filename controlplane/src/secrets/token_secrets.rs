//! The secrets of new API tokens and join tokens.
//!
//! A secret is random and the state stores only its hash, so no controller's disk gives the secret away. The leader
//! keeps each new secret in memory for a while, so that a repeated request gets the same token.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use gpucloud_common::hash::sha256;
use gpucloud_common::ids;
use tokio::time::Instant;

const RETENTION: Duration = Duration::from_secs(3600);
const MAX_SECRETS: usize = 10_000;

struct NewSecret {
    secret: Vec<u8>,
    hash: Vec<u8>,
    created_at: Instant,
}

/// The secrets that this leader has generated lately, the oldest first.
#[derive(Default)]
pub struct TokenSecrets(Mutex<VecDeque<NewSecret>>);

impl TokenSecrets {
    /// Generates a secret, and returns its hash.
    pub fn generate(&self) -> Vec<u8> {
        let mut secrets = self.0.lock().unwrap();
        let has_expired = |secret: &NewSecret| secret.created_at.elapsed() > RETENTION;
        while secrets.len() >= MAX_SECRETS || secrets.front().is_some_and(has_expired) {
            secrets.pop_front();
        }
        let secret = ids::random::<32>().to_vec();
        let hash = sha256(&secret);
        secrets.push_back(NewSecret { secret, hash: hash.clone(), created_at: Instant::now() });
        hash
    }

    pub fn find_by_hash(&self, hash: &[u8]) -> Option<Vec<u8>> {
        let secrets = self.0.lock().unwrap();
        secrets.iter().rev().find(|new| new.hash == hash).map(|new| new.secret.clone())
    }
}
