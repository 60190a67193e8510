//! A job, as its host and the agent speak of it.
//!
//! Its log is the same file in the guest and on the host, which pulls it piece by piece. Each line is `o` or `e`, for
//! stdout or stderr, and base64. So a reader can begin anywhere, and a line that a power cut has torn costs no other.

use std::net::Ipv4Addr;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

/// In the handover, for root alone.
pub const FILE: &str = "job.json";
pub const WORKDIR: &str = "/home/cloud/work";
pub const MAX_PIECE_BYTES: usize = 30_000;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Job {
    pub id: String,
    pub name: String,
    pub command: Vec<String>,
    /// Each as NAME=VALUE.
    pub env: Vec<String>,
    /// Empty for none.
    pub container: String,
    /// Those of its shares and volumes.
    pub mounts: Vec<String>,
    /// Whether a tar archive of the working directory follows the handover on its disk, from [`WORKDIR_OFFSET`].
    pub has_workdir: bool,
    pub run: u32,
    pub rank: u32,
    pub nodes: u32,
    pub first_address: Ipv4Addr,
    /// Of the host's copy, when the VM started.
    pub log_length: u64,
}

pub const WORKDIR_OFFSET: u64 = 16 << 20;

/// Asks for the next [`Piece`]. The first one starts the job.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Pull {
    pub log_from: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Piece {
    pub log_from: u64,
    pub text: String,
    /// With the last one.
    pub exit_code: Option<i32>,
}

pub fn log_line(stderr: bool, data: &[u8]) -> String {
    format!("{}{}\n", if stderr { 'e' } else { 'o' }, BASE64_STANDARD.encode(data))
}

/// Takes it without its newline. Returns whether it is stderr's, and the data.
pub fn parse_log_line(line: &[u8]) -> Option<(bool, Vec<u8>)> {
    let (kind, data) = line.split_first().filter(|(kind, _)| b"oe".contains(kind))?;
    Some((*kind == b'e', BASE64_STANDARD.decode(data).ok()?))
}
