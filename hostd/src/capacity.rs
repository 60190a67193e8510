//! Measures this machine, and works out how much of it VMs may use and which sizes they get by default.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpucloud_api::link::{HealthReport, Inventory, Vitals};
use gpucloud_api::v1::Sizes;
use gpucloud_common::units::GIB;
use tokio::sync::watch;

/// The default sizes of a VM without GPUs.
pub const BASE_SIZES: Sizes = Sizes { vcpus: 2, memory_mib: 2 * GIB, disk_mib: 10 * GIB };

/// The host offers this many vCPUs more than it has cores, so that a few CPU-only VMs never block a GPU VM.
const SPARE_VCPUS: u32 = 4;
const MAX_DEFAULT_DISK_PER_GPU_MIB: u32 = 100 * GIB;
/// A guest with more vCPUs would need an emulated IOMMU.
const MAX_VCPUS_PER_VM: u32 = 255;

/// Returns the machine's cores and memory. The caller gives the room for disks as `disk_mib`.
pub fn measure_machine(disk_mib: u32) -> Sizes {
    let system = rustix::system::sysinfo();
    Sizes {
        vcpus: std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32),
        memory_mib: ((system.totalram * u64::from(system.mem_unit)) >> 20) as u32,
        disk_mib,
    }
}

fn read_vitals(directory: &Path) -> Option<Vitals> {
    let load = fs::read_to_string("/proc/loadavg").ok()?;
    let meminfo = fs::read_to_string("/proc/meminfo").ok()?;
    let (_, available) = meminfo.split_once("MemAvailable:")?;
    let disk = rustix::fs::statvfs(directory).ok()?;
    Some(Vitals {
        load: load.split(' ').next()?.parse().ok()?,
        available_memory_bytes: available.split_whitespace().next()?.parse::<u64>().ok()? << 10,
        available_disk_bytes: disk.f_bavail * disk.f_frsize,
    })
}

/// Keeps the machine's load, free memory and free disk space up to date in the health report. Never returns.
pub async fn report_vitals(directory: PathBuf, health: watch::Sender<HealthReport>) {
    const INTERVAL: Duration = Duration::from_secs(15);
    loop {
        let machine = read_vitals(&directory);
        health.send_modify(|report| report.machine = machine);
        tokio::time::sleep(INTERVAL).await;
    }
}

/// The memory of a scrub VM. The driver, a context and page tables take some hundreds of MiB for each card.
pub fn scrub_vm_memory_mib(cards: usize) -> u32 {
    640 + 384 * cards as u32
}

/// The memory that a host keeps for itself and for scrub VMs. One scrub VM may have all of the host's real GPUs.
pub fn reserved_memory_mib(total_mib: u32, real_gpus: usize) -> u32 {
    (total_mib / 20).max(GIB).max(scrub_vm_memory_mib(real_gpus))
}

/// Sets the capacity and the default sizes in an inventory that already lists its GPUs.
///
/// A VM's memory is either all hugepages or all ordinary pages, so only the larger of the two pools counts. Their sum
/// could admit a VM that fits in neither.
pub fn fill_in_sizes(machine: Sizes, hugepages_mib: u32, emulated: bool, inventory: &mut Inventory) {
    let gpus = inventory.gpus.len() as u32;
    let reserved_mib = reserved_memory_mib(machine.memory_mib, if emulated { 0 } else { inventory.gpus.len() });
    let memory_mib = machine.memory_mib.saturating_sub(reserved_mib + hugepages_mib).max(hugepages_mib);
    let base = Sizes { vcpus: BASE_SIZES.vcpus.min(machine.vcpus), ..BASE_SIZES };
    let vcpus;
    if emulated {
        // VMs with emulated GPUs are for trying things out and are mostly idle, so they are small and share cores.
        vcpus = (machine.vcpus * 4).max(gpus * base.vcpus);
        inventory.base_sizes = Some(Sizes { memory_mib: GIB, ..base });
        inventory.share_per_gpu = Some(Sizes::default());
    } else {
        vcpus = machine.vcpus.max(gpus);
        inventory.base_sizes = Some(base);
        inventory.share_per_gpu = Some(default_sizes_per_gpu(Sizes { memory_mib, ..machine }, gpus));
    }
    inventory.capacity = Some(Sizes { vcpus: vcpus + SPARE_VCPUS, memory_mib, disk_mib: machine.disk_mib });
}

/// Divides what VMs may use among the GPUs, after setting some memory aside for CPU-only VMs.
fn default_sizes_per_gpu(available: Sizes, gpus: u32) -> Sizes {
    let for_cpu_only_mib = (available.memory_mib / 8).min(3 * BASE_SIZES.memory_mib);
    let per_gpu = |total: u32| (total / gpus.max(1)).max(1);
    Sizes {
        vcpus: per_gpu(available.vcpus.min(MAX_VCPUS_PER_VM)),
        memory_mib: round_down_to_pages(per_gpu(available.memory_mib - for_cpu_only_mib)),
        // Stopped VMs keep their disks, so the running VMs get only half of the space.
        disk_mib: per_gpu(available.disk_mib / 2).min(MAX_DEFAULT_DISK_PER_GPU_MIB),
    }
}

/// Rounds a memory size down so that hugepages can hold it.
pub fn round_down_to_pages(mib: u32) -> u32 {
    let page_mib = if mib > 8 * GIB { GIB } else { 2 };
    mib - mib % page_mib
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_gpus_at_their_default_size_leave_room_for_two_cpu_only_vms() {
        let mut inventory = Inventory { gpus: vec![Default::default(); 8], ..Inventory::default() };
        fill_in_sizes(Sizes { vcpus: 64, memory_mib: 512 * GIB, disk_mib: 1000 * GIB }, 0, false, &mut inventory);
        let all = inventory.capacity.unwrap();
        let share = inventory.share_per_gpu.unwrap();
        assert_eq!((share.vcpus, share.memory_mib / GIB), (8, 60));
        assert!(8 * share.vcpus + 2 * BASE_SIZES.vcpus <= all.vcpus);
        assert!(8 * share.memory_mib + 2 * BASE_SIZES.memory_mib <= all.memory_mib);
        assert!(8 * share.disk_mib + 2 * BASE_SIZES.disk_mib <= all.disk_mib);
    }
}
