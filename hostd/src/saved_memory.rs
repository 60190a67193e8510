//! The file that holds a suspended VM's memory: the VMM's own stream of bytes, encrypted and authenticated.
//!
//! The file starts with [`MAGIC`] and a random salt. Frames follow, each with a little-endian word for its length and
//! flags, its bytes, and an AES-256-GCM tag. The key is derived from the VM's key and the salt, and the nonce is the
//! frame's number, so no frame can be changed, moved, or taken from another file. The last frame says that it is the
//! last, so a file that was cut short is noticed too.
//!
//! A frame of zeros is stored without its bytes, because cloud-hypervisor also sends the memory that was never used.

use std::fs::File;
use std::io::{self, BufRead, Read, Seek, Write};
use std::path::Path;

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::hkdf;
use ring::rand::{self, SystemRandom};
use rustix::fs::{Advice, fadvise};

/// The last character is the number of the format.
const MAGIC: [u8; 16] = *b"gpucloud memory1";
const FRAME_BYTES: usize = 256 << 10;
const WORD_BYTES: usize = 4;
const TAG_BYTES: usize = 16;
const IS_ZEROS: u32 = 1 << 30;
const IS_LAST: u32 = 1 << 31;
/// The disk is told to start writing after this many bytes, so that it works while the rest is being encrypted.
const WRITEBACK_BYTES: u64 = 8 << 20;

type Salt = [u8; 32];

struct Cipher {
    key: LessSafeKey,
    next_frame: u64,
}

impl Cipher {
    fn new(vm_key: &[u8], salt: &Salt) -> Self {
        let secret = hkdf::Salt::new(hkdf::HKDF_SHA256, salt).extract(vm_key);
        let key = secret.expand(&[&MAGIC], &AES_256_GCM).expect("a key is shorter than HKDF's limit");
        Self { key: LessSafeKey::new(UnboundKey::from(key)), next_frame: 0 }
    }

    fn next_nonce(&mut self) -> Nonce {
        let mut nonce = [0; 12];
        nonce[..8].copy_from_slice(&self.next_frame.to_le_bytes());
        self.next_frame += 1;
        Nonce::assume_unique_for_key(nonce)
    }
}

/// Writes the file. The file is valid only after [`finish`](Self::finish).
pub struct Writer {
    file: File,
    cipher: Cipher,
    /// Room for one frame as it is stored.
    frame: Box<[u8]>,
    /// The number of bytes that the frame has so far, after its word.
    filled: usize,
    /// How much more the VMM may send. A VMM that a guest has taken over must not fill the host's disk.
    remaining_bytes: u64,
    unsynced_bytes: u64,
}

impl Writer {
    pub fn new(mut file: File, vm_key: &[u8], max_bytes: u64) -> io::Result<Self> {
        let salt: Salt = rand::generate(&SystemRandom::new()).expect("Linux gives random bytes").expose();
        file.write_all(&MAGIC)?;
        file.write_all(&salt)?;
        Ok(Self {
            file,
            cipher: Cipher::new(vm_key, &salt),
            frame: vec![0; WORD_BYTES + FRAME_BYTES + TAG_BYTES].into(),
            filled: 0,
            remaining_bytes: max_bytes,
            unsynced_bytes: 0,
        })
    }

    /// Appends all that `source` has, and returns the number of bytes. They are read straight into the frame.
    pub fn append(&mut self, mut source: impl Read) -> io::Result<u64> {
        let mut total = 0;
        loop {
            if self.filled == FRAME_BYTES {
                self.write_frame(0)?;
            }
            match source.read(&mut self.frame[WORD_BYTES + self.filled..WORD_BYTES + FRAME_BYTES]) {
                Ok(0) => return Ok(total),
                Ok(count) => {
                    self.filled += count;
                    total += count as u64;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn write_frame(&mut self, mut flags: u32) -> io::Result<()> {
        static ZEROS: [u8; FRAME_BYTES] = [0; FRAME_BYTES];
        let length = std::mem::take(&mut self.filled);
        let remaining = self.remaining_bytes.checked_sub(length as u64);
        self.remaining_bytes = remaining.ok_or_else(|| io::Error::other("the VMM sends more than the VM's memory"))?;

        let (word, rest) = self.frame.split_at_mut(WORD_BYTES);
        let mut stored = length;
        if rest[..length] == ZEROS[..length] {
            flags |= IS_ZEROS;
            stored = 0;
        }
        word.copy_from_slice(&(flags | length as u32).to_le_bytes());
        let nonce = self.cipher.next_nonce();
        let tag = self.cipher.key.seal_in_place_separate_tag(nonce, Aad::from(&word), &mut rest[..stored]);
        rest[stored..stored + TAG_BYTES].copy_from_slice(tag.expect("a frame is shorter than GCM's limit").as_ref());
        self.file.write_all(&self.frame[..WORD_BYTES + stored + TAG_BYTES])?;

        self.unsynced_bytes += stored as u64;
        if self.unsynced_bytes >= WRITEBACK_BYTES {
            self.unsynced_bytes = 0;
            // This starts the writing of the file's dirty pages, and drops those that have been written.
            fadvise(&self.file, 0, None, Advice::DontNeed)?;
        }
        Ok(())
    }

    /// Ends the file, frees any space that was set aside beyond its end, and waits until the file is on the disk.
    pub fn finish(mut self) -> io::Result<()> {
        self.write_frame(IS_LAST)?;
        let length = self.file.stream_position()?;
        self.file.set_len(length)?;
        self.file.sync_all()
    }
}

/// Reads the file. It returns no byte before that byte's frame has been checked.
pub struct Reader {
    file: File,
    cipher: Cipher,
    frame: Box<[u8]>,
    /// The part of `frame` that has been checked and not yet read.
    unread: std::ops::Range<usize>,
    is_at_last_frame: bool,
}

fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the file is damaged, or another cloud has written it")
}

fn read_part(mut file: &File, part: &mut [u8]) -> io::Result<()> {
    file.read_exact(part).map_err(|error| if error.kind() == io::ErrorKind::UnexpectedEof { damaged() } else { error })
}

impl Reader {
    /// Opens the file with whichever of the VM's keys it was written with.
    pub fn open(path: &Path, vm_keys: &[Vec<u8>]) -> io::Result<Self> {
        let mut outcome = Err(damaged());
        for key in vm_keys.iter().rev() {
            outcome = Self::open_with(path, key);
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    fn open_with(path: &Path, vm_key: &[u8]) -> io::Result<Self> {
        let file = File::open(path)?;
        fadvise(&file, 0, None, Advice::Sequential)?;
        let mut magic = [0; MAGIC.len()];
        let mut salt = Salt::default();
        read_part(&file, &mut magic)?;
        read_part(&file, &mut salt)?;
        if magic != MAGIC {
            return Err(damaged());
        }
        let mut reader = Self {
            file,
            cipher: Cipher::new(vm_key, &salt),
            frame: vec![0; FRAME_BYTES + TAG_BYTES].into(),
            unread: 0..0,
            is_at_last_frame: false,
        };
        reader.read_frame()?;
        Ok(reader)
    }

    fn read_frame(&mut self) -> io::Result<()> {
        let mut word = [0; WORD_BYTES];
        read_part(&self.file, &mut word)?;
        let flags = u32::from_le_bytes(word);
        let length = (flags & !(IS_ZEROS | IS_LAST)) as usize;
        if length > FRAME_BYTES {
            return Err(damaged());
        }
        let stored = if flags & IS_ZEROS == 0 { length } else { 0 };
        let sealed = &mut self.frame[..stored + TAG_BYTES];
        read_part(&self.file, sealed)?;
        let nonce = self.cipher.next_nonce();
        self.cipher.key.open_in_place(nonce, Aad::from(word), sealed).map_err(|_| damaged())?;
        self.frame[stored..length].fill(0);
        self.unread = 0..length;
        self.is_at_last_frame = flags & IS_LAST != 0;
        Ok(())
    }

    /// Copies the next `max_bytes` to `sink`, or all that is left if that is less. Returns the number of bytes.
    pub fn copy_to(&mut self, mut sink: impl Write, max_bytes: u64) -> io::Result<u64> {
        let mut part = self.take(max_bytes);
        loop {
            let bytes = part.fill_buf()?;
            let count = bytes.len();
            if count == 0 {
                return Ok(max_bytes - part.limit());
            }
            sink.write_all(bytes)?;
            part.consume(count);
        }
    }
}

impl BufRead for Reader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.unread.is_empty() && !self.is_at_last_frame {
            self.read_frame()?;
        }
        Ok(&self.frame[self.unread.clone()])
    }

    fn consume(&mut self, count: usize) {
        self.unread.start += count;
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const KEY: &[u8] = b"the key of one VM";
    const SECRET: &[u8] = b"a tenant's secret";
    const HEAD_BYTES: usize = MAGIC.len() + size_of::<Salt>();
    const STORED_FRAME_BYTES: usize = WORD_BYTES + FRAME_BYTES + TAG_BYTES;

    fn write(memory: &[u8]) -> Vec<u8> {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut writer = Writer::new(file.reopen().unwrap(), KEY, memory.len() as u64).unwrap();
        writer.append(memory).unwrap();
        writer.finish().unwrap();
        fs::read(file).unwrap()
    }

    fn read(stored: &[u8], keys: &[&[u8]]) -> io::Result<Vec<u8>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, stored).unwrap();
        let mut memory = Vec::new();
        let keys: Vec<_> = keys.iter().map(|key| key.to_vec()).collect();
        Reader::open(file.path(), &keys)?.copy_to(&mut memory, u64::MAX)?;
        Ok(memory)
    }

    fn secrets(bytes: usize) -> Vec<u8> {
        SECRET.iter().copied().cycle().take(bytes).collect()
    }

    #[test]
    fn memory_comes_back_whole_and_is_not_readable_on_the_disk() {
        for bytes in [0, 1, FRAME_BYTES, FRAME_BYTES + 1] {
            assert_eq!(read(&write(&secrets(bytes)), &[KEY]).unwrap(), secrets(bytes));
        }
        let memory = [secrets(100), vec![0; 9 * FRAME_BYTES], secrets(100)].concat();
        let stored = write(&memory);
        assert!(stored.len() < 2 * STORED_FRAME_BYTES, "zeros take no space");
        assert!(!stored.windows(SECRET.len()).any(|window| window == SECRET));
        assert_eq!(read(&stored, &[b"an older key", KEY, b"a newer key"]).unwrap(), memory);
        assert!(read(&stored, &[b"another VM's key"]).is_err());
    }

    #[test]
    fn every_kind_of_damage_is_noticed() {
        let memory = secrets(2 * FRAME_BYTES + 9);
        let stored = write(&memory);
        let (head, frames) = stored.split_at(HEAD_BYTES);
        let frames: Vec<_> = frames.chunks(STORED_FRAME_BYTES).collect();
        let mut cases = vec![
            [head, frames[0], frames[1]].concat(),
            [head, frames[1], frames[0], frames[2]].concat(),
            [head, frames[0], frames[2]].concat(),
            [head, frames[0], &write(&memory)[HEAD_BYTES + STORED_FRAME_BYTES..]].concat(),
            stored[..stored.len() - 1].to_vec(),
            Vec::new(),
        ];
        for offset in [0, MAGIC.len(), HEAD_BYTES, HEAD_BYTES + 3, STORED_FRAME_BYTES + 99, stored.len() - 1] {
            let mut changed = stored.clone();
            changed[offset] ^= 0x80;
            cases.push(changed);
        }
        for case in cases {
            assert_eq!(read(&case, &[KEY]).unwrap_err().kind(), io::ErrorKind::InvalidData);
        }
    }

    #[test]
    fn a_vmm_cannot_write_without_end() {
        let mut writer = Writer::new(tempfile::tempfile().unwrap(), KEY, 1 << 20).unwrap();
        assert!(writer.append(io::repeat(1)).unwrap_err().to_string().contains("more than the VM's memory"));
    }
}
