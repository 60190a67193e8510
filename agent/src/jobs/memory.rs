//! Notices that the guest's kernel has killed one of a job's processes for lack of memory.

use std::path::{Path, PathBuf};
use std::{fs, io};

use gpucloud_agent::RUN_DIR;

use super::UNIT;
use super::stop::CONTAINER_SLICE;

fn record_file() -> PathBuf {
    Path::new(RUN_DIR).join("job.out-of-memory")
}

/// Returns the peak of a cgroup in which the kernel has killed a process.
fn peak_mib_if_killed(cgroup: &Path) -> Option<u64> {
    let events = fs::read_to_string(cgroup.join("memory.events")).ok()?;
    if events.lines().find_map(|line| line.strip_prefix("oom_kill "))? == "0" {
        return None;
    }
    Some(fs::read_to_string(cgroup.join("memory.peak")).ok()?.trim().parse::<u64>().ok()? >> 20)
}

/// Call this after the command has failed, and while the job's unit still exists.
pub fn record_if_out_of_memory() -> io::Result<()> {
    let root = Path::new("/sys/fs/cgroup");
    let cgroups = [root.join("system.slice").join(UNIT), root.join(CONTAINER_SLICE)];
    match cgroups.iter().filter_map(|cgroup| peak_mib_if_killed(cgroup)).max() {
        Some(peak_mib) => fs::write(record_file(), peak_mib.to_string()),
        None => Ok(()),
    }
}

pub fn recorded_peak_mib() -> Option<u32> {
    fs::read_to_string(record_file()).ok()?.parse().ok()
}
