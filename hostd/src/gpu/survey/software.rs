//! Warns about software that is missing or too old for a guest to make full use of a card.

use super::facts::HostFacts;
use super::{Card, CardType, Survey, finding};
use crate::qemu_version::QemuVersion;
use crate::sysfs::AMD;

/// The first kernel whose VFIO tells QEMU which PCIe atomics a card can use.
const KERNEL_WITH_ATOMICS: (u32, u32) = (6, 5);

pub fn check_guest_drivers(cards: &mut [Card]) {
    for card in cards.iter_mut().filter(|card| matches!(card.card_type, CardType::Mediated | CardType::VendorVirtual)) {
        card.warnings.push(finding(
            "it is a vGPU, which works only with NVIDIA's vGPU guest driver, and no built-in image has that driver",
            "Build an image from a recipe that installs the guest driver and has generations = [\"vGPU\"]",
        ));
    }
}

pub fn check_versions(survey: &mut Survey, facts: &HostFacts) {
    let qemu = facts.qemu_version();
    if qemu.is_none() && !survey.cards.is_empty() {
        survey.warnings.push(finding(
            "QEMU is missing or does not run. Scrub VMs, AMD cards, vGPUs, the B200 and the B300 need it, even where \
             cloud-hypervisor runs the other VMs",
            "Install it: sudo apt-get install qemu-system-x86",
        ));
    }
    let upgrade = |version: QemuVersion| format!("Install {version} or later. Debian 13 and Ubuntu 24.04 have one");

    let peers: Vec<_> = survey.cards.iter().filter(|card| card.switch.is_some() && card.has_peer_to_peer()).collect();
    let shares_a_switch = |card: &&Card| peers.iter().filter(|peer| peer.switch == card.switch).count() > 1;
    if let Some(qemu) = qemu
        && qemu < QemuVersion::WITH_CLIQUES
        && peers.iter().any(shares_a_switch)
    {
        survey.warnings.push(finding(
            format!("{qemu} cannot form GPUDirect cliques, so its guests' cards copy to each other through RAM"),
            upgrade(QemuVersion::WITH_CLIQUES),
        ));
    }

    for card in survey.cards.iter_mut().filter(|card| card.physical.id.starts_with(AMD)) {
        if let Some(qemu) = qemu.filter(|qemu| *qemu < QemuVersion::WITH_PCIE_ATOMICS) {
            card.warnings.push(finding(
                format!("ROCm needs PCIe atomics, which {qemu} does not offer to a guest"),
                upgrade(QemuVersion::WITH_PCIE_ATOMICS),
            ));
        }
        if let Some((major, minor)) = facts.kernel.filter(|kernel| *kernel < KERNEL_WITH_ATOMICS) {
            card.warnings.push(finding(
                format!("ROCm needs PCIe atomics, which VFIO in Linux {major}.{minor} does not report to QEMU"),
                "Boot the host with Linux 6.5 or later, unless your distribution has backported the capability",
            ));
        }
    }
}
