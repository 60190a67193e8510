//! A tenant's program for the tests. It reaches all allocatable memory of every card through the driver's library.
//!
//! `sudo gpu-poke fill VALUE` leaves a 32-bit value there, in decimal or as `0x...`. It prints a line for each card.

mod cuda;

use std::ffi::{CStr, c_int};
use std::process::ExitCode;

use cuda::{call, pointer_to};

const NO_DEVICE: c_int = 100;

fn fill(value: u32) -> Result<(), String> {
    // SAFETY: cuInit takes only its flags.
    let is_cuda = unsafe { call(c"libcuda.so.1", c"cuInit", [0; 3]) } != NO_DEVICE;
    let file = if is_cuda { c"libcuda.so.1" } else { c"libamdhip64.so.5" };
    let run = |cuda: &CStr, hip: &CStr, arguments| {
        let name = if is_cuda { cuda } else { hip };
        // SAFETY: each use below gives the call's arguments, with pointers to values that outlive it.
        match unsafe { call(file, name, arguments) } {
            0 => Ok(()),
            code => Err(format!("{} failed with error {code}", name.to_string_lossy())),
        }
    };
    run(c"cuInit", c"hipInit", [0; 3])?;
    let mut count: c_int = 0;
    run(c"cuDeviceGetCount", c"hipGetDeviceCount", [pointer_to(&mut count), 0, 0])?;
    for device in 0..count as usize {
        let mut context = 0usize;
        let selection = if is_cuda { [pointer_to(&mut context), 0, device] } else { [device, 0, 0] };
        run(c"cuCtxCreate_v2", c"hipSetDevice", selection)?;
        let mut free = 0usize;
        let mut total = 0usize;
        run(c"cuMemGetInfo_v2", c"hipMemGetInfo", [pointer_to(&mut free), pointer_to(&mut total), 0])?;
        let mut block = 0usize;
        run(c"cuMemAlloc_v2", c"hipMalloc", [pointer_to(&mut block), free, 0])?;
        run(c"cuMemsetD32_v2", c"hipMemsetD32", [block, value as usize, free / size_of::<u32>()])?;
        println!("filled {} MiB", free >> 20);
    }
    Ok(())
}

fn parse_value(arguments: &[String]) -> Option<u32> {
    let [command, value] = arguments else { return None };
    if command != "fill" {
        return None;
    }
    match value.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => value.parse().ok(),
    }
}

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let value = parse_value(&arguments).ok_or_else(|| "usage: sudo gpu-poke fill VALUE".to_owned());
    match value.and_then(fill) {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            eprintln!("gpu-poke: {message}");
            ExitCode::FAILURE
        }
    }
}
