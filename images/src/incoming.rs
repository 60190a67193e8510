//! Receives a blob in pieces, perhaps over several attempts. The blob gets its final name only if its digest is right.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA256};

/// A blob that has arrived in part. Its data is in `DIGEST.part` until [`Incoming::finish`].
pub struct PartialBlob {
    file: File,
    target: PathBuf,
    hashed: Context,
    length: u64,
}

/// Hashes the rest of a file. Returns the unfinished hash and the number of bytes read.
fn hash(file: &mut File) -> io::Result<(Context, u64)> {
    let mut context = Context::new(&SHA256);
    let mut length = 0;
    let mut buffer = vec![0; 1 << 20];
    while let read @ 1.. = file.read(&mut buffer)? {
        context.update(&buffer[..read]);
        length += read as u64;
    }
    Ok((context, length))
}

/// Returns the SHA-256, in hex, of the file from its current position on.
pub fn digest_of(file: &mut File) -> io::Result<String> {
    Ok(hex::encode(hash(file)?.0.finish()))
}

/// Makes a file read-only and durable, and then gives it its final name.
pub(crate) fn seal(file: &File, from: &Path, to: &Path) -> io::Result<()> {
    file.set_permissions(fs::Permissions::from_mode(0o444))?;
    file.sync_all()?;
    fs::rename(from, to)
}

impl PartialBlob {
    /// Starts a blob, or continues from what an earlier attempt left. The file name of `target` is the expected digest.
    pub fn resume(target: &Path) -> io::Result<Self> {
        let partial = target.with_extension("part");
        // A crash in `seal` may have left the partial file read-only.
        fs::set_permissions(&partial, fs::Permissions::from_mode(0o600)).ok();
        let mut file = File::options().read(true).write(true).create(true).truncate(false).open(partial)?;
        file.lock()?;
        let (hashed, length) = hash(&mut file)?;
        Ok(Self { file, target: target.to_owned(), hashed, length })
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    /// Appends a piece. A piece of zeros becomes a hole, as it was in the original.
    pub fn append(&mut self, piece: &[u8]) -> io::Result<()> {
        static ZEROS: [u8; 4096] = [0; 4096];
        if piece.chunks(ZEROS.len()).all(|block| *block == ZEROS[..block.len()]) {
            self.file.set_len(self.length + piece.len() as u64)?;
        } else {
            self.file.write_all_at(piece, self.length)?;
        }
        self.hashed.update(piece);
        self.length += piece.len() as u64;
        Ok(())
    }

    /// Returns whether the digest was right. If not, the next attempt starts from nothing.
    pub fn finish(self) -> io::Result<bool> {
        let partial = self.target.with_extension("part");
        if !self.target.ends_with(hex::encode(self.hashed.finish())) {
            fs::remove_file(partial)?;
            return Ok(false);
        }
        seal(&self.file, &partial, &self.target)?;
        Ok(true)
    }
}
