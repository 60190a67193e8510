//! Checks the first bytes of an uploaded disk: its format, its size, and how it boots.
//!
//! The bytes are a tenant's, and are checked here before any other program reads them.

use gpucloud_api::images::bytes_to_mib;
use gpucloud_api::v1::manifest::Firmware;
use gpucloud_common::units::{GIB, format_mib};
use gpucloud_common::{Invalid, invalid};

use crate::data_dir::EXTERNAL_DATA_FILE;

pub const HEAD_BYTES: usize = 64 << 10;
const QCOW2_MAGIC: &[u8] = b"QFI\xfb";
const MAX_DISK_MIB: u32 = GIB * GIB;
const UNPACK: &str = "unpack it first";
const CONVERT: &str = "convert it with `qemu-img convert -O qcow2`";
/// Formats that are refused. Each row has a signature's offset, the signature, the format's name, and advice.
const OTHER_FORMATS: [(usize, &[u8], &str, &str); 12] = [
    (0, b"\xfd7zXZ", "compressed with xz", UNPACK),
    (0, b"\x1f\x8b", "compressed with gzip", UNPACK),
    (0, b"\x28\xb5\x2f\xfd", "compressed with zstd", UNPACK),
    (0, b"BZh", "compressed with bzip2", UNPACK),
    (0, b"PK\x03\x04", "a zip archive", UNPACK),
    (257, b"ustar", "a tar archive", UNPACK),
    (0, b"KDMV", "a VMDK", CONVERT),
    (0, b"# Disk DescriptorFile", "a VMDK", CONVERT),
    (0, b"vhdxfile", "a VHDX", CONVERT),
    (0, b"conectix", "a VHD", CONVERT),
    (64, b"\x7f\x10\xda\xbe", "a VDI", CONVERT),
    (0x8001, b"CD001", "an ISO", "use the distribution's cloud image"),
];

/// Returns the virtual size of a qcow2 file, or `None` for a raw disk. Any other file is refused.
pub fn qcow2_mib(head: &[u8]) -> Result<Option<u32>, Invalid> {
    if !head.starts_with(QCOW2_MAGIC) {
        let has = |offset: usize, signature| head.get(offset..).is_some_and(|rest| rest.starts_with(signature));
        if let Some((_, _, what, fix)) = OTHER_FORMATS.iter().find(|(offset, signature, ..)| has(*offset, signature)) {
            return Err(invalid!("the file is {what}, not a qcow2 or raw disk; {fix}"));
        }
        return firmware(head, u32::MAX).map(|_| None);
    }
    let header = head.first_chunk::<80>().ok_or_else(|| invalid!("the qcow2 file is cut short; download it again"))?;
    // The header has the version at byte 4, a backing file's offset at 8, the size at 24, the encryption method at 32,
    // and the incompatible features at 72.
    let number =
        |at: usize, bytes: usize| header[at..at + bytes].iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte));
    let version = number(4, 4);
    let mib = bytes_to_mib(number(24, 8));
    let fault = if !(2..=3).contains(&version) {
        format!("is of version {version}; {CONVERT}")
    } else if number(8, 8) != 0 {
        format!("has a backing file; {CONVERT}")
    } else if version == 3 && number(72, 8) & EXTERNAL_DATA_FILE != 0 {
        format!("has an external data file; {CONVERT}")
    } else if number(32, 4) != 0 {
        "is encrypted; upload a decrypted copy".to_owned()
    } else if !(1..=MAX_DISK_MIB).contains(&mib) {
        format!("must hold a disk of at most {}", format_mib(MAX_DISK_MIB))
    } else {
        return Ok(Some(mib));
    };
    Err(invalid!("the qcow2 file {fault}"))
}

/// Tells from a disk's first sector how the disk boots. A sector with code in it boots through a BIOS, and any other
/// through UEFI.
pub fn firmware(sector: &[u8], disk_mib: u32) -> Result<Firmware, Invalid> {
    let number = |at: usize| u64::from(u32::from_le_bytes([0, 1, 2, 3].map(|byte| sector[at + byte])));
    // Skip GPT's protective entry, which may claim the largest possible size.
    let partitions = || [454, 470, 486, 502].into_iter().filter(|at| number(at + 4) != u64::from(u32::MAX));
    match sector.get(510..512) {
        Some([0x55, 0xaa]) if partitions().any(|at| bytes_to_mib((number(at) + number(at + 4)) * 512) > disk_mib) => {
            Err(invalid!("the disk is cut short: a partition ends beyond it; download it again"))
        }
        Some([0x55, 0xaa]) if sector[..440].iter().any(|byte| *byte != 0) => Ok(Firmware::Bios),
        Some([0x55, 0xaa]) => Ok(Firmware::Uefi),
        _ => Err(invalid!("the file is not a bootable qcow2 or raw disk: it has no partition table")),
    }
}
