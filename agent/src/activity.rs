//! Tells whether the VM is in use: by somebody on SSH or a terminal, or by a program that needs no GPU just now.
//!
//! The host stops an idle VM, and cannot see these signs itself. An SSH session that is merely open, with its
//! keep-alives, does not count as use.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;
use std::time::SystemTime;

use gpucloud_agent::ActivitySample;

use crate::workload::Counters;

/// An SSH client is active once it moves more than this in one interval. Keep-alives move less, and so does the host's
/// own warning on a terminal.
const QUIET_BYTES: u64 = 2048;

/// The previous sample, with which the next sample is compared.
#[derive(Default)]
pub struct Activity {
    count: u64,
    /// The SSH traffic in both directions, by the client's address.
    bytes: BTreeMap<String, u64>,
    last_input: Option<SystemTime>,
    counters: Option<Counters>,
}

/// Parses the output of `ss`, which prints a line for each socket and then an indented line of its counters.
fn bytes_by_client(listing: &str) -> BTreeMap<String, u64> {
    let mut totals = BTreeMap::new();
    let mut client = "";
    for line in listing.lines() {
        if !line.starts_with(char::is_whitespace) {
            client = line.split_whitespace().nth(3).unwrap_or_default();
        }
        let counters = line
            .split_whitespace()
            .filter_map(|word| word.strip_prefix("bytes_sent:").or(word.strip_prefix("bytes_received:")));
        *totals.entry(client.to_owned()).or_default() +=
            counters.filter_map(|number| number.parse::<u64>().ok()).sum::<u64>();
    }
    totals
}

impl Activity {
    /// Takes a sample, and reports what has happened since the previous sample. Returns `None` if the guest cannot
    /// tell.
    pub fn sample(&mut self) -> Option<ActivitySample> {
        let output = Command::new("ss").args(["-Htni", "state", "established", "sport", "=", ":22"]).output().ok()?;
        if !output.status.success() {
            return None;
        }
        let bytes = bytes_by_client(&String::from_utf8_lossy(&output.stdout));
        // A terminal's access time is the time of its last input. `w` relies on the same fact.
        let terminals = fs::read_dir("/dev/pts").ok()?.flatten().map(|entry| entry.path()).chain(["/dev/ttyS0".into()]);
        let last_input = terminals.filter_map(|path| path.metadata().ok()?.accessed().ok()).max();
        let is_busy = |(client, now): (&String, &u64)| {
            self.bytes.get(client).is_none_or(|before| now.abs_diff(*before) > QUIET_BYTES)
        };
        let has_ssh_activity = bytes.iter().any(is_busy) || last_input > self.last_input;
        let counters = Counters::read().ok()?;
        let has_workload = self.counters.as_ref().is_none_or(|earlier| counters.show_work_since(earlier));
        *self = Self { count: self.count + 1, bytes, last_input, counters: Some(counters) };
        Some(ActivitySample { count: self.count, has_ssh_activity, has_workload })
    }
}
