//! Copies the part of sysfs that the survey reads.
//!
//! Only what is listed here is copied, so a file that a new kernel adds can never leak. Serial numbers, hive ids and
//! the UUIDs of mediated devices are replaced by counters, in such a way that equal ones stay equal.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::archive::{Member, Members};
use crate::gpu::survey::{HIVE_ID_FILE, hive_id};
use crate::sysfs::{self, Function, link_name, read_value};

const DEVICE_FILES: [&str; 18] = [
    "boot_vga",
    "class",
    "current_link_speed",
    "current_link_width",
    "device",
    "iommu/intel-iommu/cap",
    "max_link_speed",
    "max_link_width",
    "numa_node",
    "nvidia/current_vgpu_type",
    "reset_method",
    "resource",
    "revision",
    "sriov_numvfs",
    "sriov_totalvfs",
    "subsystem_device",
    "subsystem_vendor",
    "vendor",
];
const MODULE_FILES: [&str; 5] = [
    "module/nvidia/version",
    "module/nvidia_drm/parameters/modeset",
    "module/nvidia_drm/refcnt",
    "module/vfio/parameters/enable_unsafe_noiommu_mode",
    "module/vfio_iommu_type1/parameters/allow_unsafe_interrupts",
];
/// The standard header of config space. Serial numbers and vital product data come after it.
const CONFIG_HEADER_BYTES: u64 = 64;

pub fn copy(root: &Path, devices: &[Function]) -> Members {
    let mut tree = Tree::default();
    tree.add_directory("bus/pci/devices".into());
    for name in MODULE_FILES {
        tree.copy_file(root, Path::new(""), name);
    }
    if root.join("module/vendor_reset").exists() {
        tree.add_directory("module/vendor_reset".into());
    }
    for iommu in sysfs::list_dir(&root.join("class/iommu")) {
        tree.add_directory(Path::new("class/iommu").join(iommu));
    }
    for device in devices {
        tree.copy_device(device);
    }
    tree.members
}

/// Says where a device goes in the copy: below its bridges. The real path can hold a UUID, as it does under Hyper-V.
fn path_in_copy(device: &Function) -> PathBuf {
    let bridges = device.bridges();
    let topmost = bridges.last().unwrap_or(device);
    let root_bus = topmost.address.rsplit_once(':').unwrap_or_default().0;
    let mut home = PathBuf::from(format!("devices/pci{root_bus}"));
    home.extend(bridges.iter().rev().chain([device]).map(|hop| &hop.address));
    home
}

#[derive(Default)]
struct Tree {
    members: Members,
    /// The number that stands for each identifier that has been seen.
    counters: BTreeMap<String, u64>,
}

impl Tree {
    fn counter_for(&mut self, identifier: String) -> u64 {
        let next = self.counters.len() as u64 + 1;
        *self.counters.entry(identifier).or_insert(next)
    }

    fn add_directory(&mut self, path: PathBuf) {
        self.members.entry(path).or_insert(Member::Directory);
    }

    /// Both paths start at the root of the copy.
    fn add_link(&mut self, path: PathBuf, target: PathBuf) {
        let up_to_root: PathBuf = path.iter().skip(1).map(|_| "..").collect();
        self.members.insert(path, Member::Link(up_to_root.join(&target)));
        self.add_directory(target);
    }

    fn copy_file(&mut self, from: &Path, to: &Path, name: &str) {
        if let Some(content) = read_value(from, name) {
            self.members.insert(to.join(name), Member::File(format!("{content}\n").into_bytes()));
        }
    }

    fn copy_driver_and_group(&mut self, from: &Path, to: &Path, bus: &str) {
        if let Some(driver) = link_name(from, "driver") {
            self.add_link(to.join("driver"), format!("bus/{bus}/drivers/{driver}").into());
        }
        if let Some(group) = link_name(from, "iommu_group") {
            self.add_link(to.join("iommu_group"), format!("kernel/iommu_groups/{group}").into());
        }
    }

    fn copy_device(&mut self, device: &Function) {
        let home = path_in_copy(device);
        self.add_link(Path::new("bus/pci/devices").join(&device.address), home.clone());
        self.copy_driver_and_group(&device.dir, &home, "pci");
        for name in DEVICE_FILES {
            self.copy_file(&device.dir, &home, name);
        }
        let config = self.config_space(device);
        self.members.insert(home.join("config"), Member::File(config));
        if let Some(hive) = hive_id(device) {
            let counter = self.counter_for(format!("hive {hive}"));
            self.members.insert(home.join(HIVE_ID_FILE), Member::File(format!("{counter}\n").into_bytes()));
        }

        for name in sysfs::list_dir(&device.dir) {
            let path = device.dir.join(&name);
            if name == "physfn" || name.starts_with("virtfn") {
                // A virtual function and its physical function are siblings.
                if let Some(sibling) = link_name(&device.dir, &name) {
                    self.add_link(home.join(name), home.with_file_name(sibling));
                }
            } else if name == "mdev_supported_types" {
                self.add_directory(home.join(name));
            } else if let Some(mdev_type) = link_name(&path, "mdev_type")
                && !path.is_symlink()
            {
                self.copy_mediated_device(&path, &home, &mdev_type);
            }
        }
    }

    fn copy_mediated_device(&mut self, from: &Path, parent_home: &Path, mdev_type: &str) {
        let counter = self.counter_for(from.display().to_string());
        let home = parent_home.join(format!("ffffffff-0000-4000-8000-{counter:012x}"));
        let type_home = parent_home.join("mdev_supported_types").join(mdev_type);
        for name in ["name", "description"] {
            self.copy_file(&from.join("mdev_type"), &type_home, name);
        }
        self.add_link(home.join("mdev_type"), type_home);
        self.copy_driver_and_group(from, &home, "mdev");
    }

    /// Returns the header, and for a GPU with a serial number also a capability that holds a made-up one.
    fn config_space(&mut self, device: &Function) -> Vec<u8> {
        let mut config = device.config(CONFIG_HEADER_BYTES);
        if device.has_gpu_class()
            && !device.is_off_the_bus()
            && let Some(serial) = device.serial()
        {
            config.resize(sysfs::FIRST_EXTENDED_CAPABILITY, 0);
            config.extend(sysfs::SERIAL_NUMBER_CAPABILITY.to_le_bytes());
            config.extend(self.counter_for(format!("serial {serial}")).to_le_bytes());
        }
        config
    }
}
