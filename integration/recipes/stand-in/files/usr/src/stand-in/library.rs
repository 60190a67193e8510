//! A stand-in for libcuda and for HIP with its compiler, which drives the tests' stand-in cards.
//!
//! A stand-in card has a real card's PCI ids and BAR sizes. A few registers in its BAR 0 fill a range of its memory
//! with a value, or compare a range with one. This library cannot run a kernel, so it acts out the scrub program's
//! two kernels with those commands.
//!
//! It also drives QEMU's plain display chip, whose memory it reads and writes directly. Tests of suspending use that.
//!
//! It is as awkward as the real libraries. It lists cards in another order than the PCI bus does, and keeps the
//! current card for each thread. It answers 802 until Fabric Manager runs. It does not start in a VM that a real
//! driver could not work in, as `requirements.rs` describes.

#![allow(non_snake_case, clippy::missing_safety_doc)]

mod calls;
mod card;
mod checkpoint;
mod devices;
mod memory;
mod requirements;

use std::ffi::{CStr, c_char, c_int};

use calls::{CODE_OBJECT_HEADER, Kernel, Module, Outcome};
use devices::Api;

/// Exports a call under each of its names. The caller must keep to the rules of the real call.
macro_rules! export {
    ($($name:ident),+ = $parameters:tt $body:block) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name $parameters -> c_int {
            let outcome: Outcome = $body;
            outcome.err().unwrap_or(0)
        }
    )+};
}

export!(cuInit = (_flags: u32) { devices::start(Api::Cuda) });
export!(hipInit = (_flags: u32) { devices::start(Api::Hip) });
export!(cuDeviceGetCount, hipGetDeviceCount = (count: &mut c_int) { calls::device_count(count) });
export!(cuDeviceGet, hipDeviceGet = (device: &mut c_int, index: c_int) { calls::device_get(device, index) });
export!(cuDeviceGetPCIBusId, hipDeviceGetPCIBusId = (text: *mut u8, length: c_int, device: c_int) {
    // SAFETY: the caller gives a buffer of that length.
    unsafe { calls::pci_bus_id(text, length, device) }
});

// A context is its card's index plus one, so that it is never null.
export!(cuDevicePrimaryCtxRetain = (context: &mut usize, device: c_int) { make_context(context, device) });
export!(cuCtxSetCurrent = (context: usize) { devices::select(context.wrapping_sub(1)) });
export!(cuCtxCreate_v2 = (context: &mut usize, _flags: u32, device: c_int) {
    make_context(context, device).and_then(|()| devices::select(device as usize))
});
// Like the real call, this one selects no card.
export!(hipCtxCreate = (context: &mut usize, _flags: u32, device: c_int) { make_context(context, device) });
export!(hipSetDevice = (device: c_int) { devices::select(device as usize) });

fn make_context(context: &mut usize, device: c_int) -> Outcome {
    devices::get(device as usize)?;
    *context = device as usize + 1;
    Ok(())
}

export!(cuMemGetInfo_v2, hipMemGetInfo = (free: &mut u64, total: &mut u64) { calls::memory_info(free, total) });
export!(cuMemAlloc_v2, hipMalloc = (pointer: &mut u64, bytes: usize) { calls::allocate(pointer, bytes) });
export!(cuMemFree_v2, hipFree = (pointer: u64) { calls::free(pointer) });
export!(cuMemsetD8_v2, hipMemsetD8 = (pointer: u64, value: u8, count: usize) {
    calls::set_bytes(pointer, value, count)
});
export!(cuMemsetD32_v2, hipMemsetD32 = (pointer: u64, value: u32, count: usize) {
    calls::set_words(pointer, value, count)
});
export!(cuMemcpyDtoH_v2, hipMemcpyDtoH = (into: *mut u8, pointer: u64, bytes: usize) {
    // SAFETY: the caller gives a buffer of that length.
    unsafe { calls::read(into, pointer, bytes) }
});

export!(cuMemcpyHtoD_v2 = (pointer: u64, from: *const u8, bytes: usize) {
    // SAFETY: the caller gives a buffer of that length.
    unsafe { calls::write(pointer, from, bytes) }
});

export!(cuCheckpointProcessGetState = (pid: c_int, state: &mut c_int) {
    checkpoint::send(pid, "state").map(|answer| *state = answer)
});
export!(cuCheckpointProcessLock = (pid: c_int, arguments: &[u64; 8]) { checkpoint::call(pid, "lock", arguments, 1) });
export!(cuCheckpointProcessCheckpoint = (pid: c_int, arguments: &[u64; 8]) {
    checkpoint::call(pid, "checkpoint", arguments, 0)
});
export!(cuCheckpointProcessRestore = (pid: c_int, arguments: &[u64; 8]) {
    // SAFETY: the caller gives the pairs that the arguments point to.
    unsafe { checkpoint::call_restore(pid, arguments) }
});
export!(cuCheckpointProcessUnlock = (pid: c_int, arguments: &[u64; 8]) {
    checkpoint::call(pid, "unlock", arguments, 0)
});

export!(cuModuleLoadData, hipModuleLoadData = (module: &mut *const Module, image: *const c_char) {
    // SAFETY: the caller gives PTX, or a code object from this library.
    unsafe { calls::load_module(module, image) }
});
export!(cuModuleGetFunction, hipModuleGetFunction = (kernel: &mut *const Kernel, module: &Module, name: *const c_char) {
    // SAFETY: the caller gives a C string.
    unsafe { calls::get_kernel(kernel, module, name) }
});
export!(cuLaunchKernel, hipModuleLaunchKernel = (
    kernel: &Kernel,
    groups_x: u32,
    groups_y: u32,
    groups_z: u32,
    threads_x: u32,
    threads_y: u32,
    threads_z: u32,
    _shared_bytes: u32,
    _stream: usize,
    arguments: *const &u64,
    _extra: usize,
) {
    // SAFETY: the caller gives the kernel's arguments.
    unsafe { calls::launch(kernel, [groups_x, groups_y, groups_z, threads_x, threads_y, threads_z], arguments) }
});
export!(cuCtxSynchronize, hipDeviceSynchronize = () { calls::synchronize() });

/// What the stand-in hiprtc makes of a source.
pub struct Program {
    code: String,
}

export!(hiprtcCreateProgram = (
    program: &mut *const Program,
    source: *const c_char,
    _name: usize,
    _header_count: c_int,
    _headers: usize,
    _header_names: usize,
) {
    // SAFETY: the caller gives a C string.
    let source = unsafe { CStr::from_ptr(source) }.to_string_lossy();
    *program = Box::leak(Box::new(Program { code: format!("{CODE_OBJECT_HEADER}{source}\0") }));
    Ok(())
});
export!(hiprtcCompileProgram = (_program: &Program, _option_count: c_int, _options: usize) {
    devices::current().map(drop)
});
export!(hiprtcGetCodeSize = (program: &Program, size: &mut usize) {
    *size = program.code.len();
    Ok(())
});
export!(hiprtcGetCode = (program: &Program, code: *mut u8) {
    // SAFETY: the caller gives a buffer of the size that it was told.
    unsafe { code.copy_from_nonoverlapping(program.code.as_ptr(), program.code.len()) };
    Ok(())
});
export!(hiprtcGetProgramLogSize = (_program: &Program, size: &mut usize) {
    *size = 0;
    Ok(())
});
export!(hiprtcGetProgramLog = (_program: &Program, _log: *mut u8) { Ok(()) });
