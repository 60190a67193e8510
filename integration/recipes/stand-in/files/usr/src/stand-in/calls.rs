//! The calls that CUDA and HIP have in common. `library.rs` exports each under both of its names.

use std::ffi::{CStr, c_char, c_int};
use std::sync::MutexGuard;

use crate::devices;
use crate::memory::Memory;

pub type Outcome = Result<(), c_int>;

pub const INVALID_VALUE: c_int = 1;
const OUT_OF_MEMORY: c_int = 2;
const INVALID_IMAGE: c_int = 200;
const INVALID_HANDLE: c_int = 400;
const NOT_FOUND: c_int = 500;
const ILLEGAL_ADDRESS: c_int = 700;

/// A device pointer has the card's number above this many bits of offset.
const OFFSET_BITS: u32 = 44;
/// The card fills a range with one value, so this stands for the real kernels' address-dependent mark.
const MARK: u32 = 0xa5a5_a5a5;
const CELL_BYTES: u64 = 16;
/// The stand-in hiprtc puts this before the source, and calls the result a code object.
pub const CODE_OBJECT_HEADER: &str = "compiled by the stand-in hiprtc\n";

pub struct Module {
    device: usize,
    text: String,
}

pub struct Kernel {
    device: usize,
    compares: bool,
}

fn lock_memory(device: usize) -> Result<MutexGuard<'static, Memory>, c_int> {
    Ok(devices::get(device)?.memory.lock().expect("a panic ends the process"))
}

/// Returns the offset of a range, which must be allocated on this card.
fn offset_on(device: usize, memory: &Memory, pointer: u64, bytes: u64) -> Result<u64, c_int> {
    let offset = pointer & ((1 << OFFSET_BITS) - 1);
    let is_valid = pointer >> OFFSET_BITS == device as u64 + 1 && memory.is_allocated(offset, bytes);
    if is_valid { Ok(offset) } else { Err(ILLEGAL_ADDRESS) }
}

/// Finds a range on the calling thread's card.
fn locate(pointer: u64, bytes: usize) -> Result<(MutexGuard<'static, Memory>, u64), c_int> {
    let device = devices::current()?;
    let memory = lock_memory(device)?;
    let offset = offset_on(device, &memory, pointer, bytes as u64)?;
    Ok((memory, offset))
}

pub fn device_count(count: &mut c_int) -> Outcome {
    *count = devices::all()?.len() as c_int;
    Ok(())
}

pub fn device_get(device: &mut c_int, index: c_int) -> Outcome {
    devices::get(index as usize)?;
    *device = index;
    Ok(())
}

/// CUDA writes the address in capitals.
pub unsafe fn pci_bus_id(text: *mut u8, length: c_int, device: c_int) -> Outcome {
    let address = devices::get(device as usize)?.address.to_uppercase() + "\0";
    if address.len() > length as usize {
        return Err(INVALID_VALUE);
    }
    // SAFETY: the caller gives a buffer of that length.
    unsafe { text.copy_from_nonoverlapping(address.as_ptr(), address.len()) };
    Ok(())
}

pub fn memory_info(free: &mut u64, total: &mut u64) -> Outcome {
    let memory = lock_memory(devices::current()?)?;
    *free = memory.free_bytes();
    *total = memory.total_bytes;
    Ok(())
}

pub fn allocate(pointer: &mut u64, bytes: usize) -> Outcome {
    let device = devices::current()?;
    let offset = lock_memory(device)?.allocate(bytes as u64).ok_or(OUT_OF_MEMORY)?;
    *pointer = ((device as u64 + 1) << OFFSET_BITS) | offset;
    Ok(())
}

pub fn free(pointer: u64) -> Outcome {
    let (mut memory, offset) = locate(pointer, 1)?;
    if memory.free(offset) { Ok(()) } else { Err(INVALID_VALUE) }
}

pub fn set_words(pointer: u64, value: u32, count: usize) -> Outcome {
    let bytes = count * size_of::<u32>();
    let (mut memory, offset) = locate(pointer, bytes)?;
    memory.fill(offset, bytes as u64, value);
    Ok(())
}

/// The card fills whole words only.
pub fn set_bytes(pointer: u64, value: u8, count: usize) -> Outcome {
    set_words(pointer, u32::from_le_bytes([value; 4]), count / size_of::<u32>())
}

pub unsafe fn read(into: *mut u8, pointer: u64, bytes: usize) -> Outcome {
    let (mut memory, offset) = locate(pointer, bytes)?;
    // SAFETY: the caller gives a buffer of that length.
    memory.read(offset, unsafe { std::slice::from_raw_parts_mut(into, bytes) });
    Ok(())
}

/// Only a plain card takes bytes from the process.
pub unsafe fn write(pointer: u64, from: *const u8, bytes: usize) -> Outcome {
    let (mut memory, offset) = locate(pointer, bytes)?;
    let range = memory.plain_bytes(offset, bytes as u64).ok_or(devices::NOT_SUPPORTED)?;
    // SAFETY: the caller gives a buffer of that length.
    range.copy_from_slice(unsafe { std::slice::from_raw_parts(from, bytes) });
    Ok(())
}

/// A module needs some of the card's memory, so it cannot be loaded once all of that is taken.
pub unsafe fn load_module(module: &mut *const Module, image: *const c_char) -> Outcome {
    let device = devices::current()?;
    if lock_memory(device)?.free_bytes() == 0 {
        return Err(OUT_OF_MEMORY);
    }
    // SAFETY: PTX and the stand-in's code objects are C strings.
    let text = unsafe { CStr::from_ptr(image) }.to_string_lossy().into_owned();
    if !text.contains(".target sm_") && !text.starts_with(CODE_OBJECT_HEADER) {
        return Err(INVALID_IMAGE);
    }
    *module = Box::leak(Box::new(Module { device, text }));
    Ok(())
}

pub unsafe fn get_kernel(kernel: &mut *const Kernel, module: &Module, name: *const c_char) -> Outcome {
    // SAFETY: the caller gives a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let declarations = [format!(".entry {name}("), format!("extern \"C\" __global__ void {name}(")];
    if !declarations.iter().any(|declaration| module.text.contains(declaration)) {
        return Err(NOT_FOUND);
    }
    let compares = match &*name {
        "gpucloud_fill" => false,
        "gpucloud_compare" => true,
        _ => return Err(NOT_FOUND),
    };
    *kernel = Box::leak(Box::new(Kernel { device: module.device, compares }));
    Ok(())
}

/// Acts out one of the scrub program's kernels. Their arguments are a start, a length, a mask and a counter.
pub unsafe fn launch(kernel: &Kernel, shape: [u32; 6], arguments: *const &u64) -> Outcome {
    if kernel.device != devices::current()? {
        return Err(INVALID_HANDLE);
    }
    if shape.contains(&0) {
        return Err(INVALID_VALUE);
    }
    // SAFETY: the caller gives a pointer to each argument that the kernel has.
    let argument = |index| unsafe { **arguments.add(index) };
    let bytes = argument(1);
    let value = MARK & argument(2) as u32;
    let (mut memory, offset) = locate(argument(0), bytes as usize)?;
    if !kernel.compares {
        memory.fill(offset, bytes, value);
        return Ok(());
    }
    let counter = offset_on(kernel.device, &memory, argument(3), size_of::<u64>() as u64)?;
    if !memory.holds(offset, bytes, value) {
        // The card does not say how many cells differ, so all of them count.
        memory.add_to_counter(counter, bytes / CELL_BYTES);
    }
    Ok(())
}

/// Each command has ended when its register write returns, so there is nothing to wait for.
pub fn synchronize() -> Outcome {
    devices::current().map(drop)
}
