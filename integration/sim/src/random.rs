//! The simulation's only source of randomness, and the counters of what happened in a run.
//!
//! A seed replays a run only if every draw happens in the same order.

use std::collections::BTreeMap;
use std::ffi::{c_long, c_uint, c_void};
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

static STATE: AtomicU64 = AtomicU64::new(0);
/// Libraries draw from a separate state, so that their draws, as when logging is on, do not change the run.
static LIBRARIES_STATE: AtomicU64 = AtomicU64::new(0);
static COUNTERS: Mutex<BTreeMap<&str, u64>> = Mutex::new(BTreeMap::new());

/// Draws the next number by the SplitMix64 algorithm.
fn draw(state: &AtomicU64) -> u64 {
    let mixed = state.fetch_add(0x9e37_79b9_7f4a_7c15, Ordering::Relaxed);
    let mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}

pub fn seed(seed: u64) {
    STATE.store(draw(&AtomicU64::new(seed)), Ordering::Relaxed);
    LIBRARIES_STATE.store(next_u64(), Ordering::Relaxed);
}

pub fn next_u64() -> u64 {
    draw(&STATE)
}

pub fn below(bound: usize) -> usize {
    (next_u64() % bound as u64) as usize
}

pub fn one_in(count: usize) -> bool {
    below(count) == 0
}

/// Picks a random item. An empty list uses up a draw too.
pub fn pick<T>(items: &[T]) -> Option<&T> {
    items.get(below(items.len().max(1)))
}

/// Adds one to the counter `what`, which the run's summary prints.
pub fn count_event(what: &'static str) {
    *COUNTERS.lock().unwrap().entry(what).or_default() += 1;
}

pub fn format_counters() -> String {
    COUNTERS.lock().unwrap().iter().map(|(what, count)| format!("{what}={count}")).collect::<Vec<_>>().join(" ")
}

/// Replaces libc's `getrandom`, and thereby seeds the order of hash maps, tokio's `select!` and openraft's timeouts.
///
/// # Safety
///
/// `buffer` must have room for `length` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut c_void, length: usize, _flags: c_uint) -> isize {
    for offset in 0..length {
        // SAFETY: the caller promises that much room.
        unsafe { buffer.cast::<u8>().add(offset).write(draw(&LIBRARIES_STATE) as u8) };
    }
    length as isize
}

/// Replaces libc's `syscall`, because ring asks the kernel for its randomness through this function. Keys are then
/// seeded, and so are the lengths of signatures, which decide when the log is compacted. All other calls go to libc.
///
/// # Safety
///
/// The arguments must be valid for that system call. On x86-64 a variadic caller passes integers as a plain one does.
#[unsafe(no_mangle)]
unsafe extern "C" fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long {
    if number == libc::SYS_getrandom {
        // SAFETY: these are the buffer and the length of that call.
        return unsafe { getrandom(a as *mut c_void, b, 0) } as c_long;
    }
    // No lock may guard this pointer, since a lock waits through this very function.
    static LIBCS: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    if LIBCS.load(Ordering::Relaxed).is_null() {
        // SAFETY: the name is a C string.
        LIBCS.store(unsafe { libc::dlsym(libc::RTLD_NEXT, c"syscall".as_ptr()) }, Ordering::Relaxed);
    }
    // SAFETY: libc's `syscall` has this type, and the caller vouches for the arguments.
    unsafe {
        let original: unsafe extern "C" fn(c_long, ...) -> c_long = std::mem::transmute(LIBCS.load(Ordering::Relaxed));
        original(number, a, b, c, d, e, f)
    }
}
