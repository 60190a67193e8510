//! Chooses the VMM and the accelerator that a host uses, and says why.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use gpucloud_images::require_program;
use serde::{Deserialize, Serialize};

use super::cloud_hypervisor;
use crate::NetMode;
use crate::gpu::survey::{Card, CardType, Finding, finding};
use crate::qemu_version::QemuVersion;
use crate::sysfs::AMD;

#[cfg(not(feature = "libvirt"))]
pub const NO_LIBVIRT: &str = "this gpucloudd was built without libvirt; build it with --features libvirt";
/// These models fail to initialise unless there is a PCIe root port above them.
const NEED_ROOT_PORTS: [&str; 2] = ["b200", "b300"];
/// AMD's CPUs reserve the addresses from 1012 GiB to 1 TiB, and cloud-hypervisor does not move memory past them. A
/// guest's memory ends 1 GiB above its size, because of the gap below 4 GiB.
const MAX_MEMORY_MIB_BELOW_AMD_HOLE: u32 = 1011 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Accel {
    Kvm,
    Tcg,
}

impl Accel {
    /// Checks the operator's choice, or chooses if `wanted` is `None`.
    pub(crate) fn resolve(wanted: Option<Self>) -> Result<Self> {
        if wanted == Some(Self::Tcg) {
            return Ok(Self::Tcg);
        }
        let Some(obstacle) = Self::kvm_obstacle() else { return Ok(Self::Kvm) };
        if wanted.is_some() {
            bail!("--accel kvm: {obstacle}, or use --accel tcg");
        }
        tracing::warn!("guests will run slowly, under software emulation: {obstacle}");
        Ok(Self::Tcg)
    }

    /// Says why KVM cannot be used, if it cannot.
    ///
    /// The CPU's flags are checked before /dev/kvm is touched. Some sandboxes have that device with no hardware behind
    /// it, and using it there can take the machine down.
    pub(crate) fn kvm_obstacle() -> Option<Finding> {
        if !has_virtualisation(&std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default()) {
            let fix = "Turn on VT-x (Intel) or SVM (AMD) in the firmware";
            return Some(finding("there is no KVM: this CPU shows neither vmx nor svm", fix));
        }
        let access = rustix::fs::access("/dev/kvm", rustix::fs::Access::READ_OK | rustix::fs::Access::WRITE_OK);
        let fix = "Load kvm_intel or kvm_amd, and run as root or in the group kvm";
        if access.is_err() {
            return Some(finding("there is no KVM: /dev/kvm is missing or closed to this user", fix));
        }
        None
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Kvm => "kvm",
            Self::Tcg => "tcg",
        }
    }
}

fn has_virtualisation(cpuinfo: &str) -> bool {
    let flags = cpuinfo.lines().find(|line| line.starts_with("flags"));
    flags.is_some_and(|flags| flags.split_whitespace().any(|flag| flag == "vmx" || flag == "svm"))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum VmmKind {
    CloudHypervisor,
    Qemu,
    Libvirt,
}

impl VmmKind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::CloudHypervisor => "cloud-hypervisor",
            Self::Qemu => "qemu",
            Self::Libvirt => "libvirt",
        }
    }

    pub(crate) fn from_name(name: &str) -> Self {
        [Self::CloudHypervisor, Self::Libvirt].into_iter().find(|kind| kind.name() == name).unwrap_or(Self::Qemu)
    }

    /// Says why this VMM cannot serve the host, if it cannot. Serving one of the cards is enough, since QEMU takes the
    /// VMs that have the other cards.
    fn obstacle_for_host(self, accel: Accel, net: NetMode, cards: &[&Card]) -> Option<String> {
        match self {
            Self::Qemu => None,
            Self::CloudHypervisor if accel != Accel::Kvm => Some("needs KVM".into()),
            _ if cards.iter().any(|card| card.card_type == CardType::Emulated) => Some("cannot emulate GPUs".into()),
            _ if net != NetMode::Routed => Some("needs --net routed, and so root".into()),
            // There is an obstacle only if every card has one.
            _ => cards.iter().map(|card| self.obstacle_for_card(card)).collect::<Option<Vec<_>>>()?.pop(),
        }
    }

    pub(crate) fn obstacle_for_card(self, card: &Card) -> Option<String> {
        let model = &card.model.name;
        if self != Self::CloudHypervisor {
            None
        } else if NEED_ROOT_PORTS.iter().any(|name| model.starts_with(name)) {
            Some(format!("has no PCIe root ports, which the {model} needs"))
        } else if card.physical.id.starts_with(AMD) {
            Some(format!("has no PCIe root ports, which the {model} needs for ROCm's atomic operations"))
        } else if matches!(card.card_type, CardType::Mediated | CardType::VendorVirtual) {
            Some(format!("is not known to work with vGPUs such as the {model}"))
        } else {
            None
        }
    }

    pub(crate) fn obstacle_for_memory(self, memory_mib: u32, is_amd_cpu: bool) -> Option<String> {
        let is_too_large = self == Self::CloudHypervisor && is_amd_cpu && memory_mib > MAX_MEMORY_MIB_BELOW_AMD_HOLE;
        if is_too_large { Some("cannot give a guest more than 1011G of memory on an AMD CPU".to_owned()) } else { None }
    }
}

/// A VMM that is installed and suits the host.
#[derive(Debug, Clone)]
pub struct SelectedVmm {
    pub kind: VmmKind,
    /// The VMM's path, with links resolved. It is empty for libvirt, which runs a QEMU of its own.
    pub program: PathBuf,
    /// Why this VMM was chosen, for the inventory.
    pub reason: String,
    /// The VMM can tell a guest's driver which cards may copy directly to each other.
    pub has_cliques: bool,
    /// The VMM can save a VM that has shares, if virtiofsd can too.
    pub saves_shares: bool,
}

impl SelectedVmm {
    /// Checks the operator's choice, or chooses if `wanted` is `None`.
    ///
    /// It changes nothing, and runs cloud-hypervisor only where there is KVM.
    pub fn resolve(wanted: Option<VmmKind>, accel: Accel, net: NetMode, cards: &[&Card]) -> Result<Self> {
        let check = |kind: VmmKind| match kind.obstacle_for_host(accel, net, cards) {
            Some(obstacle) => bail!("{} {obstacle}", kind.name()),
            None => Self::find(kind),
        };
        let choice = match wanted {
            Some(kind) => {
                let found = check(kind).with_context(|| format!("--vmm {}", kind.name()))?;
                Self { reason: format!("the operator chose {}", found.reason), ..found }
            }
            None => match check(VmmKind::CloudHypervisor) {
                Ok(found) => {
                    Self { reason: format!("there is KVM, and {} suits this host's cards", found.reason), ..found }
                }
                Err(obstacle) => Self { reason: format!("{obstacle:#}"), ..check(VmmKind::Qemu)? },
            },
        };
        require_program("qemu-img", "qemu-utils")?;
        Ok(choice)
    }

    /// Finds the installed program. The result's `reason` is only the program's name and version.
    fn find(kind: VmmKind) -> Result<Self> {
        Ok(match kind {
            VmmKind::Qemu => {
                let program = require_program("qemu-system-x86_64", "qemu-system-x86")?.canonicalize()?;
                let version = QemuVersion::of(&program)?;
                Self {
                    kind,
                    program,
                    reason: version.to_string(),
                    has_cliques: version >= QemuVersion::WITH_CLIQUES,
                    saves_shares: version >= QemuVersion::WITH_SAVED_SHARES,
                }
            }
            VmmKind::CloudHypervisor => {
                let (program, reason) = cloud_hypervisor::find()?;
                Self { kind, program, reason, has_cliques: true, saves_shares: false }
            }
            #[cfg(feature = "libvirt")]
            VmmKind::Libvirt => {
                let (reason, qemu) = super::libvirt::versions()?;
                Self {
                    kind,
                    program: PathBuf::new(),
                    reason,
                    has_cliques: qemu >= QemuVersion::WITH_CLIQUES,
                    saves_shares: qemu >= QemuVersion::WITH_SAVED_SHARES,
                }
            }
            #[cfg(not(feature = "libvirt"))]
            VmmKind::Libvirt => bail!(NO_LIBVIRT),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_cpu_flag_counts_as_virtualisation() {
        let with = |flags| has_virtualisation(&format!("model name : vmx\nflags\t: fpu {flags} lm\n"));
        assert_eq!(["vmx", "svm", "svm_lock hypervisor"].map(with), [true, true, false]);
    }

    fn card(name: &str, pci_id: &str, card_type: CardType) -> Card {
        let mut card = Card { card_type, ..Card::default() };
        card.model.name = name.to_owned();
        card.physical.id = pci_id.to_owned();
        card
    }

    #[test]
    fn cloud_hypervisor_is_passed_over_for_cards_that_it_does_not_suit() {
        let obstacle = |cards: &[&Card]| {
            VmmKind::CloudHypervisor.obstacle_for_host(Accel::Kvm, NetMode::Routed, cards).unwrap_or_default()
        };
        let h100 = card("h100-pcie", "10de:2331", CardType::Whole);
        let mi300x = card("mi300x", "1002:74a1", CardType::Whole);
        assert_eq!(obstacle(&[]), "");
        assert_eq!(obstacle(&[&h100]), "");
        assert!(obstacle(&[&mi300x]).contains("atomic"));
        assert_eq!(obstacle(&[&h100, &mi300x]), "", "QEMU takes only the VMs with the AMD card");
        assert!(obstacle(&[&card("b200", "10de:2901", CardType::Whole)]).contains("root ports"));
        assert!(obstacle(&[&card("vgpu-a40-8q", "10de:2235", CardType::Mediated)]).contains("vGPUs"));
        assert!(obstacle(&[&card("a6000", "", CardType::Emulated)]).contains("cannot emulate"));
    }

    #[test]
    fn cloud_hypervisor_is_passed_over_for_a_terabyte_on_an_amd_cpu() {
        let is_refused = |kind: VmmKind, gib: u32, is_amd| kind.obstacle_for_memory(gib << 10, is_amd).is_some();
        assert!(is_refused(VmmKind::CloudHypervisor, 1900, true));
        assert!(!is_refused(VmmKind::CloudHypervisor, 1000, true));
        assert!(!is_refused(VmmKind::CloudHypervisor, 1900, false));
        assert!(!is_refused(VmmKind::Qemu, 1900, true));
    }
}
