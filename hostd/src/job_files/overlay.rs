//! Reads a VM's root disk, which is a qcow2 file over a raw image. QEMU's docs/interop/qcow2.rst has the format.
//!
//! The VM's last VMM could write the whole file, so nothing here trusts it, and no file name is taken from it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};

const OFFSET_BITS: u64 = 0x00ff_ffff_ffff_fe00;
const IS_COMPRESSED: u64 = 1 << 62;
const READS_AS_ZEROS: u64 = 1;
/// This feature only says that the reference counts are out of date, and a reader does not use those.
const IS_DIRTY: u64 = 1;

pub struct Overlay {
    disk: File,
    base: File,
    base_bytes: u64,
    cluster_bits: u64,
    first_table_offset: u64,
    pub size_bytes: u64,
}

fn read_number(file: &File, offset: u64) -> Result<u64> {
    let mut bytes = [0; 8];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(u64::from_be_bytes(bytes))
}

/// Reads zeros beyond `file_bytes`.
fn read_padded(file: &File, file_bytes: u64, offset: u64, buffer: &mut [u8]) -> Result<()> {
    let (stored, beyond) = buffer.split_at_mut(file_bytes.saturating_sub(offset).min(buffer.len() as u64) as usize);
    beyond.fill(0);
    Ok(file.read_exact_at(stored, offset)?)
}

impl Overlay {
    pub fn new(disk: File, base: File) -> Result<Self> {
        let cluster_bits = read_number(&disk, 16)? & 0xffff_ffff;
        let is_encrypted = read_number(&disk, 32)? >> 32 != 0;
        let has_other_features = read_number(&disk, 72)? & !IS_DIRTY != 0;
        ensure!(
            (9..=21).contains(&cluster_bits) && !is_encrypted && !has_other_features,
            "its disk's header is damaged"
        );
        Ok(Self {
            size_bytes: read_number(&disk, 24)?,
            first_table_offset: read_number(&disk, 40)? & OFFSET_BITS,
            base_bytes: base.metadata()?.len(),
            cluster_bits,
            disk,
            base,
        })
    }

    pub fn read(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        ensure!(
            offset.saturating_add(buffer.len() as u64) <= self.size_bytes,
            "its file system is larger than its disk"
        );
        let cluster_bytes = 1 << self.cluster_bits;
        while !buffer.is_empty() {
            let within = offset % cluster_bytes;
            let (part, rest) = buffer.split_at_mut(buffer.len().min((cluster_bytes - within) as usize));
            let entry = self.entry_of_cluster(offset >> self.cluster_bits)?;
            ensure!(entry & IS_COMPRESSED == 0, "its disk has compressed clusters");
            match entry & OFFSET_BITS {
                _ if entry & READS_AS_ZEROS != 0 => part.fill(0),
                0 => read_padded(&self.base, self.base_bytes, offset, part)?,
                stored_at => self.disk.read_exact_at(part, stored_at + within)?,
            }
            offset += part.len() as u64;
            buffer = rest;
        }
        Ok(())
    }

    /// Looks the cluster up in the two levels of tables. A cluster that was never written has the entry 0.
    fn entry_of_cluster(&self, cluster: u64) -> Result<u64> {
        let entries_per_table = 1 << (self.cluster_bits - 3);
        match read_number(&self.disk, self.first_table_offset + 8 * (cluster / entries_per_table))? & OFFSET_BITS {
            0 => Ok(0),
            table_offset => read_number(&self.disk, table_offset + 8 * (cluster % entries_per_table)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn it_reads_what_qemu_img_reads() {
        let directory = tempfile::tempdir().unwrap();
        let script = "seq 100000 >base; qemu-img create -q -f qcow2 -o cluster_size=4096 -F raw -b base disk 6M
            qemu-io -c 'write -P 7 5000 9000' -c 'write -z 64k 8k' -c 'write -P 9 5M 100' disk >/dev/null
            qemu-img convert -O raw disk expected";
        assert!(Command::new("sh").args(["-ec", script]).current_dir(&directory).status().unwrap().success());
        let open = |name| File::open(directory.path().join(name)).unwrap();
        let overlay = Overlay::new(open("disk"), open("base")).unwrap();
        let mut content = vec![1; 6 << 20];
        for (index, part) in content.chunks_mut(10_000).enumerate() {
            overlay.read(index as u64 * 10_000, part).unwrap();
        }
        assert!(content == std::fs::read(directory.path().join("expected")).unwrap());
        assert!(overlay.read(6 << 20, &mut [0]).is_err());
    }
}
