//! Reaches a card's config space and BARs while no VM has it.
//!
//! The card is normally opened through sysfs, which resets nothing and maps memory with write combining. A kernel in
//! lockdown, as under Secure Boot, forbids that. The card is then opened through VFIO, which costs one more reset when
//! it is closed.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::vfio::{Groups, region_offset};
use crate::gpu::function_resets::ResetsDisabled;
use crate::sysfs::read_value;

const CONFIG_REGION: usize = 7;
const COMMAND: u64 = 4;
const MEMORY_SPACE: u8 = 2;
/// The flag, in a line of `resource`, that marks a memory BAR.
const IS_MEMORY: u64 = 0x200;

pub fn is_kernel_locked_down() -> bool {
    fs::read_to_string("/sys/kernel/security/lockdown").is_ok_and(|modes| !modes.contains("[none]"))
}

pub struct OpenCard {
    directory: PathBuf,
    /// The `config` file in sysfs, or the VFIO device.
    file: File,
    config_offset: u64,
    /// Present when the card was opened through VFIO.
    groups: Option<Groups>,
}

impl OpenCard {
    /// Opens the card, and makes it answer on its BARs.
    pub fn open(directory: &Path, has_bus_reset: bool) -> Result<Self> {
        let directory = directory.to_owned();
        let card = if is_kernel_locked_down() {
            let groups = Groups::open(std::slice::from_ref(&directory))?;
            let _suspension = ResetsDisabled::of(has_bus_reset.then_some(&directory));
            let file = groups.device(&directory)?;
            Self { config_offset: region_offset(&file, CONFIG_REGION)?, file, groups: Some(groups), directory }
        } else {
            let file = File::options().read(true).write(true).open(directory.join("config"))?;
            Self { directory, file, config_offset: 0, groups: None }
        };
        let command = card.read_config(COMMAND).context("cannot read its config space")? as u8;
        card.file.write_all_at(&[command | MEMORY_SPACE], card.config_offset + COMMAND)?;
        Ok(card)
    }

    /// Reads one word of the config space. Returns `None` beyond its end.
    pub fn read_config(&self, offset: u64) -> Option<u32> {
        let mut word = [0; 4];
        self.file.read_exact_at(&mut word, self.config_offset + offset).ok()?;
        Some(u32::from_le_bytes(word))
    }

    /// The size in bytes of each of its six BARs, with 0 for one that is not memory.
    pub fn bar_sizes(&self) -> Vec<usize> {
        let size = |line: &str| {
            let mut numbers = line.split(' ').map(|hex| u64::from_str_radix(hex.trim_start_matches("0x"), 16).ok());
            let start = numbers.next()??;
            let end = numbers.next()??;
            let flags = numbers.next()??;
            if flags & IS_MEMORY != 0 { Some((end - start + 1) as usize) } else { None }
        };
        let table = read_value(&self.directory, "resource").unwrap_or_default();
        table.lines().take(6).map(|line| size(line).unwrap_or(0)).collect()
    }

    pub fn map_registers(&self) -> io::Result<Mapping> {
        self.map(0, "resource0", self.bar_sizes().first().copied().unwrap_or(0))
    }

    /// Maps the start of a BAR, with write combining where the BAR allows it, which turns 16-byte writes into bursts.
    pub fn map_memory(&self, bar: usize, bytes: usize) -> io::Result<Mapping> {
        let combining = format!("resource{bar}_wc");
        let name = if self.directory.join(&combining).exists() { combining } else { format!("resource{bar}") };
        self.map(bar, &name, bytes)
    }

    fn map(&self, bar: usize, sysfs_name: &str, bytes: usize) -> io::Result<Mapping> {
        if self.groups.is_some() {
            return Mapping::new(&self.file, region_offset(&self.file, bar)?, bytes);
        }
        Mapping::new(&File::options().read(true).write(true).open(self.directory.join(sysfs_name))?, 0, bytes)
    }
}

/// A mapped BAR. It lasts until the worker exits.
pub struct Mapping {
    start: *mut u8,
    bytes: usize,
}

// SAFETY: it is device memory, which is only ever accessed with volatile reads and writes.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(file: &File, offset: u64, bytes: usize) -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let descriptor = file.as_raw_fd();
        // SAFETY: the kernel chooses the address, so no other mapping is touched.
        match unsafe { libc::mmap(std::ptr::null_mut(), bytes, access, libc::MAP_SHARED, descriptor, offset as i64) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self { start: start.cast(), bytes }),
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The address of `count` values at `offset`. It panics unless they are aligned and inside the BAR.
    pub fn address<T>(&self, offset: usize, count: usize) -> *mut T {
        assert!(offset.is_multiple_of(align_of::<T>()) && offset + count * size_of::<T>() <= self.bytes);
        self.start.wrapping_add(offset).cast()
    }

    pub fn read<T: From<u32> + Copy>(&self, offset: usize) -> T {
        // SAFETY: the address is aligned and inside the mapping, and any bits are a valid integer.
        unsafe { self.address::<T>(offset, 1).read_volatile() }
    }

    pub fn write<T>(&self, offset: usize, value: T) {
        // SAFETY: the address is aligned and inside the mapping.
        unsafe { self.address::<T>(offset, 1).write_volatile(value) }
    }
}
