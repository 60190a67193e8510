//! The guest's programs and files.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

const MAX_ERROR_CHARS: usize = 300;

/// Returns what it printed.
pub fn ask_tool(program: &str, arguments: &[&str]) -> io::Result<String> {
    let output = Command::new(program).args(arguments).output();
    let output = output.map_err(|error| io::Error::other(format!("cannot run {program}: {error}")))?;
    let [printed, said] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    // resize2fs begins with its version, and nvidia-smi complains on stdout.
    let named = said.lines().find(|line| line.starts_with(&format!("{program}:")));
    let cause = named.into_iter().chain([said.trim(), printed.trim()]).find(|text| !text.is_empty());
    match output.status.success() {
        true => Ok(printed.into_owned()),
        false => Err(io::Error::other(cause.map_or_else(|| format!("{program}: {}", output.status), String::from))),
    }
}

pub fn run_tool(program: &str, arguments: &[&str]) -> io::Result<()> {
    ask_tool(program, arguments).map(drop)
}

/// Returns systemd's word for the state that the system has come to.
pub fn await_boot() -> String {
    let answer = Command::new("systemctl").args(["is-system-running", "--wait"]).output();
    answer.map(|answer| String::from_utf8_lossy(&answer.stdout).trim().to_owned()).unwrap_or_default()
}

/// For the host, on one line.
pub fn brief(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).take(MAX_ERROR_CHARS).collect()
}

/// A reader finds the old content or the new.
pub fn replace_file(path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> io::Result<()> {
    let staged = path.as_ref().with_extension("new");
    fs::write(&staged, content).and_then(|()| fs::rename(staged, path))
}

pub fn entries(directory: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(directory).into_iter().flatten().flatten().map(|it| it.path()).collect();
    paths.sort();
    paths
}

pub fn sync() {
    // SAFETY: the call has no arguments and cannot fail.
    unsafe { libc::sync() }
}
