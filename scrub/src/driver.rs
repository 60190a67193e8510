//! CUDA's driver API, or HIP's, which has the same calls under other names.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::transmute_copy;
use std::ptr::null_mut;

use crate::Memory;

const RTLD_NOW: c_int = 2;
/// In both APIs.
const OUT_OF_MEMORY: c_int = 2;

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}

pub struct Driver {
    device_count: unsafe extern "C" fn(*mut c_int) -> c_int,
    device_get: unsafe extern "C" fn(*mut c_int, c_int) -> c_int,
    context_create: unsafe extern "C" fn(*mut *mut c_void, c_uint, c_int) -> c_int,
    memory_info: unsafe extern "C" fn(*mut usize, *mut usize) -> c_int,
    allocate: unsafe extern "C" fn(*mut u64, usize) -> c_int,
    fill: unsafe extern "C" fn(u64, u8, usize) -> c_int,
    read: unsafe extern "C" fn(*mut u8, u64, usize) -> c_int,
}

fn checked(doing: &str, code: c_int) -> Result<(), String> {
    if code == 0 { Ok(()) } else { Err(format!("the driver cannot {doing}: error {code}")) }
}

/// # Safety
/// `F` must be the type of a pointer to that function.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> Result<F, String> {
    // SAFETY: the handle is dlopen's, and the name is a C string.
    let address = unsafe { dlsym(library, name.as_ptr()) };
    // SAFETY: the caller vouches for the type.
    (!address.is_null())
        .then(|| unsafe { transmute_copy(&address) })
        .ok_or_else(|| format!("the driver lacks {name:?}"))
}

impl Driver {
    pub fn load(api: &str) -> Result<Self, String> {
        let files: &[&CStr] = match api {
            "cuda" => &[c"libcuda.so.1"],
            "hip" => &[c"libamdhip64.so.7", c"libamdhip64.so.6", c"libamdhip64.so.5"],
            _ => return Err("usage: scrub cuda | hip".to_owned()),
        };
        // SAFETY: the name is a C string.
        let open = |file: &&CStr| Some(unsafe { dlopen(file.as_ptr(), RTLD_NOW) }).filter(|it| !it.is_null());
        let library = files.iter().find_map(open).ok_or_else(|| format!("cannot load {:?}", files[0]))?;
        let name = |cuda, hip| if api == "cuda" { cuda } else { hip };
        // SAFETY: the types are those of cuda.h and hip_runtime_api.h, where a device's address has 64 bits.
        unsafe {
            let init: unsafe extern "C" fn(c_uint) -> c_int = function(library, name(c"cuInit", c"hipInit"))?;
            let driver = Self {
                device_count: function(library, name(c"cuDeviceGetCount", c"hipGetDeviceCount"))?,
                device_get: function(library, name(c"cuDeviceGet", c"hipDeviceGet"))?,
                context_create: function(library, name(c"cuCtxCreate_v2", c"hipCtxCreate"))?,
                memory_info: function(library, name(c"cuMemGetInfo_v2", c"hipMemGetInfo"))?,
                allocate: function(library, name(c"cuMemAlloc_v2", c"hipMalloc"))?,
                fill: function(library, name(c"cuMemsetD8_v2", c"hipMemsetD8"))?,
                read: function(library, name(c"cuMemcpyDtoH_v2", c"hipMemcpyDtoH"))?,
            };
            checked("start", init(0)).map(|()| driver)
        }
    }

    pub fn count(&self) -> Result<c_int, String> {
        let mut count = 0;
        // SAFETY: the pointer is to a value that outlives the call.
        checked("count its GPUs", unsafe { (self.device_count)(&mut count) }).map(|()| count)
    }

    /// Makes it the GPU of the calls that follow, and returns the size of its memory.
    pub fn select(&self, index: c_int) -> Result<usize, String> {
        let (mut device, mut context, mut free, mut total) = (0, null_mut(), 0, 0);
        // SAFETY: each pointer is to a value that outlives its call.
        unsafe {
            checked("find a GPU", (self.device_get)(&mut device, index))?;
            checked("open a GPU", (self.context_create)(&mut context, 0, device))?;
            checked("measure a GPU", (self.memory_info)(&mut free, &mut total)).map(|()| total)
        }
    }
}

impl Memory for Driver {
    fn allocate(&self, bytes: usize) -> Result<Option<u64>, String> {
        let mut address = 0;
        // SAFETY: the pointer is to a value that outlives the call.
        match unsafe { (self.allocate)(&mut address, bytes) } {
            OUT_OF_MEMORY => Ok(None),
            code => checked("allocate", code).map(|()| Some(address)),
        }
    }

    fn fill(&self, address: u64, value: u8, bytes: usize) -> Result<(), String> {
        // SAFETY: the range is one that `allocate` gave, and is not this process's memory.
        checked("write", unsafe { (self.fill)(address, value, bytes) })
    }

    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), String> {
        // SAFETY: the buffer has the length given, and the copy has ended when the call returns.
        checked("read", unsafe { (self.read)(into.as_mut_ptr(), address, into.len()) })
    }
}
