//! Measures for how long a condition has held, for the decisions that are made in repeated rounds.

use std::collections::HashMap;
use std::hash::Hash;

/// One timer for each key. A timer runs for as long as every round asks for it, and is forgotten after a round that
/// does not.
pub(crate) struct Timers<Key> {
    /// The values are the leader's uptime when each timer started.
    last_round: HashMap<Key, i64>,
    this_round: HashMap<Key, i64>,
}

impl<Key> Default for Timers<Key> {
    fn default() -> Self {
        Self { last_round: HashMap::new(), this_round: HashMap::new() }
    }
}

impl<Key: Hash + Eq> Timers<Key> {
    /// Notes that the condition `key` holds in this round, and returns for how long it has held.
    pub fn elapsed_ms(&mut self, key: Key, uptime_ms: i64) -> i64 {
        let start_ms = self.last_round.get(&key).copied().unwrap_or(uptime_ms);
        self.this_round.insert(key, start_ms);
        uptime_ms - start_ms
    }

    pub fn end_round(&mut self) {
        self.last_round = std::mem::take(&mut self.this_round);
    }
}
