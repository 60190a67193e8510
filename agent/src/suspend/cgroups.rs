//! Stops the guest's processes with the cgroup freezer, which they cannot notice.
//!
//! A script that went on while there is no driver would find no GPU, and fail. After a resume, the freezer also keeps
//! each process from seeing the old time.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use crate::tools::list_directory;

const ROOT: &str = "/sys/fs/cgroup";
/// The agent needs these in order to log, and to load a driver.
const KEPT_RUNNING: [&str; 4] =
    ["init.scope", "gpucloud-agent.service", "systemd-journald.service", "systemd-udevd.service"];
/// A process that waits for a disk or a server stops only when that wait ends. It does no harm until then.
const MAX_WAIT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(10);

/// Lists the cgroups to freeze. Those that the owner has frozen are left out, so that they stay frozen afterwards.
pub fn list() -> io::Result<Vec<PathBuf>> {
    let own_cgroups = fs::read_to_string("/proc/self/cgroup")?;
    let own = Path::new(ROOT).join(own_cgroups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default());
    let mut found = Vec::new();
    let mut parents = vec![PathBuf::from(ROOT)];
    while let Some(parent) = parents.pop() {
        for cgroup in list_directory(parent) {
            let is_running = fs::read_to_string(cgroup.join("cgroup.freeze")).is_ok_and(|value| value.trim() == "0");
            if !is_running || KEPT_RUNNING.iter().any(|name| cgroup.ends_with(name)) {
                continue;
            }
            let has_kept_part = own.starts_with(&cgroup) || cgroup == Path::new(ROOT).join("system.slice");
            if has_kept_part { parents.push(cgroup) } else { found.push(cgroup) }
        }
    }
    Ok(found)
}

fn set_frozen(cgroups: &[PathBuf], value: &str) {
    for cgroup in cgroups {
        // This fails only for a cgroup that has been removed.
        fs::write(cgroup.join("cgroup.freeze"), value).ok();
    }
}

pub fn freeze(cgroups: &[PathBuf]) {
    set_frozen(cgroups, "1");
    let still_runs = |cgroup: &PathBuf| {
        fs::read_to_string(cgroup.join("cgroup.events")).is_ok_and(|events| events.contains("frozen 0"))
    };
    let start = Instant::now();
    while cgroups.iter().any(still_runs) && start.elapsed() < MAX_WAIT {
        thread::sleep(POLL);
    }
}

pub fn thaw(cgroups: &[PathBuf]) {
    set_frozen(cgroups, "0");
}
