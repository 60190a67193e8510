//! Reaches the cards through CUDA's driver API or through HIP, which has most of the same calls under other names.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;

use crate::failure::{Failure, OUT_OF_MEMORY, check_call};
use crate::hiprtc::Compiler;
use crate::library::Library;
use crate::memory::{Block, CELL_BYTES, Memory, Pattern};

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");
/// Each version of HIP, newest first, with its compiler. Debian's HIP 5 has the compiler in its main library.
const HIP_LIBRARIES: [(&CStr, &CStr); 3] = [
    (c"libamdhip64.so.7", c"libhiprtc.so.7"),
    (c"libamdhip64.so.6", c"libhiprtc.so.6"),
    (c"libamdhip64.so.5", c"libhiprtc.so.5"),
];
const THREADS_PER_GROUP: usize = 256;
/// This is many times what the largest card runs at once, so that all of the card is busy until the end.
const MAX_GROUPS: usize = 16384;

/// A context, a module, a kernel or a stream.
type Handle = *mut c_void;
type Launch = unsafe extern "C" fn(
    kernel: Handle,
    groups_x: c_uint,
    groups_y: c_uint,
    groups_z: c_uint,
    threads_x: c_uint,
    threads_y: c_uint,
    threads_z: c_uint,
    shared_bytes: c_uint,
    stream: Handle,
    arguments: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> c_int;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Cuda,
    Hip,
}

/// The calls in which the two APIs differ.
enum Vendor {
    Cuda {
        retain_context: unsafe extern "C" fn(*mut Handle, c_int) -> c_int,
        set_context: unsafe extern "C" fn(Handle) -> c_int,
    },
    /// HIP has `hipCtxCreate` too, but that call does not select a device.
    Hip { set_device: unsafe extern "C" fn(c_int) -> c_int, compiler: Compiler },
}

pub struct Driver {
    vendor: Vendor,
    device_count: unsafe extern "C" fn(*mut c_int) -> c_int,
    device_get: unsafe extern "C" fn(*mut c_int, c_int) -> c_int,
    pci_bus_id: unsafe extern "C" fn(*mut c_char, c_int, c_int) -> c_int,
    memory_info: unsafe extern "C" fn(*mut usize, *mut usize) -> c_int,
    allocate: unsafe extern "C" fn(*mut u64, usize) -> c_int,
    free: unsafe extern "C" fn(u64) -> c_int,
    set_words: unsafe extern "C" fn(u64, c_uint, usize) -> c_int,
    read: unsafe extern "C" fn(*mut c_void, u64, usize) -> c_int,
    load_module: unsafe extern "C" fn(*mut Handle, *const u8) -> c_int,
    get_kernel: unsafe extern "C" fn(*mut Handle, Handle, *const c_char) -> c_int,
    launch: Launch,
    synchronize: unsafe extern "C" fn() -> c_int,
}

/// A card as the driver lists it.
pub struct Device {
    /// The PCI address in the guest, as sysfs writes it.
    pub address: String,
    handle: c_int,
}

pub fn open_libcuda() -> Result<Library, Failure> {
    Library::open(c"libcuda.so.1").ok_or_else(|| Failure::Driver("cannot load libcuda.so.1".into()))
}

fn open_cuda() -> Result<(Library, Vendor), Failure> {
    let library = open_libcuda()?;
    // SAFETY: the types are those of cuda.h.
    let vendor = unsafe {
        Vendor::Cuda {
            retain_context: library.function(c"cuDevicePrimaryCtxRetain")?,
            set_context: library.function(c"cuCtxSetCurrent")?,
        }
    };
    Ok((library, vendor))
}

fn open_hip() -> Result<(Library, Vendor), Failure> {
    for (runtime_file, compiler_file) in HIP_LIBRARIES {
        let Some(library) = Library::open(runtime_file) else { continue };
        let compiler = Compiler::load(Library::open(compiler_file).unwrap_or(library))?;
        // SAFETY: the type is that of hip_runtime_api.h.
        let set_device = unsafe { library.function(c"hipSetDevice")? };
        return Ok((library, Vendor::Hip { set_device, compiler }));
    }
    Err(Failure::Driver("cannot load libamdhip64.so in version 5, 6 or 7".into()))
}

impl Driver {
    pub fn load(api: Api) -> Result<Self, Failure> {
        let (library, vendor) = match api {
            Api::Cuda => open_cuda()?,
            Api::Hip => open_hip()?,
        };
        let name = |cuda, hip| if api == Api::Cuda { cuda } else { hip };
        // SAFETY: the types are those of cuda.h and hip_runtime_api.h, where a device's address has 64 bits.
        unsafe {
            let init: unsafe extern "C" fn(c_uint) -> c_int = library.function(name(c"cuInit", c"hipInit"))?;
            let driver = Self {
                vendor,
                device_count: library.function(name(c"cuDeviceGetCount", c"hipGetDeviceCount"))?,
                device_get: library.function(name(c"cuDeviceGet", c"hipDeviceGet"))?,
                pci_bus_id: library.function(name(c"cuDeviceGetPCIBusId", c"hipDeviceGetPCIBusId"))?,
                memory_info: library.function(name(c"cuMemGetInfo_v2", c"hipMemGetInfo"))?,
                allocate: library.function(name(c"cuMemAlloc_v2", c"hipMalloc"))?,
                free: library.function(name(c"cuMemFree_v2", c"hipFree"))?,
                set_words: library.function(name(c"cuMemsetD32_v2", c"hipMemsetD32"))?,
                read: library.function(name(c"cuMemcpyDtoH_v2", c"hipMemcpyDtoH"))?,
                load_module: library.function(name(c"cuModuleLoadData", c"hipModuleLoadData"))?,
                get_kernel: library.function(name(c"cuModuleGetFunction", c"hipModuleGetFunction"))?,
                launch: library.function(name(c"cuLaunchKernel", c"hipModuleLaunchKernel"))?,
                synchronize: library.function(name(c"cuCtxSynchronize", c"hipDeviceSynchronize"))?,
            };
            check_call("start", init(0))?;
            Ok(driver)
        }
    }

    /// Lists the cards in the order of their PCI addresses. CUDA's own order puts the fastest card first.
    pub fn devices(&self) -> Result<Vec<Device>, Failure> {
        let mut count = 0;
        // SAFETY: the pointer is to a value that outlives the call.
        check_call("count its GPUs", unsafe { (self.device_count)(&mut count) })?;
        let mut devices = (0..count).map(|index| self.device(index)).collect::<Result<Vec<_>, _>>()?;
        devices.sort_by(|left, right| left.address.cmp(&right.address));
        Ok(devices)
    }

    fn device(&self, index: c_int) -> Result<Device, Failure> {
        let mut handle = 0;
        let mut text = [0u8; 32];
        // SAFETY: both pointers are to values that outlive the calls, and the length given is the buffer's.
        unsafe {
            check_call("find a GPU", (self.device_get)(&mut handle, index))?;
            let code = (self.pci_bus_id)(text.as_mut_ptr().cast(), text.len() as c_int, handle);
            check_call("tell a GPU's address", code)?;
        }
        let address = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().to_lowercase();
        Ok(Device { address, handle })
    }

    /// Makes a context on the card for the calling thread, and loads the kernels into it.
    pub fn open(&self, device: &Device) -> Result<Context<'_>, Failure> {
        let code = match &self.vendor {
            Vendor::Cuda { retain_context, set_context } => {
                let mut context = null_mut();
                // SAFETY: the pointer is to a value that outlives the call, which gives a valid context.
                unsafe {
                    check_call("make a context", retain_context(&mut context, device.handle))?;
                    check_call("select a context", set_context(context))?;
                }
                PTX.as_bytes()
            }
            Vendor::Hip { set_device, compiler } => {
                // SAFETY: the call takes no pointers.
                check_call("select the card", unsafe { set_device(device.handle) })?;
                compiler.code_for(&device.address)?
            }
        };
        let mut module = null_mut();
        // SAFETY: the code is PTX that ends in a zero byte, or a whole code object, and is never freed.
        check_call("load the kernels", unsafe { (self.load_module)(&mut module, code.as_ptr()) })?;
        let find_kernel = |name: &CStr| {
            let mut kernel = null_mut();
            // SAFETY: the module was loaded above, and the name is a C string.
            check_call("find a kernel", unsafe { (self.get_kernel)(&mut kernel, module, name.as_ptr()) })?;
            Ok(kernel)
        };
        Ok(Context { driver: self, fill: find_kernel(c"gpucloud_fill")?, compare: find_kernel(c"gpucloud_compare")? })
    }
}

/// One card, ready for work. The drivers keep the current card for each thread, so a context must stay on its thread.
pub struct Context<'a> {
    driver: &'a Driver,
    fill: Handle,
    compare: Handle,
}

impl Context<'_> {
    /// Queues a kernel over a block. All arguments of both kernels have 64 bits.
    fn launch<const N: usize>(&self, kernel: Handle, block: Block, mut arguments: [u64; N]) -> Result<(), Failure> {
        let groups = (block.bytes / CELL_BYTES).div_ceil(THREADS_PER_GROUP).min(MAX_GROUPS) as c_uint;
        let threads = THREADS_PER_GROUP as c_uint;
        let mut pointers = arguments.each_mut().map(|argument| (argument as *mut u64).cast::<c_void>());
        // SAFETY: there is a pointer for each of the kernel's arguments, and the driver copies them before it returns.
        let code = unsafe {
            (self.driver.launch)(kernel, groups, 1, 1, threads, 1, 1, 0, null_mut(), pointers.as_mut_ptr(), null_mut())
        };
        check_call("start a kernel", code)
    }
}

impl Memory for Context<'_> {
    fn total_bytes(&self) -> Result<usize, Failure> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: both pointers are to values that outlive the call.
        check_call("measure the memory", unsafe { (self.driver.memory_info)(&mut free, &mut total) })?;
        Ok(total)
    }

    fn allocate(&self, bytes: usize) -> Result<Option<Block>, Failure> {
        let mut address = 0;
        // SAFETY: the pointer is to a value that outlives the call.
        match unsafe { (self.driver.allocate)(&mut address, bytes) } {
            OUT_OF_MEMORY => Ok(None),
            code => check_call("allocate memory", code).map(|()| Some(Block { address, bytes })),
        }
    }

    fn free(&self, block: Block) -> Result<(), Failure> {
        // SAFETY: the block came from `allocate`, and is not this process's memory.
        check_call("free memory", unsafe { (self.driver.free)(block.address) })
    }

    fn set_to_zero(&self, block: Block) -> Result<(), Failure> {
        // SAFETY: the block came from `allocate`, and is not this process's memory.
        check_call("set memory", unsafe { (self.driver.set_words)(block.address, 0, block.bytes / size_of::<u32>()) })
    }

    fn fill(&self, block: Block, pattern: Pattern) -> Result<(), Failure> {
        self.launch(self.fill, block, [block.address, block.bytes as u64, pattern.mask()])
    }

    fn compare(&self, block: Block, pattern: Pattern, counter: Block) -> Result<(), Failure> {
        self.launch(self.compare, block, [block.address, block.bytes as u64, pattern.mask(), counter.address])
    }

    fn wait(&self) -> Result<(), Failure> {
        // SAFETY: the call has no arguments.
        check_call("run a kernel", unsafe { (self.driver.synchronize)() })
    }

    fn read_counter(&self, counter: Block) -> Result<u64, Failure> {
        let mut count = 0u64;
        // SAFETY: the pointer is to as many bytes as are copied, and the copy has ended when the call returns.
        let code = unsafe { (self.driver.read)((&raw mut count).cast(), counter.address, size_of::<u64>()) };
        check_call("read a kernel's result", code)?;
        Ok(count)
    }
}
