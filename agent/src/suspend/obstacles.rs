//! Says beforehand why a freeze would not work. What this misses, the driver refuses during the freeze, which is
//! undone.

use std::path::Path;
use std::{fs, io};

use super::Proof;
use super::holders::{self, Holder, Kind};
use crate::nvidia_smi::{query, smi};
use crate::pci;

/// The guest must have this much memory left after a freeze, for its kernel and for the driver to load again.
const SPARE_MIB: u32 = 128;
/// The GPU memory in use is reported in these steps, because each change is written to the controllers' log.
const VIDEO_STEP_MIB: u32 = 4096;
/// CUDA and NCCL keep the memory that processes share in files with these names.
const SHARED_FILES: [&str; 2] = ["/dev/shm/cuda.shm.", "/dev/shm/nccl-"];

fn refuse<T>(obstacle: String) -> io::Result<T> {
    Err(io::Error::other(obstacle))
}

/// Returns about how much GPU memory a freeze would copy. The error is the obstacle, if there is one.
///
/// The caller must have [GPU access](super::wait_for_gpu_access), or the agent's own nvidia-smi could be an obstacle.
pub fn inspect(proof: Option<&Proof>) -> io::Result<u32> {
    let addresses = pci::gpu_addresses()?;
    if addresses.is_empty() {
        return Ok(0);
    }
    for address in &addresses {
        let driver = fs::read_link(Path::new(pci::DEVICES).join(address).join("driver"));
        if let Some(name) = driver.ok().as_deref().and_then(Path::file_name).filter(|name| *name != "nvidia") {
            return refuse(format!(
                "the driver {} has its GPUs, and only NVIDIA's can freeze a process",
                name.display()
            ));
        }
    }
    if let Some(failure) = proof.and_then(|proof| proof.failure.clone()) {
        return refuse(failure);
    }
    let mut holders = holders::list();
    if let Some(other) = holders.iter().find(|holder| holder.kind == Kind::Other) {
        return refuse(format!("{other} has a GPU open without using CUDA, so it cannot be frozen; end it"));
    }
    holders.retain(|holder| holder.kind == Kind::Cuda);
    if holders.is_empty() {
        return Ok(0);
    }
    let Some(proof) = proof.filter(|proof| proof.is_for_this_driver()) else {
        return refuse("its driver has changed since it booted, and is yet to be tested; reboot it".to_owned());
    };
    holders.iter().try_for_each(|holder| check_memory_kinds(holder, proof))?;
    check_room().map(|video_mib| video_mib.next_multiple_of(VIDEO_STEP_MIB))
}

fn check_memory_kinds(holder: &Holder, proof: &Proof) -> io::Result<()> {
    let mappings = holders::mappings(holder.pid);
    if mappings.iter().any(|mapping| SHARED_FILES.iter().any(|prefix| mapping.path.starts_with(prefix))) {
        return refuse(format!(
            "{holder} shares GPU memory with another process, as NCCL does, which the driver cannot freeze"
        ));
    }
    // Every CUDA process maps a little unified memory for the driver's own use.
    if holders::unified_bytes(holder.pid) > 2 * proof.unified_bytes {
        return refuse(format!("{holder} uses managed memory, which the driver cannot freeze"));
    }
    Ok(())
}

/// Checks that the guest's memory has room for what is in its GPUs, and returns how much that is.
fn check_room() -> io::Result<u32> {
    let first_number = |text: &str| text.split_whitespace().next()?.parse::<u64>().ok();
    let video_mib = query(&smi, "memory.used")?.iter().filter_map(|row| first_number(row)).sum::<u64>() as u32;
    let meminfo = fs::read_to_string("/proc/meminfo")?;
    let available_kib = meminfo.split_once("MemAvailable:").and_then(|(_, rest)| first_number(rest)).unwrap_or(0);
    if available_kib >> 10 < u64::from(video_mib + SPARE_MIB) {
        let video_gib = video_mib.div_ceil(1024);
        return refuse(format!(
            "its free memory cannot hold the {video_gib}G that are in its GPUs; give it more with --memory"
        ));
    }
    Ok(video_mib)
}
