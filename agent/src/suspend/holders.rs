//! Finds the processes that have NVIDIA's device files open, in containers too, and tells what kind each process is.

use std::path::{Path, PathBuf};
use std::{fmt, fs};

use crate::tools::list_directory;

/// The kernel keeps only 15 characters of a process's name.
const PERSISTENCE_DAEMON: &str = "nvidia-persiste";
/// The flag of a process that has been forked and has not executed a program since.
const PF_FORKNOEXEC: u32 = 0x40;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The process has started CUDA, so the driver can freeze it.
    Cuda,
    /// The process has only inherited the files from a CUDA process, as PyTorch's data loaders do. CUDA does not work
    /// in such a process, so it never uses them.
    Forked,
    /// NVIDIA's daemon, which the agent can stop and start.
    PersistenceDaemon,
    Other,
}

pub struct Holder {
    pub pid: i32,
    pub kind: Kind,
    name: String,
    /// The numbers of its descriptors of the driver's files.
    pub descriptors: Vec<i32>,
}

/// One range of a process's memory.
pub struct Mapping {
    pub bytes: u64,
    /// The path of the mapped file, which is empty if there is none.
    pub path: String,
}

impl fmt::Display for Holder {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "the process {} ({})", self.pid, self.name)
    }
}

fn directory_of(pid: i32) -> PathBuf {
    Path::new("/proc").join(pid.to_string())
}

/// A process can end at any moment, and its files then read as empty.
fn read(directory: &Path, name: &str) -> String {
    String::from_utf8_lossy(&fs::read(directory.join(name)).unwrap_or_default()).trim().to_owned()
}

fn number_of(path: &Path) -> Option<i32> {
    path.file_name()?.to_str()?.parse().ok()
}

fn all_pids() -> impl Iterator<Item = i32> {
    list_directory("/proc").into_iter().filter_map(|path| number_of(&path))
}

/// Returns one field of a process's stat file, counted from the field after the name.
fn stat_field(pid: i32, index: usize) -> Option<String> {
    Some(read(&directory_of(pid), "stat").rsplit_once(") ")?.1.split(' ').nth(index)?.to_owned())
}

pub fn is_alive(pid: i32) -> bool {
    stat_field(pid, 0).is_some_and(|state| state != "Z")
}

pub fn mappings(pid: i32) -> Vec<Mapping> {
    let parse = |line: &str| {
        let mut columns = line.splitn(6, ' ');
        let (start, end) = columns.next()?.split_once('-')?;
        let bytes = u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?;
        Some(Mapping { bytes, path: columns.nth(4).unwrap_or_default().trim().to_owned() })
    };
    read(&directory_of(pid), "maps").lines().filter_map(parse).collect()
}

/// Returns how much of its address space a process has given to the driver's unified memory.
pub fn unified_bytes(pid: i32) -> u64 {
    mappings(pid).iter().filter(|mapping| mapping.path == "/dev/nvidia-uvm").map(|mapping| mapping.bytes).sum()
}

pub fn list() -> Vec<Holder> {
    all_pids().filter_map(holder).collect()
}

fn holder(pid: i32) -> Option<Holder> {
    let directory = directory_of(pid);
    let is_drivers =
        |link: &PathBuf| fs::read_link(link).is_ok_and(|file| file.to_string_lossy().starts_with("/dev/nvidia"));
    let links = list_directory(directory.join("fd"));
    let descriptors: Vec<_> = links.into_iter().filter(is_drivers).filter_map(|link| number_of(&link)).collect();
    if descriptors.is_empty() {
        return None;
    }
    let name = read(&directory, "comm");
    // The driver starts threads whose names begin with "cuda", and a fork copies no thread.
    let is_drivers_thread =
        |thread: &PathBuf| number_of(thread) != Some(pid) && read(thread, "comm").starts_with("cuda");
    let is_forked = || {
        stat_field(pid, 6).and_then(|flags| flags.parse::<u32>().ok()).is_some_and(|flags| flags & PF_FORKNOEXEC != 0)
    };
    let kind = if list_directory(directory.join("task")).iter().any(is_drivers_thread) {
        Kind::Cuda
    } else if name == PERSISTENCE_DAEMON {
        Kind::PersistenceDaemon
    } else if is_forked() && mappings(pid).iter().any(|mapping| mapping.path.contains("/libcuda.so")) {
        Kind::Forked
    } else {
        Kind::Other
    };
    Some(Holder { pid, kind, name, descriptors })
}

/// Finds a process that has mapped a card's memory through sysfs, past any driver. An unplug would crash it.
pub fn find_direct_user(addresses: &[String]) -> Option<Holder> {
    let is_cards =
        |mapping: &Mapping| addresses.iter().any(|address| mapping.path.contains(&format!("{address}/resource")));
    let pid = all_pids().find(|pid| mappings(*pid).iter().any(is_cards))?;
    Some(Holder { pid, kind: Kind::Other, name: read(&directory_of(pid), "comm"), descriptors: Vec::new() })
}
