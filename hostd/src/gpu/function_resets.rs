//! Turns off a card's function resets while VFIO opens it.
//!
//! VFIO resets a function when it is opened and again when it is closed. Each reset costs seconds, and on some cards it
//! can hang the host. If the function has no reset of its own when it is opened, VFIO leaves it alone then, and resets
//! its whole bus once when the last function is closed. A bus reset is also the kind after which a data-centre card
//! clears its memory. So the host hides the function resets from each open, on cards whose bus reset works.

use std::fs;
use std::path::{Path, PathBuf};

use crate::sysfs::read_value;

/// The file in sysfs that lists a function's kinds of reset. Linux has it from 5.15 on.
pub const RESET_METHOD: &str = "reset_method";

/// Whether the function needs a reset of its vendor's own, as cards with the vendor-reset module do.
pub fn needs_vendor_reset(function: &Path) -> bool {
    read_value(function, RESET_METHOD).is_some_and(|methods| methods.contains("device_specific"))
}

/// Turns a function's resets off. A function without the file keeps its resets, which costs time but does no harm.
pub fn turn_off(function: &Path) {
    fs::write(function.join(RESET_METHOD), "\n").ok();
}

/// Puts back the list that `reset_method` once had. Not every function has the file.
///
/// The kernel makes its first list before it has found a card's audio function. That list names `bus`, which the kernel
/// refuses from then on, so it is asked to make the list again.
pub fn restore(function: &Path, methods: &str) {
    let file = function.join(RESET_METHOD);
    fs::write(&file, methods).or_else(|_| fs::write(&file, "default")).ok();
}

/// Keeps function resets off until it is dropped. A guest can then reset its card again, which a change of MIG mode
/// needs.
pub struct ResetsDisabled {
    previous_methods: Vec<(PathBuf, String)>,
}

impl ResetsDisabled {
    pub fn of<'a>(functions: impl IntoIterator<Item = &'a PathBuf>) -> Self {
        let mut previous_methods = Vec::new();
        for function in functions {
            previous_methods.extend(read_value(function, RESET_METHOD).map(|methods| (function.clone(), methods)));
            turn_off(function);
        }
        Self { previous_methods }
    }
}

impl Drop for ResetsDisabled {
    fn drop(&mut self) {
        for (function, methods) in &self.previous_methods {
            restore(function, methods);
        }
    }
}
