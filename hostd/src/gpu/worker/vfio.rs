//! The few VFIO calls that the host makes itself, to reset and to open cards.
//!
//! They are written here because the VFIO libraries open a device just to check it, and each open resets the card.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::name_of;
use crate::sysfs::link_name;

/// The numbers of linux/vfio.h: `_IO(';', 100 + n)`.
const fn request(number: u8) -> libc::Ioctl {
    ((b';' as libc::Ioctl) << 8) | (100 + number as libc::Ioctl)
}
const SET_IOMMU: libc::Ioctl = request(2);
const GROUP_SET_CONTAINER: libc::Ioctl = request(4);
const GROUP_GET_DEVICE_FD: libc::Ioctl = request(6);
const DEVICE_GET_REGION_INFO: libc::Ioctl = request(8);
pub const DEVICE_RESET: libc::Ioctl = request(11);
const DEVICE_GET_PCI_HOT_RESET_INFO: libc::Ioctl = request(12);
pub const DEVICE_PCI_HOT_RESET: libc::Ioctl = request(13);
const TYPE1_V2_IOMMU: usize = 3;

/// A VMM that has just been killed holds its groups until its own closing reset is over.
const BUSY_TIMEOUT: Duration = Duration::from_secs(75);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The kernel refuses a group that is not viable, or whose interrupts cannot be isolated.
const REFUSED: &str = "VFIO refuses the card; run `gpucloudd doctor`";

/// Where one of a device's regions starts in its descriptor. Regions 0 to 5 are the BARs, and 7 is the config space.
pub fn region_offset(device: &File, region: usize) -> io::Result<u64> {
    // Four 32-bit words (size, flags, index, unused), then the region's size and its offset.
    let mut info = [32, region as u64, 0, 0];
    // SAFETY: this request writes at most the number of bytes that the first word gives.
    unsafe { ioctl(device, DEVICE_GET_REGION_INFO, info.as_mut_ptr() as usize) }?;
    Ok(info[3])
}

pub fn function_reset(device: &File) -> io::Result<()> {
    // SAFETY: this request takes no argument.
    unsafe { ioctl(device, DEVICE_RESET, 0) }.map(drop)
}

fn open_when_free(name: &str) -> Result<File> {
    let path = Path::new("/dev/vfio").join(name);
    let deadline = Instant::now() + BUSY_TIMEOUT;
    loop {
        match File::options().read(true).write(true).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                ensure!(
                    Instant::now() < deadline,
                    "another program has {} open; stop that program, and run `gcloudctl gpu release`",
                    path.display()
                );
                sleep(POLL_INTERVAL);
            }
            opened => return opened.with_context(|| format!("cannot open {}", path.display())),
        }
    }
}

fn group_of(device: &Path) -> Result<u32> {
    let group = link_name(device, "iommu_group").and_then(|group| group.parse().ok());
    group.with_context(|| format!("{} is gone, or has no IOMMU group", name_of(device)))
}

/// # Safety
/// `argument` must be what `request` takes: a number, or the address of a live value of the right layout.
unsafe fn ioctl(file: &File, request: libc::Ioctl, argument: usize) -> io::Result<i32> {
    // SAFETY: the descriptor is open, and the caller vouches for the argument.
    match unsafe { libc::ioctl(file.as_raw_fd(), request, argument) } {
        -1 => Err(io::Error::last_os_error()),
        answer => Ok(answer),
    }
}

/// The open IOMMU groups of some devices. Opening a group resets nothing, but opening or closing a device does.
pub struct Groups {
    by_id: BTreeMap<u32, File>,
    _container: File,
}

impl Groups {
    /// Opens the groups of `devices`, and waits for any program that still has one of them open.
    pub fn open(devices: &[PathBuf]) -> Result<Self> {
        let container = open_when_free("vfio")?;
        let descriptor = container.as_raw_fd();
        let mut by_id = BTreeMap::new();
        for id in devices.iter().map(|device| group_of(device)).collect::<Result<BTreeSet<_>>>()? {
            let group = open_when_free(&id.to_string())?;
            // SAFETY: this request reads one int.
            unsafe { ioctl(&group, GROUP_SET_CONTAINER, &raw const descriptor as usize) }.context(REFUSED)?;
            by_id.insert(id, group);
        }
        // SAFETY: this request takes a number.
        unsafe { ioctl(&container, SET_IOMMU, TYPE1_V2_IOMMU) }.context(REFUSED)?;
        Ok(Self { by_id, _container: container })
    }

    /// Opens one device of these groups.
    pub fn device(&self, path: &Path) -> Result<File> {
        let group = self.by_id.get(&group_of(path)?).context("a device is outside its unit")?;
        let name = CString::new(path.file_name().unwrap_or_default().as_bytes())?;
        // SAFETY: this request reads a C string, and returns a new descriptor that nothing else owns.
        Ok(unsafe { File::from_raw_fd(ioctl(group, GROUP_GET_DEVICE_FD, name.as_ptr() as usize)?) })
    }

    /// Resets everything on the device's bus. It fails if that would touch a group that is not one of these.
    ///
    /// Both ioctls take three words (size, flags, count), followed by an array.
    pub fn bus_reset(&self, device: &File) -> Result<()> {
        const MAX_AFFECTED: usize = 256;
        // Each affected device is two words: its group, then its address.
        let mut info = vec![0_u32; 3 + 2 * MAX_AFFECTED];
        info[0] = size_of_val(info.as_slice()) as u32;
        // SAFETY: this request writes at most the number of bytes that the first word gives.
        unsafe { ioctl(device, DEVICE_GET_PCI_HOT_RESET_INFO, info.as_mut_ptr() as usize) }?;
        let mut needed = BTreeMap::new();
        for id in info[3..].iter().step_by(2).take(info[2] as usize) {
            let Some(group) = self.by_id.get(id) else {
                bail!("a bus reset would also reset IOMMU group {id}; try another slot")
            };
            needed.insert(id, group.as_raw_fd() as u32);
        }
        let mut call = vec![4 * (3 + needed.len() as u32), 0, needed.len() as u32];
        call.extend(needed.values());
        // SAFETY: this request reads the header and as many descriptors as that counts.
        unsafe { ioctl(device, DEVICE_PCI_HOT_RESET, call.as_ptr() as usize) }?;
        Ok(())
    }
}
