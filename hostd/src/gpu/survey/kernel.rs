//! Checks the kernel settings that decide whether a guest's DMA and interrupts stay its own, and whether a card can be
//! reset.

use std::path::Path;

use super::facts::HostFacts;
use super::{AcceptedRisks, Card, CardType, Survey, finding};
use crate::sysfs::{self, AMD, read_value};

/// The AMD cards that need the vendor-reset module, by the start of their device id: Polaris, Vega 10 and 20, MI100,
/// and Navi 10, 12 and 14.
const NEED_VENDOR_RESET: [&str; 15] =
    ["67c", "67d", "67e", "67f", "698", "699", "6fdf", "686", "687", "66a", "738", "7390", "731", "734", "736"];

/// Runs the checks that a sysfs tree alone can answer.
pub fn check_vfio_modes(survey: &mut Survey, root: &Path) {
    let is_on = |module: &str, name| {
        read_value(&root.join("module").join(module).join("parameters"), name).is_some_and(|setting| setting == "Y")
    };
    if is_on("vfio", "enable_unsafe_noiommu_mode") {
        survey.problems.push(finding(
            "VFIO is in no-IOMMU mode, in which a guest's card can read all of the host's memory",
            "Remove enable_unsafe_noiommu_mode from the kernel's arguments and /etc/modprobe.d, and reboot",
        ));
    }
    if is_on("vfio_iommu_type1", "allow_unsafe_interrupts") {
        survey.problems.push(finding(
            "VFIO allows unsafe interrupts, with which a guest's card can attack the host",
            "Remove allow_unsafe_interrupts from the kernel's arguments and /etc/modprobe.d, and reboot",
        ));
    }
}

/// Runs the checks that need more than the sysfs tree at `root`.
pub fn check_kernel(survey: &mut Survey, root: &Path, facts: &HostFacts, leeway: AcceptedRisks) {
    if facts.kernel_arguments.iter().any(|word| word.replace('-', "_").starts_with("pcie_acs_override=")) {
        let message =
            "pcie_acs_override splits IOMMU groups without isolating them, so one guest's card can reach another's";
        if leeway.allow_acs_override {
            survey.warnings.push(finding(message, "Put only people who trust each other on this host"))
        } else {
            survey.problems.push(finding(
                message,
                "Remove it from the kernel's arguments. If all users of this host trust each other, add \
                 --allow-acs-override instead",
            ))
        }
    }
    let has_iommu = !sysfs::list_dir(&root.join("class/iommu")).is_empty();
    if has_iommu && !facts.remaps_interrupts {
        survey.problems.push(finding(
            "interrupt remapping is off, so VFIO refuses every card",
            "Turn on interrupt remapping and x2APIC in the firmware, and remove intremap=off or nointremap from the \
             kernel's arguments",
        ));
    }
    for card in survey.cards.iter_mut().filter(|card| card.card_type == CardType::Whole) {
        check_vendor_reset(card, root);
    }
    if !facts.has_vfio_pci {
        survey.problems.push(finding(
            "the kernel's vfio-pci driver is not loaded, and modprobe cannot find it",
            "Install kmod and your distribution's generic kernel, and reboot into it",
        ));
    }
}

/// Some AMD cards can be reset only by the vendor-reset module.
fn check_vendor_reset(card: &mut Card, root: &Path) {
    let device = card.physical.id.strip_prefix(AMD).unwrap_or_default();
    // Kernels before 5.15 have no such file, and use the module by themselves.
    let is_chosen = read_value(&card.dir, "reset_method").is_none_or(|methods| methods.starts_with("device_specific"));
    let is_set_up = root.join("module/vendor_reset").exists() && is_chosen;
    if NEED_VENDOR_RESET.iter().any(|start| device.starts_with(start)) && !is_set_up {
        card.problems.push(finding(
            "this AMD card does not come back from a standard reset",
            format!(
                "Install and load the vendor-reset module, and have udev write device_specific to \
                 /sys/bus/pci/devices/{}/reset_method",
                card.address
            ),
        ));
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::sysfs::Function;

    fn sound() -> HostFacts {
        HostFacts { remaps_interrupts: true, has_vfio_pci: true, ..HostFacts::default() }
    }

    fn problems(files: &[(&str, &str)], facts: &HostFacts, leeway: AcceptedRisks) -> String {
        let root = tempfile::tempdir().unwrap();
        for (name, content) in [("class/iommu/dmar0", "")].iter().chain(files) {
            fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), content).unwrap();
        }
        let physical = Function { id: read_value(root.path(), "card/id").unwrap_or_default(), ..Function::default() };
        let card = Card { card_type: CardType::Whole, dir: root.path().join("card"), physical, ..Card::default() };
        let mut survey = Survey { cards: vec![card], ..Survey::default() };
        check_kernel(&mut survey, root.path(), facts, leeway);
        survey.obstacle(&survey.cards[0]).map(ToString::to_string).unwrap_or_default()
    }

    #[test]
    fn each_unsafe_kernel_setting_is_an_obstacle() {
        let strict = |facts: &HostFacts| problems(&[], facts, AcceptedRisks::default());
        let acs = HostFacts { kernel_arguments: vec!["pcie_acs_override=downstream".into()], ..sound() };
        assert!(strict(&acs).contains("--allow-acs-override"));
        assert_eq!(problems(&[], &acs, AcceptedRisks { allow_acs_override: true, ..AcceptedRisks::default() }), "");
        assert!(strict(&HostFacts { remaps_interrupts: false, ..sound() }).contains("interrupt remapping"));
        assert!(strict(&HostFacts { has_vfio_pci: false, ..sound() }).contains("vfio-pci"));

        let with = |files: &[(&str, &str)]| problems(files, &sound(), AcceptedRisks::default());
        let mi50 =
            |method| with(&[("card/id", "1002:66a1"), ("module/vendor_reset/x", ""), ("card/reset_method", method)]);
        assert_eq!(with(&[("card/id", "1002:73a3")]), "");
        assert!(with(&[("card/id", "1002:66a1")]).contains("vendor-reset"));
        assert!(mi50("bus").contains("device_specific"));
        assert_eq!(mi50("device_specific"), "");
    }
}
