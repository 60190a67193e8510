//! How much of this machine VMs may use, and what they get by default.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpucloud_api::link::{HealthReport, Inventory, Vitals};
use gpucloud_api::v1::Sizes;
use gpucloud_common::units::GIB;
use tokio::sync::watch;

pub const BASE_SIZES: Sizes = Sizes { vcpus: 2, memory_mib: 2 * GIB, disk_mib: 10 * GIB };

/// Beyond the cores, so that a few CPU-only VMs never cost a GPU VM its share.
const SPARE_VCPUS: u32 = 4;
const MAX_DEFAULT_DISK_PER_GPU_MIB: u32 = 100 * GIB;
/// More would need an emulated IOMMU in the guest.
const MAX_VCPUS_PER_VM: u32 = 255;

/// What the machine has, with `disk_mib` as the room for disks.
pub fn measure_machine(disk_mib: u32) -> Sizes {
    let system = rustix::system::sysinfo();
    Sizes {
        vcpus: std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32),
        memory_mib: ((system.totalram * u64::from(system.mem_unit)) >> 20) as u32,
        disk_mib,
    }
}

fn read_vitals(directory: &Path) -> Option<Vitals> {
    let [load, memory] = ["/proc/loadavg", "/proc/meminfo"].map(|path| fs::read_to_string(path).unwrap_or_default());
    let available = memory.split_once("MemAvailable:")?.1;
    let disk = rustix::fs::statvfs(directory).ok()?;
    Some(Vitals {
        load: load.split(' ').next()?.parse().ok()?,
        available_memory_bytes: available.split_whitespace().next()?.parse::<u64>().ok()? << 10,
        available_disk_bytes: disk.f_bavail * disk.f_frsize,
    })
}

pub async fn report_vitals(directory: PathBuf, health: watch::Sender<HealthReport>) {
    const INTERVAL: Duration = Duration::from_secs(15);
    loop {
        let machine = read_vitals(&directory);
        health.send_modify(|report| report.machine = machine);
        tokio::time::sleep(INTERVAL).await;
    }
}

/// The driver, a context and page tables take some hundreds of MiB for each card.
pub fn scrub_vm_memory_mib(cards: usize) -> u32 {
    640 + 384 * cards as u32
}

/// The memory that a host keeps for itself and for scrub VMs. One of those may have all of its real GPUs.
pub fn reserved_memory_mib(total_mib: u32, real_gpus: usize) -> u32 {
    (total_mib / 20).max(GIB).max(scrub_vm_memory_mib(real_gpus))
}

/// Fills in the sizes of an inventory whose GPUs are set.
///
/// A VM's memory is all hugepages or has none, so only the larger of the two kinds counts. Their sum could admit a VM
/// that fits in neither.
pub fn fill_in_sizes(machine: Sizes, hugepages_mib: u32, emulated: bool, inventory: &mut Inventory) {
    let gpus = inventory.gpus.len() as u32;
    let kept_mib = reserved_memory_mib(machine.memory_mib, if emulated { 0 } else { inventory.gpus.len() });
    let memory_mib = machine.memory_mib.saturating_sub(kept_mib + hugepages_mib).max(hugepages_mib);
    let base = Sizes { vcpus: BASE_SIZES.vcpus.min(machine.vcpus), ..BASE_SIZES };
    let (vcpus, base, share) = if emulated {
        // These VMs are for trying things, and mostly idle: small, and many to a core.
        ((machine.vcpus * 4).max(gpus * base.vcpus), Sizes { memory_mib: GIB, ..base }, Sizes::default())
    } else {
        let for_cpu_only_mib = (memory_mib / 8).min(3 * base.memory_mib);
        let share = |total: u32| (total / gpus.max(1)).max(1);
        let share = Sizes {
            vcpus: share(machine.vcpus.min(MAX_VCPUS_PER_VM)),
            memory_mib: round_down_to_pages(share(memory_mib - for_cpu_only_mib)),
            // Stopped VMs keep their disks, so the running ones get half.
            disk_mib: share(machine.disk_mib / 2).min(MAX_DEFAULT_DISK_PER_GPU_MIB),
        };
        (machine.vcpus.max(gpus), base, share)
    };
    inventory.capacity = Some(Sizes { vcpus: vcpus + SPARE_VCPUS, memory_mib, disk_mib: machine.disk_mib });
    inventory.base_sizes = Some(base);
    inventory.share_per_gpu = Some(share);
}

/// Rounded down so that hugepages can hold it.
pub fn round_down_to_pages(mib: u32) -> u32 {
    mib - mib % if mib > 8 * GIB { GIB } else { 2 }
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
