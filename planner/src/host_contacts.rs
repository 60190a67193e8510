//! Records the spans of time in which the leader has been hearing from each host.
//!
//! Rent is charged only for those spans. They are measured on the leader's clock, so a provider cannot lengthen a bill
//! by changing a host's clock.

use std::collections::HashMap;
use std::sync::Mutex;

use gpucloud_common::ids::HostId;
use gpucloud_state::proto::Span;

/// A longer silence ends a span. A host that has renters sends a pulse every second.
const MAX_SILENCE_MS: i64 = 5000;
/// Every tick repeats this many of a host's latest spans, so that a lost command costs the provider nothing.
const MAX_SPANS_PER_HOST: usize = 4;

/// Each host's spans are in the leader's uptime, the oldest first.
#[derive(Default)]
pub struct HostContacts(Mutex<HashMap<HostId, Vec<Span>>>);

impl HostContacts {
    /// Notes that a message from the host arrived at `uptime_ms`.
    pub fn record_contact(&self, host_id: &HostId, uptime_ms: i64) {
        let mut spans_by_host = self.0.lock().unwrap();
        let spans = spans_by_host.entry(host_id.clone()).or_default();
        match spans.last_mut() {
            Some(latest) if uptime_ms - latest.to_ms <= MAX_SILENCE_MS => latest.to_ms = latest.to_ms.max(uptime_ms),
            _ => spans.push(Span { from_ms: uptime_ms, to_ms: uptime_ms }),
        }
        if spans.len() > MAX_SPANS_PER_HOST {
            spans.remove(0);
        }
    }

    pub fn retain_hosts(&self, exists: impl Fn(&HostId) -> bool) {
        self.0.lock().unwrap().retain(|host_id, _| exists(host_id));
    }

    pub fn spans_of(&self, host_id: &HostId) -> Vec<Span> {
        self.0.lock().unwrap().get(host_id).cloned().unwrap_or_default()
    }
}
