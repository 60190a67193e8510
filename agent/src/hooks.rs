//! Finds the owner's hooks: the programs in a directory below /etc/gpucloud, which run at a preemption, a suspension or
//! a resume.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::tools::list_directory;

/// Lists the hooks in a directory, in the order of their names.
pub fn list(directory: &str) -> Vec<PathBuf> {
    list_directory(directory).into_iter().filter(|path| is_hook(path)).collect()
}

fn is_hook(path: &Path) -> bool {
    let is_backup = path.as_os_str().as_encoded_bytes().ends_with(b"~");
    !is_backup && path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}
