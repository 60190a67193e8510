//! Logs that a guest can make grow without end, such as its console. Only the end of such a log is kept and read.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::Duration;

use gpucloud_common::files::if_present;
use gpucloud_common::text::printable;
use rustix::fs::{FallocateFlags, fallocate};
use tokio::io::{AsyncWriteExt, DuplexStream};

const KEEP_BYTES: u64 = 1 << 20;
const TAIL_BYTES: u64 = 3900;
/// A kernel panic prints some forty lines after its cause.
const TAIL_LINES: usize = 50;
const FOLLOW_POLL: Duration = Duration::from_millis(200);

/// Reads from `offset` to the end, but at most the last `limit` bytes. Returns the bytes and the offset after them.
pub fn read_from(path: &Path, offset: u64, limit: u64) -> io::Result<(Vec<u8>, u64)> {
    let Some(mut file) = if_present(File::open(path))? else { return Ok((Vec::new(), 0)) };
    let length = file.metadata()?.len();
    // A new run starts the file again.
    let start = if offset > length { 0 } else { offset }.max(length.saturating_sub(limit));
    file.seek(SeekFrom::Start(start))?;
    let mut bytes = Vec::new();
    let end = start + file.take(length - start).read_to_end(&mut bytes)? as u64;
    Ok((bytes, end))
}

/// Returns the last lines of a log, without any characters that are unsafe to print.
pub fn tail(path: &Path) -> String {
    let (bytes, _) = read_from(path, 0, TAIL_BYTES).unwrap_or_default();
    let text = printable(&String::from_utf8_lossy(&bytes));
    let lines: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n")
}

/// Appends to a log, which takes at most a quarter more than [`KEEP_BYTES`] on disk. What cannot be written is lost.
pub struct Writer {
    file: File,
    /// The bytes written since the log was last trimmed.
    untrimmed: u64,
}

impl Writer {
    pub fn open(path: &str) -> io::Result<Self> {
        Ok(Self { file: File::options().create(true).append(true).open(path)?, untrimmed: 0 })
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.file.write_all(bytes).ok();
        self.untrimmed += bytes.len() as u64;
        if self.untrimmed > KEEP_BYTES / 8 {
            self.untrimmed = 0;
            // A hole leaves readers' offsets valid. Not every file system can make one.
            punch_hole(&self.file, KEEP_BYTES).or_else(|_| self.file.set_len(0)).ok();
        }
    }
}

/// Frees the disk space of all but the last `keep_bytes` of a file. The file keeps its length.
pub fn punch_hole(file: &File, keep_bytes: u64) -> io::Result<()> {
    match file.metadata()?.len().saturating_sub(keep_bytes) {
        0 => Ok(()),
        excess => Ok(fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, excess)?),
    }
}

/// Copies the log to `sink`, and follows it for as long as `may_grow` returns true.
pub async fn copy(path: &Path, sink: &mut DuplexStream, may_grow: impl Fn() -> bool) -> io::Result<()> {
    let mut offset = 0;
    loop {
        let is_last = !may_grow();
        let (bytes, end) = read_from(path, offset, KEEP_BYTES)?;
        sink.write_all(&bytes).await?;
        if is_last {
            return Ok(());
        }
        offset = end;
        // Nothing is ever sent this way, so a read ends only when the reader has gone.
        if tokio::time::timeout(FOLLOW_POLL, tokio::io::AsyncReadExt::read(sink, &mut [0])).await.is_ok() {
            return Ok(());
        }
    }
}
