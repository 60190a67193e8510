//! Asks git which paths of a directory it ignores. Only git knows which files are tracked, and all places for rules.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpucloud_common::text::printable;
use gpucloud_common::{Invalid, invalid};

fn git(directory: &Path) -> Command {
    let mut git = Command::new("git");
    // A repository's own configuration could name a program to run as the monitor.
    git.current_dir(directory).args(["-c", "core.fsmonitor=false"]);
    // These are set inside a git hook, and would point at another repository.
    git.env_remove("GIT_DIR").env_remove("GIT_WORK_TREE").env_remove("GIT_INDEX_FILE");
    git
}

fn output_of(git: &mut Command, directory: &Path) -> Result<Vec<u8>, Invalid> {
    let failure =
        |cause: &str| invalid!("--workdir: cannot ask git what it ignores in {}: {cause}", directory.display());
    let output = git.output().map_err(|error| failure(&format!("{error}; install git")))?;
    if !output.status.success() {
        return Err(failure(printable(&String::from_utf8_lossy(&output.stderr)).trim()));
    }
    Ok(output.stdout)
}

pub fn is_repository(directory: &Path) -> bool {
    directory.join(".git").exists()
}

/// Whether a repository further up takes care of this directory. One that ignores the directory does not.
pub fn is_inside_repository(directory: &Path) -> bool {
    let is_ignored = || git(directory).args(["check-ignore", "."]).output().is_ok_and(|output| output.status.success());
    directory.ancestors().skip(1).any(is_repository) && !is_ignored()
}

/// Lists the ignored paths under a directory of a repository. It does not look into further repositories there.
pub fn ignored_in_repository(directory: &Path) -> Result<Vec<PathBuf>, Invalid> {
    list_ignored(&mut git(directory), directory)
}

/// Lists what git would ignore if the directory were a new repository.
pub fn ignored_outside_repository(directory: &Path) -> Result<Vec<PathBuf>, Invalid> {
    let empty = tempfile::tempdir().map_err(|error| invalid!("cannot make a temporary directory: {error}"))?;
    output_of(git(empty.path()).args(["init", "--bare", "--template="]), directory)?;
    list_ignored(git(directory).arg("--git-dir").arg(empty.path()).arg("--work-tree=."), directory)
}

fn list_ignored(git: &mut Command, directory: &Path) -> Result<Vec<PathBuf>, Invalid> {
    git.args(["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]);
    let listing = output_of(git, directory)?;
    let names = listing.split(|byte| *byte == 0).filter(|name| !name.is_empty());
    let paths: Vec<_> = names.map(|name| directory.join(OsStr::from_bytes(name))).collect();
    // git lists a directory along with its files if only those files are ignored. A job may need that directory.
    let parents: BTreeSet<_> = paths.iter().filter_map(|path| path.parent()).collect();
    Ok(paths.iter().filter(|path| !parents.contains(path.as_path())).cloned().collect())
}
