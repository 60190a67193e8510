//! Reads the host's NUMA nodes, hugepages and address width, from which a guest's layout is planned.

use std::path::{Path, PathBuf};

use crate::records::HugePages;
use crate::sysfs::{list_dir, read_number, read_value};

/// The sizes of hugepages, 1 GiB and 2 MiB, in order of preference.
pub const PAGE_SIZES_MIB: [u32; 2] = [1024, 2];

/// The host's memory as a sysfs tree shows it, less the hugepages that are promised to running VMs.
pub struct HostMemory<'a> {
    pub root: &'a Path,
    pub promised: Vec<HugePages>,
}

fn node_dir(root: &Path, node: u32) -> PathBuf {
    root.join(format!("devices/system/node/node{node}"))
}

fn read_page_count(root: &Path, node: Option<u32>, page_mib: u32, count: &str) -> u32 {
    let base = node.map_or(root.join("kernel/mm"), |node| node_dir(root, node));
    read_number(&base.join(format!("hugepages/hugepages-{}kB", page_mib * 1024)), count).unwrap_or(0)
}

/// Returns the size of the host's largest pool of hugepages.
pub fn pool_mib(root: &Path) -> u32 {
    PAGE_SIZES_MIB.map(|size| size * read_page_count(root, None, size, "nr_hugepages")).into_iter().max().unwrap_or(0)
}

/// Reads the CPU's physical address width, from a line such as `address sizes : 46 bits physical, 48 bits virtual`.
pub fn cpu_address_bits() -> Option<u32> {
    let cpuinfo = read_value(Path::new("/proc"), "cpuinfo")?;
    cpuinfo.split_once(" bits physical")?.0.rsplit(' ').next()?.parse().ok()
}

pub fn is_amd_cpu() -> bool {
    read_value(Path::new("/proc"), "cpuinfo").is_some_and(|cpuinfo| cpuinfo.contains("AuthenticAMD"))
}

/// Names the design of the CPU, such as `AuthenticAMD 25/1`. CPUs that differ only in their cores or speed share it.
pub fn cpu_model() -> String {
    let cpuinfo = read_value(Path::new("/proc"), "cpuinfo").unwrap_or_default();
    let field = |wanted: &str| {
        let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(name, _)| name.trim() == wanted).map_or("", |(_, value)| value.trim())
    };
    format!("{} {}/{}", field("vendor_id"), field("cpu family"), field("model"))
}

impl HostMemory<'_> {
    pub fn has_several_nodes(&self) -> bool {
        let is_node = |name: &&String| name.strip_prefix("node").is_some_and(|number| number.parse::<u32>().is_ok());
        list_dir(&self.root.join("devices/system/node")).iter().filter(is_node).count() > 1
    }

    pub fn cpus(&self, node: u32) -> Vec<u32> {
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
        };
        read_value(&node_dir(self.root, node), "cpulist")
            .unwrap_or_default()
            .split(',')
            .filter_map(range)
            .flatten()
            .collect()
    }

    /// Returns the memory of a node that is free, or that only caches files.
    pub fn available_mib(&self, node: u32) -> u32 {
        let meminfo = read_value(&node_dir(self.root, node), "meminfo").unwrap_or_default();
        let kib = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, _, "MemFree:" | "Inactive(file):" | "Active(file):", kib, _] => kib.parse::<u64>().ok(),
            _ => None,
        };
        (meminfo.lines().filter_map(kib).sum::<u64>() >> 10) as u32
    }

    /// Counts the free hugepages of a node, or of the whole machine for `None`.
    ///
    /// Promised pages do not count, because a VM that is starting has not taken its pages yet.
    pub fn free_pages(&self, node: Option<u32>, page_mib: u32) -> u32 {
        let is_from_here = |pages: &&HugePages| pages.page_mib == page_mib && (node.is_none() || pages.node == node);
        let promised = self.promised.iter().filter(is_from_here).map(|pages| pages.count).sum();
        let unpromised = read_page_count(self.root, node, page_mib, "nr_hugepages").saturating_sub(promised);
        unpromised.min(read_page_count(self.root, node, page_mib, "free_hugepages"))
    }
}
