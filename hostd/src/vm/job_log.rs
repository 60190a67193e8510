//! The host's copy of a job's log. [`gpucloud_agent::job`] has its format.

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
/// 192 MiB of output, in base64.
pub const KEEP_BYTES: u64 = 256 << 20;
const READ_BYTES: usize = 256 << 10;
const FOLLOW_POLL: Duration = Duration::from_millis(100);

pub fn length(path: &Path) -> u64 {
    path.metadata().map_or(0, |file| file.len())
}

/// 0 for a tail of 0. It allows for base64, and for a line that is cut.
pub fn start_of_tail(path: &Path, tail_bytes: u32) -> u64 {
    let span = (tail_bytes > 0).then(|| u64::from(tail_bytes) * 2 + READ_BYTES as u64 / 2);
    span.map_or(0, |span| line_after(path, length(path).saturating_sub(span)))
}

fn line_after(path: &Path, offset: u64) -> u64 {
    let mut bytes = vec![0; if offset == 0 { 0 } else { READ_BYTES }];
    let read = File::open(path).and_then(|file| file.read_at(&mut bytes, offset)).unwrap_or(0);
    offset + bytes[..read].iter().position(|byte| *byte == b'\n').map_or(0, |end| end as u64 + 1)
}

/// `is_last` makes all of it durable.
pub fn append(path: &Path, text: &str, is_last: bool) -> io::Result<()> {
    let mut file = File::options().create(true).append(true).open(path)?;
    file.write_all(text.as_bytes())?;
    let now = file.metadata()?;
    // Where no hole can be made, all of it goes and only its length stays.
    if punch_hole(&file, KEEP_BYTES).is_err() && now.blocks() * 512 > KEEP_BYTES {
        file.set_len(0).and_then(|()| file.set_len(now.len()))?;
    }
    if is_last { file.sync_all() } else { Ok(()) }
}

/// The next whole lines, with neighbours of one stream joined, and the offset after them.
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
    // No line of the agent's is that long.
    for line in bytes.split_inclusive(|byte| *byte == b'\n').filter(|it| it.ends_with(b"\n") || it.len() == READ_BYTES)
    {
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

/// Goes on for as long as `more` says that the log may grow.
pub fn read(path: PathBuf, mut offset: u64, more: impl Fn() -> bool + Send + 'static) -> Duplex {
    let (outbox, messages) = mpsc::channel(4);
    tokio::spawn(async move {
        while !outbox.is_closed() {
            let is_last = !more();
            let path = path.clone();
            let (outputs, end) = blocking(move || next_outputs(&path, offset)).await?;
            for output in outputs {
                outbox.send(output.encode_to_vec()).await?;
            }
            match std::mem::replace(&mut offset, end) == end {
                true if is_last => break,
                true => tokio::time::sleep(FOLLOW_POLL).await,
                false => {}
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
            (Vec::from_iter(outputs.into_iter().map(|it| (it.stderr, String::from_utf8(it.data).unwrap()))), end)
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
