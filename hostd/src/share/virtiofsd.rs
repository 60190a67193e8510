//! Finds virtiofsd and builds its command line. Both the keeper and the share helper start it.

use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use gpucloud_images::find_program;

/// Debian 13 has virtiofsd as a package, and Debian 12 has it as a part of QEMU. Neither is on the PATH.
const KNOWN_PATHS: [&str; 2] = ["/usr/libexec/virtiofsd", "/usr/lib/qemu/virtiofsd"];

/// The shared directory is mounted here, in virtiofsd's own mount namespace. A fixed path is used because virtiofsd's
/// options cannot carry a path with a comma.
pub const SOURCE: &CStr = c"/run";

pub fn find_virtiofsd() -> Result<PathBuf> {
    let found =
        find_program("virtiofsd").or_else(|| KNOWN_PATHS.map(PathBuf::from).into_iter().find(|path| path.is_file()));
    found.context("virtiofsd is missing; install it: sudo apt-get install virtiofsd")
}

/// Whether virtiofsd can save its open files with a VM, which it can from version 1.11.
pub fn can_be_saved() -> bool {
    let help = find_virtiofsd().and_then(|program| Ok(Command::new(program).arg("--help").output()?));
    help.is_ok_and(|help| String::from_utf8_lossy(&help.stdout).contains("--migration-on-error"))
}

/// Returns a command that serves [`SOURCE`] on the socket that is its stdin. virtiofsd sandboxes itself.
pub fn command() -> Result<Command> {
    let program = find_virtiofsd()?;
    let mut command = Command::new(&program);
    // QEMU's virtiofsd would otherwise fill the VMM's log. The standalone virtiofsd refuses this option.
    if program == Path::new(KNOWN_PATHS[1]) {
        command.args(["-o", "log_level=warn"]);
    }
    // A file that was deleted while its VM was suspended must not keep the whole VM from resuming.
    if can_be_saved() {
        command.arg("--migration-on-error=guest-error");
    }
    command.args(["--fd=0", "-o", &format!("source={}", SOURCE.to_string_lossy())]);
    Ok(command)
}
