//! Compiles the stand-in driver, so that a test can copy it into a guest of the base image.

use std::env;
use std::path::Path;
use std::process::Command;

const SOURCES: &str = "recipes/stand-in/files/usr/src/stand-in";

fn main() {
    println!("cargo::rerun-if-changed={SOURCES}");
    for (source, kind, output) in [
        ("library.rs", "cdylib", "libcuda.so.1"),
        ("nvidia_smi.rs", "bin", "nvidia-smi"),
        ("gpu_sum.rs", "bin", "gpu-sum"),
    ] {
        let mut rustc = Command::new(env::var("RUSTC").expect("cargo names rustc"));
        rustc.args([
            "--edition=2024",
            "-O",
            "-Cpanic=abort",
            "-Cstrip=symbols",
            "--cap-lints=allow",
            "--crate-type",
            kind,
        ]);
        rustc
            .arg(Path::new(SOURCES).join(source))
            .arg("-o")
            .arg(Path::new(&env::var("OUT_DIR").expect("cargo names it")).join(output));
        assert!(rustc.status().expect("rustc runs").success(), "cannot compile {source}");
    }
}
