//! The calls of CUDA's that the scrub program makes, for one of the rig's cards. An address is an offset in its BAR.

#![allow(non_snake_case, clippy::missing_safety_doc)]

use std::ffi::c_int;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::SeqCst};

const CARD: &str = "/sys/bus/pci/devices/0000:01:00.0";
const BAR_BYTES: usize = 16 << 20;
const NO_DEVICE: c_int = 100;
const OUT_OF_MEMORY: c_int = 2;

static BAR: AtomicPtr<u8> = AtomicPtr::new(std::ptr::null_mut());
static TAKEN: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" {
    fn mmap(at: *mut u8, bytes: usize, access: c_int, flags: c_int, file: c_int, offset: i64) -> *mut u8;
}

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(_flags: u32) -> c_int {
    let open = |()| File::options().read(true).write(true).open(format!("{CARD}/resource0"));
    let Ok(bar) = fs::write(format!("{CARD}/enable"), "1").and_then(open) else { return NO_DEVICE };
    // SAFETY: the kernel chooses the address. The numbers mean reading and writing, and shared.
    BAR.store(unsafe { mmap(std::ptr::null_mut(), BAR_BYTES, 3, 1, bar.as_raw_fd(), 0) }, SeqCst);
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetCount(count: &mut c_int) -> c_int {
    *count = 1;
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGet(device: &mut c_int, index: c_int) -> c_int {
    *device = index;
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxCreate_v2(_context: &mut usize, _flags: u32, device: c_int) -> c_int {
    if device == 0 { 0 } else { NO_DEVICE }
}

/// Like a real driver, it has more than it hands out.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) -> c_int {
    (*free, *total) = (BAR_BYTES - TAKEN.load(SeqCst), BAR_BYTES + (1 << 20));
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAlloc_v2(address: &mut usize, bytes: usize) -> c_int {
    if TAKEN.load(SeqCst) + bytes > BAR_BYTES {
        return OUT_OF_MEMORY;
    }
    *address = TAKEN.fetch_add(bytes, SeqCst);
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemsetD8_v2(address: usize, value: u8, bytes: usize) -> c_int {
    // SAFETY: the caller gives a range that it has allocated.
    unsafe { BAR.load(SeqCst).add(address).write_bytes(value, bytes) };
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyDtoH_v2(into: *mut u8, address: usize, bytes: usize) -> c_int {
    // SAFETY: the caller gives a range that it has allocated, and a buffer as long.
    unsafe { into.copy_from_nonoverlapping(BAR.load(SeqCst).add(address), bytes) };
    0
}
