//! Memory, CPU and thread limits for a VM, in a cgroup of its own. They need the unified hierarchy.

use std::path::Path;
use std::{fs, io};

use gpucloud_common::files::if_present;

use super::VmConfig;
use crate::sysfs::value;

const ROOT: &str = "/sys/fs/cgroup";
/// Outside the daemon's own cgroup, so that stopping its service leaves the VMs running.
const PARENT: &str = "/sys/fs/cgroup/gpucloud";
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
pub const CPU_PERIOD_US: u32 = 100_000;
/// Beside one for each vCPU.
const MAX_THREADS: u32 = 1024;

/// Whether limits can be set here. Inside a container they cannot: its root cgroup has processes, and a type.
pub fn is_available() -> bool {
    let offered = value(Path::new(ROOT), "cgroup.controllers").unwrap_or_default();
    CONTROLLERS.iter().all(|needed| offered.split(' ').any(|controller| controller == *needed))
        && !Path::new(ROOT).join("cgroup.type").exists()
        && rustix::fs::access(ROOT, rustix::fs::Access::WRITE_OK).is_ok()
}

/// Moves the calling process there.
pub fn enter(config: &VmConfig) -> io::Result<()> {
    let own = Path::new(PARENT).join(&config.id);
    fs::create_dir_all(&own)?;
    for above in [ROOT, PARENT] {
        fs::write(Path::new(above).join("cgroup.subtree_control"), format!("+{}", CONTROLLERS.join(" +")))?;
    }
    fs::write(own.join("memory.max"), (config.memory_limit_mib() << 20).to_string())?;
    fs::write(own.join("cpu.max"), format!("{} {CPU_PERIOD_US}", config.cpu_limit() * CPU_PERIOD_US))?;
    fs::write(own.join("pids.max"), (config.vcpus + MAX_THREADS).to_string())?;
    fs::write(own.join("cgroup.procs"), "0")
}

/// Fails while anything still runs there.
pub fn remove(vm_id: &str) -> io::Result<()> {
    let own = Path::new(PARENT).join(vm_id);
    if !own.exists() {
        return Ok(());
    }
    // A killed keeper's children take a moment to follow it.
    fs::write(own.join("cgroup.kill"), "1").ok();
    for _ in 0..100 {
        if if_present(fs::remove_dir(&own)).is_ok() {
            return Ok(());
        }
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    fs::remove_dir(own)
}
