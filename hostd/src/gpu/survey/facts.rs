//! What the survey needs to know about a machine besides its sysfs tree.
//!
//! The facts are gathered first and judged afterwards, so that a bundle can carry them to another machine.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpucloud_images::find_program;
use serde::{Deserialize, Serialize};

use super::holders::Holders;
use super::names::installed_titles;
use crate::host_memory::cpu_address_bits;
use crate::qemu_version::QemuVersion;
use crate::sysfs::{self, Function, VFIO_DRIVER, read_value};

/// The kernel arguments that bear on passthrough. Others are never kept, since they can name disks and hosts.
const RELEVANT_ARGUMENTS: [&str; 19] = [
    "amd_iommu",
    "default_hugepagesz",
    "hugepages",
    "hugepagesz",
    "initcall_blacklist",
    "intel_iommu",
    "intremap",
    "iommu",
    "iommu.passthrough",
    "nointremap",
    "nomodeset",
    "nvidia_drm.fbdev",
    "nvidia_drm.modeset",
    "pci",
    "pcie_acs_override",
    "pcie_aspm",
    "vfio_pci.disable_idle_d3",
    "vfio_pci.ids",
    "video",
];

/// A machine to survey: this one, or a copy of another.
pub struct SurveyedMachine {
    pub sysfs: PathBuf,
    /// The facts that sysfs lacks. A bare copy of /sys has none, and the checks that need them are skipped.
    pub facts: Option<HostFacts>,
    /// The other machine's `pci.ids` titles, by PCI id. Without them, this machine's `pci.ids` is read.
    pub titles: Option<BTreeMap<String, String>>,
}

impl SurveyedMachine {
    pub fn this() -> Self {
        Self { sysfs: sysfs::ROOT.into(), facts: Some(HostFacts::gather()), titles: None }
    }

    /// Returns the `pci.ids` titles of those `devices` that have a GPU's class.
    pub fn titles_of(&self, devices: &[Function]) -> BTreeMap<String, String> {
        let gpus = devices.iter().filter(|device| device.has_gpu_class());
        let ids: Vec<_> = gpus.map(|gpu| gpu.id.as_str()).collect();
        self.titles.clone().unwrap_or_else(|| installed_titles(&ids))
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HostFacts {
    /// The kernel's major and minor version. The rest of its release name is left out, since that can name whoever
    /// built it.
    pub kernel: Option<(u32, u32)>,
    pub kernel_arguments: Vec<String>,
    pub remaps_interrupts: bool,
    pub has_vfio_pci: bool,
    pub cpu_address_bits: Option<u32>,
    pub memory_mib: u32,
    /// QEMU's major and minor version, if QEMU is installed and runs.
    pub qemu: Option<(u32, u32)>,
    #[serde(default)]
    pub holders: Holders,
}

impl HostFacts {
    fn gather() -> Self {
        let read = |name| read_value(Path::new("/proc"), name).unwrap_or_default();
        let qemu = find_program("qemu-system-x86_64").and_then(|program| QemuVersion::of(&program).ok());
        let arguments = read("cmdline");
        Self {
            kernel: major_and_minor(&read("sys/kernel/osrelease")),
            kernel_arguments: arguments.split_whitespace().filter(|word| is_relevant(word)).map(String::from).collect(),
            remaps_interrupts: remaps_interrupts(&read("interrupts")),
            has_vfio_pci: has_vfio_pci(),
            cpu_address_bits: cpu_address_bits(),
            memory_mib: crate::capacity::measure_machine(0).memory_mib,
            qemu: qemu.map(|version| (version.major, version.minor)),
            holders: Holders::gather(),
        }
    }

    pub fn qemu_version(&self) -> Option<QemuVersion> {
        self.qemu.map(|(major, minor)| QemuVersion { major, minor })
    }

    /// Returns the facts with nothing in them that names a program, a disk or a host.
    pub fn anonymous(mut self) -> Self {
        self.kernel_arguments.retain(|argument| is_relevant(argument));
        self.holders.forget_names();
        self
    }
}

fn is_relevant(argument: &str) -> bool {
    // The kernel treats hyphens and underscores in a name alike.
    let name = argument.split('=').next().unwrap_or_default().replace('-', "_");
    RELEVANT_ARGUMENTS.contains(&name.as_str())
}

/// Reads the first two numbers of a version such as `6.1.0-18-amd64` or `550.163.01`.
pub(super) fn major_and_minor(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

/// The kernel puts `IR-` before the name of each interrupt chip that is remapped.
fn remaps_interrupts(proc_interrupts: &str) -> bool {
    proc_interrupts.split_whitespace().any(|word| word.starts_with("IR-"))
}

fn has_vfio_pci() -> bool {
    let could_load =
        |modprobe| Command::new(modprobe).args(["-nq", VFIO_DRIVER]).status().is_ok_and(|status| status.success());
    let is_loaded = Path::new(sysfs::ROOT).join("bus/pci/drivers").join(VFIO_DRIVER).exists();
    is_loaded || find_program("modprobe").is_some_and(could_load)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn remapping_shows_in_the_names_of_the_interrupt_chips() {
        assert!(remaps_interrupts(" 24: 0 IR-PCI-MSIX-0000:00:02.0"));
        assert!(!remaps_interrupts(" 24: 0 PCI-MSI"));
    }
}
