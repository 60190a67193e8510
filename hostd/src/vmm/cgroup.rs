//! Puts each VM in a cgroup of its own, which limits its memory, CPU and threads. This needs cgroup version 2.

use std::path::Path;
use std::{fs, io};

use gpucloud_common::files::if_present;

use super::VmConfig;
use crate::sysfs::read_value;

const ROOT: &str = "/sys/fs/cgroup";
/// VMs' cgroups are outside the daemon's own, so that stopping the daemon's service leaves the VMs running.
const PARENT: &str = "/sys/fs/cgroup/gpucloud";
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
pub const CPU_PERIOD_US: u32 = 100_000;
/// The threads that a VM may have in addition to one for each vCPU.
const MAX_THREADS: u32 = 1024;

/// Whether limits can be set here. Inside a container they cannot: there the root cgroup has processes, and a type.
pub fn is_available() -> bool {
    let offered = read_value(Path::new(ROOT), "cgroup.controllers").unwrap_or_default();
    CONTROLLERS.iter().all(|needed| offered.split(' ').any(|controller| controller == *needed))
        && !Path::new(ROOT).join("cgroup.type").exists()
        && rustix::fs::access(ROOT, rustix::fs::Access::WRITE_OK).is_ok()
}

/// Creates the VM's cgroup, and moves the calling process into it.
pub fn enter(config: &VmConfig) -> io::Result<()> {
    let cgroup = Path::new(PARENT).join(&config.id);
    fs::create_dir_all(&cgroup)?;
    for above in [ROOT, PARENT] {
        fs::write(Path::new(above).join("cgroup.subtree_control"), format!("+{}", CONTROLLERS.join(" +")))?;
    }
    fs::write(cgroup.join("memory.max"), (config.memory_limit_mib() << 20).to_string())?;
    fs::write(cgroup.join("cpu.max"), format!("{} {CPU_PERIOD_US}", config.cpu_limit() * CPU_PERIOD_US))?;
    fs::write(cgroup.join("pids.max"), (config.vcpus + MAX_THREADS).to_string())?;
    fs::write(cgroup.join("cgroup.procs"), "0")
}

/// Kills whatever still runs in the VM's cgroup, and removes the cgroup. Fails if a process outlasts 10 s.
pub fn remove(vm_id: &str) -> io::Result<()> {
    let cgroup = Path::new(PARENT).join(vm_id);
    if !cgroup.exists() {
        return Ok(());
    }
    // The children of a killed keeper take a moment to exit.
    fs::write(cgroup.join("cgroup.kill"), "1").ok();
    for _ in 0..100 {
        if if_present(fs::remove_dir(&cgroup)).is_ok() {
            return Ok(());
        }
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    fs::remove_dir(cgroup)
}
