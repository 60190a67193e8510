//! Finds the external programs that gpucloud runs, such as mmdebstrap and QEMU.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};

/// Searches `PATH`, and the directories of administrators' tools, which an ordinary user's `PATH` lacks.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let directories = env::split_paths(&path).chain(["/usr/sbin", "/sbin"].map(PathBuf::from));
    directories
        .filter(|directory| directory.is_absolute())
        .map(|directory| directory.join(name))
        .find(|path| path.is_file())
}

/// Like [`find_program`], but the error names the Debian package to install.
pub fn require_program(name: &str, package: &str) -> Result<PathBuf> {
    find_program(name).with_context(|| format!("{name} is not on the PATH; install it: sudo apt-get install {package}"))
}
