//! Reads, hashes and copies files that are mostly holes, such as the disks of volumes.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use gpucloud_api::blocks::{BLOCK_BYTES, Digest};
use gpucloud_api::v1::Block;
use rustix::fs::SeekFrom;
use rustix::io::Errno;

static ZEROS: [u8; BLOCK_BYTES] = [0; BLOCK_BYTES];

pub fn start_of_block(offset: u64) -> u64 {
    offset - offset % BLOCK_BYTES as u64
}

/// Calls `visit` for each block that is not a hole, and returns the file's length. A block of zeros comes without data.
fn walk(file: &File, mut visit: impl FnMut(Block) -> Result<()>) -> Result<u64> {
    let length = file.metadata()?.len();
    let mut offset = 0;
    while offset < length {
        offset = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => break,
            found => start_of_block(found?),
        };
        let mut data = vec![0; length.saturating_sub(offset).min(BLOCK_BYTES as u64) as usize];
        file.read_exact_at(&mut data, offset)?;
        let is_blank = data == ZEROS[..data.len()];
        visit(Block { offset, data: if is_blank { Vec::new() } else { data }, sha256: Vec::new() })?;
        offset += BLOCK_BYTES as u64;
    }
    Ok(length)
}

/// Calls `visit` for each block that is not a hole. Returns a closing block, which has the file's length and digest.
pub fn digest(file: &File, mut visit: impl FnMut(Block) -> Result<()>) -> Result<Block> {
    let mut digest = Digest::default();
    let length = walk(file, |block| {
        digest.add(&block);
        visit(block)
    })?;
    Ok(digest.finish(length))
}

/// Copies a file into an empty file. This is instant where the file system can share blocks, as XFS and Btrfs can.
pub fn copy(from: &File, to: &File) -> Result<()> {
    if rustix::fs::ioctl_ficlone(to, from).is_err() {
        to.set_len(walk(from, |block| Ok(to.write_all_at(&block.data, block.offset)?))?)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_digest_follows_the_content_and_not_where_the_holes_are() {
        let digest_of = |writes: &[(u64, &[u8])], length| {
            let file = tempfile::tempfile().unwrap();
            writes.iter().for_each(|(offset, bytes)| file.write_all_at(bytes, *offset).unwrap());
            file.set_len(length).unwrap();
            digest(&file, |_| Ok(())).unwrap().sha256
        };
        let far = 5 << 20;
        let length = (1 << 30) + 7;
        let original = digest_of(&[(far, b"data")], length);
        assert_eq!(original, digest_of(&[(0, &ZEROS), (far, b"data")], length));
        assert_ne!(original, digest_of(&[(far + BLOCK_BYTES as u64, b"data")], length));
        assert_ne!(original, digest_of(&[(far, b"data")], length + 1));
        assert_ne!(original, digest_of(&[(far, b"data"), (length - 1, b"!")], length));
    }
}
