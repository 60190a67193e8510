//! The host's NUMA nodes, hugepages and address width.

use std::path::{Path, PathBuf};

use crate::records::HugePages;
use crate::sysfs::{names, number, value};

/// 1 GiB and 2 MiB, the better first.
pub const PAGE_SIZES_MIB: [u32; 2] = [1024, 2];

/// Read from a sysfs tree, less the hugepages that VMs have been promised.
pub struct HostMemory<'a> {
    pub root: &'a Path,
    pub promised: Vec<HugePages>,
}

fn node_dir(root: &Path, node: u32) -> PathBuf {
    root.join(format!("devices/system/node/node{node}"))
}

fn pool(root: &Path, node: Option<u32>, page_mib: u32, count: &str) -> u32 {
    let base = node.map_or(root.join("kernel/mm"), |node| node_dir(root, node));
    number(&base.join(format!("hugepages/hugepages-{}kB", page_mib * 1024)), count).unwrap_or(0)
}

/// All that is set aside as hugepages, in the size of which there is most.
pub fn pool_mib(root: &Path) -> u32 {
    PAGE_SIZES_MIB.map(|size| size * pool(root, None, size, "nr_hugepages")).into_iter().max().unwrap_or(0)
}

/// From `address sizes : 46 bits physical, 48 bits virtual`.
pub fn cpu_address_bits() -> Option<u32> {
    let cpuinfo = value(Path::new("/proc"), "cpuinfo")?;
    cpuinfo.split_once(" bits physical")?.0.rsplit(' ').next()?.parse().ok()
}

pub fn is_amd_cpu() -> bool {
    value(Path::new("/proc"), "cpuinfo").is_some_and(|cpuinfo| cpuinfo.contains("AuthenticAMD"))
}

impl HostMemory<'_> {
    pub fn has_several_nodes(&self) -> bool {
        let is_node = |name: &&String| name.strip_prefix("node").is_some_and(|number| number.parse::<u32>().is_ok());
        names(&self.root.join("devices/system/node")).iter().filter(is_node).count() > 1
    }

    pub fn cpus(&self, node: u32) -> Vec<u32> {
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
        };
        value(&node_dir(self.root, node), "cpulist")
            .unwrap_or_default()
            .split(',')
            .filter_map(range)
            .flatten()
            .collect()
    }

    /// What is free on a node, or only caches files.
    pub fn available_mib(&self, node: u32) -> u32 {
        let meminfo = value(&node_dir(self.root, node), "meminfo").unwrap_or_default();
        let kib = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, _, "MemFree:" | "Inactive(file):" | "Active(file):", kib, _] => kib.parse::<u64>().ok(),
            _ => None,
        };
        (meminfo.lines().filter_map(kib).sum::<u64>() >> 10) as u32
    }

    /// `None` counts the whole machine's. A VM that is starting has not yet taken the pages that it was promised.
    pub fn free_pages(&self, node: Option<u32>, page_mib: u32) -> u32 {
        let is_from_here = |pages: &&HugePages| pages.page_mib == page_mib && (node.is_none() || pages.node == node);
        let promised = self.promised.iter().filter(is_from_here).map(|pages| pages.count).sum();
        let unpromised = pool(self.root, node, page_mib, "nr_hugepages").saturating_sub(promised);
        unpromised.min(pool(self.root, node, page_mib, "free_hugepages"))
    }
}
