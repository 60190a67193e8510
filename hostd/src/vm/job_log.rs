//! The host's copy of a job's log. [`gpucloud_agent::job`] defines the format.
//!
//! The agent runs the job and the host pulls the log from it. A job therefore goes on without a client, without a
//! controller, and without its host's daemon.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use gpucloud_agent::job::parse_log_line;
use gpucloud_api::v1::JobOutput;
use gpucloud_common::files::if_present;
use prost::Message;
use tokio::sync::mpsc;

use crate::bounded_log::punch_hole;
use crate::command::blocking;
use crate::streams::Duplex;

pub const JOB_LOG: &str = "job.log";
/// How much of the log's end is kept. The log is in base64, so this holds 192 MiB of output.
pub const KEEP_BYTES: u64 = 256 << 20;
const READ_BYTES: usize = 256 << 10;
const FOLLOW_POLL: Duration = Duration::from_millis(100);

pub fn length(path: &Path) -> u64 {
    path.metadata().map_or(0, |file| file.len())
}

/// Returns an offset from which the log holds at least its last `tail_bytes` of output. A tail of 0 means the whole
/// log.
pub fn start_of_tail(path: &Path, tail_bytes: u32) -> u64 {
    if tail_bytes == 0 {
        return 0;
    }
    // Allow for base64, and for a first line that is cut.
    let span = u64::from(tail_bytes) * 2 + READ_BYTES as u64 / 2;
    start_of_next_line(path, length(path).saturating_sub(span))
}

fn start_of_next_line(path: &Path, offset: u64) -> u64 {
    if offset == 0 {
        return 0;
    }
    let mut bytes = vec![0; READ_BYTES];
    let read = File::open(path).and_then(|file| file.read_at(&mut bytes, offset)).unwrap_or(0);
    offset + bytes[..read].iter().position(|byte| *byte == b'\n').map_or(0, |end| end as u64 + 1)
}

/// Appends `text` to the log. With `is_last`, the whole log is also synced to disk.
pub fn append(path: &Path, text: &str, is_last: bool) -> io::Result<()> {
    let mut file = File::options().create(true).append(true).open(path)?;
    file.write_all(text.as_bytes())?;
    let now = file.metadata()?;
    // Where the file system cannot make holes, drop the whole content and keep only the length, so offsets stay valid.
    if punch_hole(&file, KEEP_BYTES).is_err() && now.blocks() * 512 > KEEP_BYTES {
        file.set_len(0).and_then(|()| file.set_len(now.len()))?;
    }
    if is_last { file.sync_all() } else { Ok(()) }
}

/// Reads the next complete lines from `offset`, and joins neighbours that are of the same stream. Returns them with the
/// offset after them.
pub fn next_outputs(path: &Path, offset: u64) -> Result<(Vec<JobOutput>, u64)> {
    let Some(file) = if_present(File::open(path))? else { return Ok((Vec::new(), offset)) };
    let length = file.metadata()?.len();
    let mut outputs = Vec::<JobOutput>::new();
    let mut next_offset = offset.max(length.saturating_sub(KEEP_BYTES));
    if next_offset > offset {
        let data = b"gpucloud: the start of this log is no longer kept\n".to_vec();
        outputs.push(JobOutput { data, stderr: true, next_offset });
    }
    let mut bytes = vec![0; length.saturating_sub(next_offset).min(READ_BYTES as u64) as usize];
    file.read_exact_at(&mut bytes, next_offset)?;
    // The agent writes no line as long as the buffer, so a line of that length is skipped and not waited for.
    let is_complete = |line: &&[u8]| line.ends_with(b"\n") || line.len() == READ_BYTES;
    for line in bytes.split_inclusive(|byte| *byte == b'\n').filter(is_complete) {
        next_offset += line.len() as u64;
        let Some((stderr, data)) = parse_log_line(line.trim_ascii_end()) else { continue };
        match outputs.last_mut().filter(|last| last.stderr == stderr) {
            Some(last) => {
                last.data.extend(data);
                last.next_offset = next_offset;
            }
            None => outputs.push(JobOutput { data, stderr, next_offset }),
        }
    }
    Ok((outputs, next_offset))
}

/// Streams the log from `offset`, and follows it for as long as `may_grow` returns true.
pub fn read(path: PathBuf, mut offset: u64, may_grow: impl Fn() -> bool + Send + 'static) -> Duplex {
    let (outbox, messages) = mpsc::channel(4);
    tokio::spawn(async move {
        while !outbox.is_closed() {
            let is_last = !may_grow();
            let path = path.clone();
            let (outputs, end) = blocking(move || next_outputs(&path, offset)).await?;
            for output in outputs {
                outbox.send(output.encode_to_vec()).await?;
            }
            if end != offset {
                offset = end;
            } else if is_last {
                break;
            } else {
                tokio::time::sleep(FOLLOW_POLL).await;
            }
        }
        anyhow::Ok(())
    });
    Duplex::from_messages(messages)
}

#[cfg(test)]
mod tests {
    use gpucloud_agent::job::log_line;

    use super::*;

    #[test]
    fn a_torn_line_costs_no_other_and_a_long_log_keeps_its_end() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join(JOB_LOG);
        let read = |offset| {
            let (outputs, end) = next_outputs(&path, offset).unwrap();
            (
                Vec::from_iter(
                    outputs.into_iter().map(|output| (output.stderr, String::from_utf8(output.data).unwrap())),
                ),
                end,
            )
        };
        let whole = [log_line(false, b"a\0"), "oYWJ\n\n".into(), log_line(false, b"b"), log_line(true, b"c")].concat();
        append(&path, &format!("{whole}oZ"), false).unwrap();
        assert_eq!(read(0), (vec![(false, "a\0b".into()), (true, "c".into())], whole.len() as u64));
        append(&path, "A==\n", true).unwrap();
        assert_eq!(read(whole.len() as u64).0, [(false, "d".into())]);

        File::options().write(true).open(&path).unwrap().set_len(KEEP_BYTES + 4096).unwrap();
        append(&path, &format!("\n{}", log_line(false, b"end")), true).unwrap();
        assert!(read(0).0[0].1.contains("no longer kept"));
        assert_eq!(read(KEEP_BYTES).0, [(false, "end".into())]);
        assert_eq!((start_of_tail(&path, 0), read(start_of_tail(&path, 9)).0), (0, vec![(false, "end".into())]));
    }
}
