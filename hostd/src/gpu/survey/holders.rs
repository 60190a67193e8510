//! Finds the programs that have a card open. NVIDIA's driver blocks an unbind while a program does, in some versions
//! for ever.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Card, CardType, finding, nvidia_drm};
use crate::sysfs::{self, link_name, read_value};

/// The programs that use the machine's cards, each as a list for people to read.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Holders {
    /// By PCI address, the programs that use a card through the host's driver.
    programs: BTreeMap<String, String>,
    /// By IOMMU group, the programs that use it through VFIO.
    vmms: BTreeMap<String, String>,
}

impl Holders {
    pub fn gather() -> Self {
        let mut found = Self::default();
        for gpu in sysfs::scan(Path::new(sysfs::ROOT)).unwrap_or_default().iter().filter(|gpu| gpu.has_gpu_class()) {
            found.programs.insert(gpu.address.clone(), list_holders(&driver_nodes(&gpu.dir, &gpu.address)));
        }
        for group in sysfs::list_dir(Path::new("/dev/vfio")).into_iter().filter(|name| name.parse::<u32>().is_ok()) {
            let vmms = list_holders(&[Path::new("/dev/vfio").join(&group)]);
            found.vmms.insert(group, vmms);
        }
        found.programs.retain(|_, programs| !programs.is_empty());
        found.vmms.retain(|_, vmms| !vmms.is_empty());
        found
    }

    /// Removes the programs' names, for a bundle that may be published.
    pub fn forget_names(&mut self) {
        for names in self.programs.values_mut().chain(self.vmms.values_mut()) {
            *names = "(names withheld)".to_owned();
        }
    }

    pub fn check(&self, cards: &mut [Card]) {
        for card in cards {
            if let Some(programs) = self.programs.get(&card.address)
                && will_be_unbound(card)
            {
                let fix = "Stop them, and any display manager or nvidia-persistenced that would start them again";
                card.problems.push(finding(held_by(programs), fix));
            }
            if let Some(vmms) = link_name(&card.dir, "iommu_group").and_then(|group| self.vmms.get(&group)) {
                let fix = "Stop that VM, unless it is gpucloud's own";
                card.warnings.push(finding(format!("a VM has it now: {vmms}"), fix));
            }
        }
    }
}

/// Makes sure that an unbind of the card from the host's driver will not hang, or else fails. It blocks.
///
/// It unloads `nvidia_drm` if that module holds the card and is idle. Several units may call it at once.
pub fn release_from_host_driver(card: &Card) -> Result<()> {
    // A card that will be refused anyway is no reason to unload a module.
    refuse_if_held(card)?;
    nvidia_drm::release(card, Path::new(sysfs::ROOT))?;
    refuse_if_held(card)
}

/// Fails if a program uses the card through the host's driver.
pub fn refuse_if_held(card: &Card) -> Result<()> {
    if will_be_unbound(card) {
        let programs = list_holders(&driver_nodes(&card.dir, &card.address));
        ensure!(programs.is_empty(), "{}; stop them, and run `gcloudctl gpu release`", held_by(&programs));
    }
    Ok(())
}

pub(super) fn will_be_unbound(card: &Card) -> bool {
    matches!(card.card_type, CardType::Whole | CardType::Virtual)
}

fn held_by(programs: &str) -> String {
    format!("programs on the host have it open: {programs}")
}

/// Lists the device nodes through which the host's driver offers a card.
fn driver_nodes(dir: &Path, address: &str) -> Vec<PathBuf> {
    let drm = sysfs::list_dir(&dir.join("drm")).into_iter().map(|node| Path::new("/dev/dri").join(node));
    let information = read_value(&Path::new("/proc/driver/nvidia/gpus").join(address), "information");
    let minor = information.as_deref().unwrap_or_default().lines().find_map(|line| line.strip_prefix("Device Minor:"));
    drm.chain(minor.map(|minor| format!("/dev/nvidia{}", minor.trim()).into())).collect()
}

/// Lists the processes that have any of `nodes` open, for people to read. Only root can see other users' processes.
fn list_holders(nodes: &[PathBuf]) -> String {
    if nodes.is_empty() {
        return String::new();
    }
    let mut found = BTreeSet::new();
    for pid in sysfs::list_dir(Path::new("/proc")).iter().filter(|name| name.parse::<u32>().is_ok()) {
        let process = Path::new("/proc").join(pid);
        let mut open = fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
        if open.any(|descriptor| fs::read_link(descriptor.path()).is_ok_and(|target| nodes.contains(&target))) {
            let name = gpucloud_common::text::printable(&read_value(&process, "comm").unwrap_or_default());
            found.insert(format!("{name} (process {pid})"));
        }
    }
    Vec::from_iter(found).join(", ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn finds_the_process_that_has_a_node_open() {
        let (file, path) = tempfile::NamedTempFile::new().unwrap().into_parts();
        let nodes = [path.canonicalize().unwrap()];
        assert!(super::list_holders(&nodes).contains(&format!("(process {})", std::process::id())));
        drop(file);
        assert!(!super::list_holders(&nodes).contains(&format!("(process {})", std::process::id())));
    }
}
