//! One helper for tokio's `watch` channels, through which most of the daemon's loops wake each other.

use tokio::sync::watch;

/// Stores `value` in the channel, and wakes the receivers only if it differs from the previous value.
pub fn send_if_changed<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    sender.send_if_modified(|current| {
        let has_changed = *current != value;
        *current = value;
        has_changed
    });
}
