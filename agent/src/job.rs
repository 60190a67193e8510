//! The messages about a job that pass between a host and the agent.
//!
//! The agent runs the job and the host pulls its log, so the job goes on without a client, a controller or the host's
//! daemon.
//!
//! The log is the same file in the guest and on the host. Each line is `o` or `e`, for stdout or stderr, followed by
//! base64. A reader can therefore begin anywhere, and a line that a power cut has torn damages no other line.

use std::net::Ipv4Addr;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

/// The file in the handover archive that holds a [`Job`]. Only root can read it.
pub const FILE: &str = "job.json";
pub const WORKDIR: &str = "/home/cloud/work";
pub const MAX_PIECE_BYTES: usize = 30_000;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Job {
    pub id: String,
    pub name: String,
    pub command: Vec<String>,
    /// Each variable is written as NAME=VALUE.
    pub env: Vec<String>,
    /// The container image to run the command in. If it is empty, the command runs directly on the VM.
    pub container: String,
    /// The mount points of the VM's shares and volumes.
    pub mounts: Vec<String>,
    /// Whether a tar archive of the working directory follows the handover on its disk, from [`WORKDIR_OFFSET`].
    pub has_workdir: bool,
    /// Which run of the job this is, counted from 1.
    pub run: u32,
    /// This VM's index among the job's nodes.
    pub rank: u32,
    pub nodes: u32,
    /// The address of the node with rank 0.
    pub first_address: Ipv4Addr,
    /// The length of the host's copy of the log when the VM started.
    pub log_length: u64,
    /// The number of this VM's GPUs.
    pub gpus: u32,
    pub memory_mib: u32,
    /// Where a tar archive of earlier jobs' results begins on the handover disk, if there is one.
    pub inputs_offset: Option<u64>,
    /// A private SSH key that all nodes share. If there is one, the command runs on the first node only.
    pub launcher_key: String,
    /// The nodes' host names in the order of their ranks, if there is a `launcher_key` or a `script`.
    pub node_names: Vec<String>,
    pub array: Option<ArrayTask>,
    pub script: Option<BatchScript>,
}

/// A task's place in its array.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ArrayTask {
    pub id: String,
    pub name: String,
    pub index: u32,
    pub count: u32,
    pub first_index: u32,
    pub last_index: u32,
}

/// A Slurm batch script, which takes the place of the command's first word. `gpucloud.v1.BatchScript` explains the
/// fields.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BatchScript {
    pub text: String,
    pub tasks: u32,
    pub cpus_per_task: u32,
    pub output_file: String,
    pub error_file: String,
}

pub const WORKDIR_OFFSET: u64 = 16 << 20;

/// The host's request for the next [`LogChunk`] of the log. The first request starts the job.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct LogRequest {
    pub log_from: u64,
}

/// The agent's answer to a [`LogRequest`]: the part of the log that starts at the byte `log_from`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LogChunk {
    pub log_from: u64,
    pub text: String,
    /// Only the last piece has an exit code.
    pub exit_code: Option<i32>,
    /// The most memory that the command used, if it has failed after the guest ran out of memory.
    pub out_of_memory_peak_mib: Option<u32>,
}

/// Encodes output as one line of the log.
pub fn log_line(stderr: bool, data: &[u8]) -> String {
    format!("{}{}\n", if stderr { 'e' } else { 'o' }, BASE64_STANDARD.encode(data))
}

/// Decodes a line of the log, given without its newline. Returns whether the data came from stderr, and the data.
pub fn parse_log_line(line: &[u8]) -> Option<(bool, Vec<u8>)> {
    let (kind, data) = line.split_first().filter(|(kind, _)| b"oe".contains(kind))?;
    Some((*kind == b'e', BASE64_STANDARD.decode(data).ok()?))
}
