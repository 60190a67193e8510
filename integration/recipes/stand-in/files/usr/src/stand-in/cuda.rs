//! Calls the driver's library, for the tenants' programs in the tests.

use std::ffi::{CStr, c_char, c_int, c_void};

const RTLD_NOW: c_int = 2;

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}

/// Calls one of the library's functions, and returns its error number.
///
/// # Safety
/// The arguments must be those that the function takes, each as an integer, with zeros for any that it lacks.
pub unsafe fn call(file: &CStr, name: &CStr, arguments: [usize; 3]) -> c_int {
    // SAFETY: both names are C strings. On x86-64, integers and pointers are passed alike, and spare ones are ignored.
    unsafe {
        let address = dlsym(dlopen(file.as_ptr(), RTLD_NOW), name.as_ptr());
        assert!(!address.is_null(), "{file:?} lacks {name:?}");
        let function: unsafe extern "C" fn(usize, usize, usize) -> c_int = std::mem::transmute(address);
        function(arguments[0], arguments[1], arguments[2])
    }
}

pub fn pointer_to<T>(value: &mut T) -> usize {
    value as *mut T as usize
}
