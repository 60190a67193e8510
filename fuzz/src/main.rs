//! Under cargo-fuzz, this program fuzzes the target that `GPUCLOUD_FUZZ` names. Otherwise the program gives that target
//! the files that its arguments name.
//!
//! `seeds/TARGET` has the first inputs and every finding, and the tests replay them all.

#![cfg_attr(fuzzing, no_main)]

mod bundle;
mod guest;
mod sysfs;
mod typed;

use std::sync::LazyLock;

/// A target panics if the product breaks a promise, and returns whether the product accepted the input as valid.
type Target = fn(&[u8]) -> bool;

const TARGETS: [(&str, Target); 9] = [
    ("agent", guest::agent),
    ("bundle", bundle::replay),
    ("csv", typed::csv),
    ("gpu-request", typed::gpu_request),
    ("image", guest::image),
    ("metadata", guest::metadata),
    ("sysfs", sysfs::diagnose_tree),
    ("token", typed::token),
    ("values", typed::values),
];

static CHOSEN: LazyLock<Target> = LazyLock::new(|| {
    let wanted = std::env::var("GPUCLOUD_FUZZ").unwrap_or_default();
    let found = TARGETS.into_iter().find(|(name, _)| *name == wanted);
    found.unwrap_or_else(|| panic!("set GPUCLOUD_FUZZ to one of {:?}", TARGETS.map(|(name, _)| name))).1
});

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    CHOSEN(input);
});

#[cfg(not(fuzzing))]
fn main() {
    for path in std::env::args().skip(1) {
        println!("{path}: {}", if CHOSEN(&std::fs::read(&path).unwrap()) { "valid" } else { "refused" });
    }
}

#[test]
fn each_seed_is_valid_or_refused_as_its_name_says() {
    for (name, target) in TARGETS {
        for entry in std::fs::read_dir(format!("{}/seeds/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap() {
            let path = entry.unwrap().path();
            let is_valid = !path.file_name().unwrap().to_string_lossy().starts_with("bad-");
            assert_eq!(target(&std::fs::read(&path).unwrap()), is_valid, "{}", path.display());
        }
    }
}
