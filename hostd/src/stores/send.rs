//! The source's end of a move or an export.

use std::fs::File;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use gpucloud_api::blocks::STORE_DISK;
use gpucloud_api::link::{DiskRange, Piece};
use gpucloud_api::v1::Block;
use gpucloud_common::files::if_present;
use gpucloud_common::ids::{SnapshotId, VmId, is_store_id};
use prost::Message;
use tokio::sync::mpsc;

use super::receive::VM_FILES;
use super::{disk, sparse};
use crate::data_dir::DataDir;
use crate::records::VmRecord;
use crate::streams::Duplex;

/// It has nothing to send while it hashes what the receiver has already.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);

/// A failure here is told in the stream, which lets the receiver tell it from a broken connection.
pub fn send(data_dir: DataDir, range: DiskRange) -> Duplex {
    let (outbox, pieces) = mpsc::channel(8);
    tokio::task::spawn_blocking(move || {
        let post = |piece: Piece| Ok(outbox.blocking_send(piece.encode_to_vec())?);
        if let Err(error) = read(&data_dir, &range, &post) {
            post(Piece { error: format!("{error:#}"), ..Piece::default() }).ok();
        }
    });
    Duplex::from_messages(pieces)
}

fn locate(data_dir: &DataDir, DiskRange { id, file, .. }: &DiskRange) -> Result<PathBuf> {
    let directory = data_dir.dir_of(id);
    if is_store_id(id) && (file == STORE_DISK || SnapshotId::from(file).is_well_formed()) {
        return Ok(directory.join(file));
    }
    ensure!(VmId::from(id).is_well_formed(), "there is no such file");
    let record = VmRecord::load_in(&directory)?;
    ensure!(record.active.is_none(), "the VM still runs");
    match record.image {
        _ if VM_FILES.contains(&file.as_str()) => Ok(directory.join(file)),
        Some(image) if image.parts().any(|part| part == file) => Ok(data_dir.image(file)),
        _ => bail!("there is no such file"),
    }
}

fn read(data_dir: &DataDir, range: &DiskRange, post: &impl Fn(Piece) -> Result<()>) -> Result<()> {
    let path = locate(data_dir, range)?;
    if range.file == STORE_DISK {
        disk::wait_until_unused(&data_dir.dir_of(&range.id), || {
            post(Piece { block: Some(Block::default()), ..Piece::default() })
        })?;
    }
    let Some(file) = if_present(File::open(path))? else { return post(Piece { absent: true, ..Piece::default() }) };
    let before = file.metadata()?;
    let mut last_sent = Instant::now();
    let post = |block| post(Piece { block: Some(block), length: before.len(), ..Piece::default() });
    let last = sparse::digest(&file, |mut block| {
        if block.offset < range.offset {
            block.data.clear();
        }
        if block.data.is_empty() && last_sent.elapsed() < KEEP_ALIVE_INTERVAL {
            return Ok(());
        }
        last_sent = Instant::now();
        post(block)
    })?;
    ensure!(file.metadata()?.modified()? == before.modified()?, "a VM wrote to it meanwhile");
    post(last)
}
