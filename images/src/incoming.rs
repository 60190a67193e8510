//! A blob that arrives in pieces, perhaps over several attempts, and gets its name only if its digest is right.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA256};

pub struct Incoming {
    file: File,
    target: PathBuf,
    hashed: Context,
    length: u64,
}

/// Reads it to its end, and returns its length too.
fn hash(file: &mut File) -> io::Result<(Context, u64)> {
    let (mut context, mut length, mut buffer) = (Context::new(&SHA256), 0, vec![0; 1 << 20]);
    while let read @ 1.. = file.read(&mut buffer)? {
        context.update(&buffer[..read]);
        length += read as u64;
    }
    Ok((context, length))
}

/// In hex, of what follows its position.
pub fn digest_of(file: &mut File) -> io::Result<String> {
    Ok(hex::encode(hash(file)?.0.finish()))
}

/// Makes it read-only and durable, and then names it.
pub(crate) fn seal(file: &File, from: &Path, to: &Path) -> io::Result<()> {
    file.set_permissions(fs::Permissions::from_mode(0o444))?;
    file.sync_all()?;
    fs::rename(from, to)
}

impl Incoming {
    /// Goes on from what an earlier attempt left. The name of `target` is the digest.
    pub fn resume(target: &Path) -> io::Result<Self> {
        let partial = target.with_extension("part");
        // A crash may have come between the change of its mode and of its name.
        fs::set_permissions(&partial, fs::Permissions::from_mode(0o600)).ok();
        let mut file = File::options().read(true).write(true).create(true).truncate(false).open(partial)?;
        file.lock()?;
        let (hashed, length) = hash(&mut file)?;
        Ok(Self { file, target: target.to_owned(), hashed, length })
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    /// Zeros become holes, as they were in the original.
    pub fn append(&mut self, piece: &[u8]) -> io::Result<()> {
        static ZEROS: [u8; 4096] = [0; 4096];
        match piece.chunks(ZEROS.len()).all(|block| *block == ZEROS[..block.len()]) {
            true => self.file.set_len(self.length + piece.len() as u64)?,
            false => self.file.write_all_at(piece, self.length)?,
        }
        self.hashed.update(piece);
        self.length += piece.len() as u64;
        Ok(())
    }

    /// Returns whether the digest was right. If not, the next attempt starts from nothing.
    pub fn finish(self) -> io::Result<bool> {
        let partial = self.target.with_extension("part");
        if !self.target.ends_with(hex::encode(self.hashed.finish())) {
            return fs::remove_file(partial).map(|()| false);
        }
        seal(&self.file, &partial, &self.target).map(|()| true)
    }
}
