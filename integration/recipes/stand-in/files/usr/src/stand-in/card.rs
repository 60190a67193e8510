//! Finds the stand-in cards, and reads and writes their registers. Each access takes about a millisecond.

use std::ffi::c_int;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

pub const NVIDIA: &str = "0x10de";
/// QEMU's display chip, which is an emulated GPU and also the rig's card. It has no registers, and its BAR 0 is memory.
const PLAIN_VENDOR: &str = "0x1234";
pub const PLAIN_MEMORY_MIB: u32 = 16;
/// The registers are in one page of BAR 0.
const REGISTERS_OFFSET: i64 = 0xF0_0000;
const PAGE_BYTES: usize = 4096;
const READY_DEADLINE: Duration = Duration::from_secs(60);
const READY_POLL: Duration = Duration::from_millis(100);

const READY: usize = 0x00;
pub const MEMORY_MIB: usize = 0x04;
pub const MIG: usize = 0x18;

const PROT_READ_WRITE: c_int = 3;
const MAP_SHARED: c_int = 1;
const MADV_DONTFORK: c_int = 10;

unsafe extern "C" {
    fn mmap(address: *mut u8, bytes: usize, access: c_int, flags: c_int, file: c_int, offset: i64) -> *mut u8;
    fn madvise(address: *mut u8, bytes: usize, advice: c_int) -> c_int;
    fn munmap(address: *mut u8, bytes: usize) -> c_int;
}

pub fn device_path(address: &str) -> PathBuf {
    Path::new("/sys/bus/pci/devices").join(address)
}

pub fn is_plain(address: &str) -> bool {
    fs::read_to_string(device_path(address).join("vendor")).is_ok_and(|vendor| vendor.trim() == PLAIN_VENDOR)
}

/// Returns the card's UUID as nvidia-smi writes it. It is new at each load of the module, as if the card were another.
pub fn uuid(address: &str) -> Option<String> {
    Some(format!("GPU-{}", fs::read_to_string(format!("/run/stand-in/uuid-{address}")).ok()?.trim()))
}

/// Lists the addresses of a vendor's cards, in order. Plain cards count as NVIDIA's.
pub fn addresses(vendor: &str) -> Vec<String> {
    let mut found = Vec::new();
    for entry in fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten() {
        let attribute = |name| fs::read_to_string(entry.path().join(name)).unwrap_or_default();
        let class = attribute("class");
        let is_vendors = attribute("vendor").trim().replace(PLAIN_VENDOR, NVIDIA) == vendor;
        if (class.starts_with("0x03") || class.starts_with("0x12")) && is_vendors {
            found.push(entry.file_name().to_string_lossy().into_owned());
        }
    }
    found.sort();
    found
}

/// nvidia-smi lists a card's MIG instances in this file, one profile a line.
pub fn instances_file(address: &str) -> PathBuf {
    PathBuf::from(format!("/run/stand-in/mig-{address}"))
}

pub fn instance_uuid(address: &str, instance: usize) -> String {
    format!("MIG-{address}-{instance}")
}

/// A mapped part of a card's BAR 0.
pub struct Mapping {
    pub base: usize,
    bytes: usize,
}

impl Mapping {
    pub fn new(address: &str, offset: i64, bytes: usize) -> io::Result<Self> {
        let device = device_path(address);
        if fs::read_to_string(device.join("enable"))?.trim() == "0" {
            fs::write(device.join("enable"), "1")?;
        }
        let bar = File::options().read(true).write(true).open(device.join("resource0"))?;
        // SAFETY: the kernel chooses the address, so no other mapping is touched.
        let base = unsafe { mmap(ptr::null_mut(), bytes, PROT_READ_WRITE, MAP_SHARED, bar.as_raw_fd(), offset) };
        if base as isize == -1 {
            return Err(io::Error::last_os_error());
        }
        // Like the real driver's mappings, this one is not inherited by a fork.
        // SAFETY: the range is the one that was just mapped.
        unsafe { madvise(base, bytes, MADV_DONTFORK) };
        Ok(Self { base: base as usize, bytes })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range was mapped by `new`, and nothing refers to it any longer.
        unsafe { munmap(self.base as *mut u8, self.bytes) };
    }
}

/// The mapped registers of one card.
pub struct Registers(Mapping);

impl Registers {
    /// Waits while the card is busy after a reset.
    pub fn open(address: &str) -> io::Result<Self> {
        if is_plain(address) {
            return Err(io::Error::other("the card has no registers"));
        }
        let registers = Self(Mapping::new(address, REGISTERS_OFFSET, PAGE_BYTES)?);
        let waiting_since = Instant::now();
        while registers.read(READY) == 0 {
            if waiting_since.elapsed() > READY_DEADLINE {
                return Err(io::Error::other("the card stays busy"));
            }
            thread::sleep(READY_POLL);
        }
        Ok(registers)
    }

    pub fn read(&self, register: usize) -> u32 {
        // SAFETY: every register is aligned, and lies in the mapped page.
        unsafe { ((self.0.base + register) as *const u32).read_volatile() }
    }

    pub fn write(&self, register: usize, value: u32) {
        // SAFETY: every register is aligned, and lies in the mapped page.
        unsafe { ((self.0.base + register) as *mut u32).write_volatile(value) }
    }
}
