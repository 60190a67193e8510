//! When the leader has heard each host. Rent is charged for that time alone, so a host's own clock has no say in it.

use std::collections::HashMap;
use std::sync::Mutex;

use gpucloud_common::ids::HostId;
use gpucloud_state::store::Span;

/// A host with renters sends a pulse each second.
const MAX_SILENCE_MS: i64 = 5000;
/// Each is repeated until it drops out, so that a command that is lost costs no provider anything.
const SPANS_KEPT: usize = 4;

/// By the leader's uptime, the oldest first.
#[derive(Default)]
pub struct Contacts(Mutex<HashMap<HostId, Vec<Span>>>);

impl Contacts {
    pub fn hear(&self, host: &HostId, uptime_ms: i64) {
        let mut all = self.0.lock().unwrap();
        let spans = all.entry(host.clone()).or_default();
        match spans.last_mut().filter(|last| uptime_ms - last.to_ms <= MAX_SILENCE_MS) {
            Some(last) => last.to_ms = last.to_ms.max(uptime_ms),
            None => spans.push(Span { from_ms: uptime_ms, to_ms: uptime_ms }),
        }
        spans.drain(..spans.len().saturating_sub(SPANS_KEPT));
    }

    pub fn retain(&self, exists: impl Fn(&HostId) -> bool) {
        self.0.lock().unwrap().retain(|host, _| exists(host));
    }

    pub fn of(&self, host: &HostId) -> Vec<Span> {
        self.0.lock().unwrap().get(host).cloned().unwrap_or_default()
    }
}
