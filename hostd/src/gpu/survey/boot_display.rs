//! Checks for the card that shows the host's console. That card stays with the host unless the operator gives it up.

use super::{AcceptedRisks, Card, finding};
use crate::sysfs::{Function, read_number};

pub fn check(card: &mut Card, devices: &[Function], leeway: AcceptedRisks) {
    if read_number(&card.dir, "boot_vga") != Some(1) {
        return;
    }
    let (own, others): (Vec<_>, Vec<_>) = devices.iter().partition(|device| card.functions.contains(&device.address));
    let ids: Vec<_> = own.iter().map(|function| function.id.as_str()).collect();
    let twin = others.iter().find(|other| ids.contains(&other.id.as_str()));

    let free_the_console = "boot with initcall_blacklist=sysfb_init video=efifb:off";
    let steps = match twin {
        None => format!("{free_the_console} vfio-pci.ids={}", ids.join(",")),
        Some(twin) => {
            let set_override = |function: &&Function| format!("`driverctl set-override {} vfio-pci`", function.address);
            let commands: Vec<_> = own.iter().map(set_override).collect();
            format!(
                "{free_the_console}, and keep the host's driver off this card by its address, with {}. Do not use \
                 vfio-pci.ids, which would also take {}",
                commands.join(" and "),
                twin.address
            )
        }
    };
    let steps = format!("{steps}. The host then has no console on this card");

    if leeway.take_boot_display {
        card.warnings.push(finding("it is the boot display", format!("If a guest cannot use it, {steps}")));
    } else {
        card.problems.push(finding(
            "it is the boot display, which shows the host's console",
            format!(
                "Leave it to the host: --gpus all skips it, and takes the other cards by their addresses. To pass it \
                 through, make another display the primary one in the firmware. Or add --take-boot-display, and {steps}"
            ),
        ));
    }
}
