//! Finds virtiofsd and builds its command line. Both the keeper and the share helper start it.

use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use gpucloud_images::find_program;

/// Debian 13 has it as a package, and Debian 12 as a part of QEMU.
const KNOWN_PATHS: [&str; 2] = ["/usr/libexec/virtiofsd", "/usr/lib/qemu/virtiofsd"];

/// Where it finds the directory, among mounts of its own. Its options could not carry a path with a comma.
pub const SOURCE: &CStr = c"/run";

pub fn find_virtiofsd() -> Result<PathBuf> {
    let found =
        find_program("virtiofsd").or_else(|| KNOWN_PATHS.map(PathBuf::from).into_iter().find(|path| path.is_file()));
    found.context("virtiofsd is missing; install it: sudo apt-get install virtiofsd")
}

/// It serves [`SOURCE`] on the socket that is its stdin, and sandboxes itself.
pub fn command() -> Result<Command> {
    let program = find_virtiofsd()?;
    let mut command = Command::new(&program);
    // QEMU's own would fill the VMM's log, and the other refuses the option.
    if program == Path::new(KNOWN_PATHS[1]) {
        command.args(["-o", "log_level=warn"]);
    }
    command.args(["--fd=0", "-o", &format!("source={}", SOURCE.to_string_lossy())]);
    Ok(command)
}
