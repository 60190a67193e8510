//! Tests of cards that misbehave, cannot be cleaned or are cut into slices. None of this depends on the VMM.

use gpucloud_integration::{Rig, eventually};
use serde_json::json;

use super::SMALL;

#[track_caller]
fn assert_quarantined(rig: &Rig, address: &str, cause: &str) {
    let gpu = rig.await_gpu(address, "QUARANTINED");
    assert!(gpu["reason"].as_str().unwrap().contains(cause), "{gpu}");
}

#[test]
fn a_card_that_fails_is_quarantined_until_it_passes_again() {
    // The third card is on the root bus, where nothing can reset it.
    let rig = Rig::boot_in_real_time(&format!("{} -device bochs-display,bus=pcie.0,addr=10.0,romfile=", Rig::cards(2)));
    let second_function = "/sys/bus/pci/devices/0000:01:00.1/driver_override";
    rig.sh(&format!("touch stuck; mount --bind -o ro stuck {second_function}")).ok();
    rig.up("--gpus all");
    assert_quarantined(&rig, "00:10.0", "the reset failed");
    assert_quarantined(&rig, "01:00.0", "cannot be bound");
    assert_eq!(rig.drivers("01:00.0 01:00.1"), "pci-pf-stub none");

    // Writing to a pipe that nobody reads blocks, as an unbind from a busy driver does.
    rig.sh(&format!("umount {second_function}; mkfifo pipe; mount --bind pipe {second_function}")).ok();
    rig.ctl("gpu release 01:00.0 --no-wait").ok();
    eventually("the worker blocks", || rig.sh("grep -q wait_for_partner /proc/[0-9]*/wchan 2>/dev/null").succeeded());
    rig.sh(&format!("umount -l {second_function}")).ok();

    // Meanwhile the other cards are served.
    rig.await_gpu("02:00.0", "FREE");
    eventually("an error on its port is counted", || {
        rig.monitor("pcie_aer_inject_error port2 POISON_TLP");
        rig.json("gpu get 02:00.0")["state"] == "QUARANTINED"
    });
    eventually("its deadline passes", || {
        rig.json("gpu get 01:00.0")["reason"].to_string().contains("did not finish within")
    });
    assert_eq!(rig.drivers("01:00.0 01:00.1"), "pci-pf-stub none");
    rig.up("");
    assert_quarantined(&rig, "02:00.0", "uncorrected PCIe errors");
    for card in ["01:00.0", "02:00.0"] {
        assert_eq!(rig.json(&format!("gpu release {card}"))["state"], "FREE");
    }

    // A card that has left the bus stays quarantined until it comes back.
    rig.sh("echo 1 | tee /sys/bus/pci/devices/0000:02:00.?/remove").ok();
    assert_quarantined(&rig, "02:00.0", "gone");
    rig.ctl("gpu release 02:00.0").fails(1, "gone");
    rig.up("");
    assert_eq!(rig.json("status")["free_gpus"], 1);
    rig.sh("echo 1 >/sys/bus/pci/rescan").ok();
    assert_eq!(rig.json("gpu release 02:00.0")["cleaned"], "SCRUBBED");
}

#[test]
fn a_card_that_is_only_reset_stays_with_its_tenant() {
    let rig = Rig::boot(&Rig::cards(1));
    rig.sh("sed -i 's/vram_mib = 16/vram_mib = 64/' cloud.toml").ok();
    rig.up("--gpus all");
    assert_eq!(rig.await_gpu("01:00.0", "FREE")["cleaned"], "RESET");
    let reason =
        "not scrubbed: its largest BAR covers 16M of 64M; it waits for a public image with a driver for the rigcard";
    eventually("it says what it waits for", || rig.json("gpu get 01:00.0")["reason"] == reason);
    rig.ctl("tenant create other").ok();
    let create = |flags: &str| rig.ctl(&format!("vm create {flags} --gpu rigcard {SMALL} --no-wait"));
    create("first --spot").ok();
    eventually("it has the card", || rig.json("gpu get 01:00.0")["bound_to_tenant"] == true);
    create("stranger --tenant other").fails(5, "no capacity");
    rig.ctl("vm delete first -y").ok();
    create("stranger --tenant other").fails(5, "no capacity");
    create("again").ok();
    rig.ctl("vm delete again -y").ok();
    rig.ctl("gpu release 01:00.0 --forget-tenant").ok();
    create("stranger --tenant other").ok();
}

#[test]
fn the_boot_display_is_taken_only_on_request() {
    let rig = Rig::boot(&format!(
        "{} -device pcie-root-port,id=port2,chassis=2 -device VGA,bus=port2,romfile=",
        Rig::cards(1)
    ));
    rig.sh("gpucloudd up --config cloud.toml --gpus 02:00.0").fails(2, "--take-boot-display");
    rig.up("--gpus all");
    rig.await_gpu("01:00.0", "FREE");
    assert_eq!(rig.drivers("01:00.0 02:00.0"), "vfio-pci pci-pf-stub");
    rig.up("--gpus 02:00.0 --take-boot-display");
    assert_eq!(rig.await_gpu("02:00.0", "FREE")["cleaned"], "SCRUBBED");
    eventually("the card that is no longer named is the host's", || {
        rig.drivers("01:00.0 02:00.0") == "pci-pf-stub vfio-pci"
    });
}

/// No GPU with SR-IOV can be emulated, so an NVMe controller that the catalogue names stands in.
#[test]
fn a_virtual_function_is_a_model_of_its_own() {
    let rig = Rig::boot(
        "-device pcie-root-port,id=port1,chassis=1 -device nvme-subsys,id=subsystem \
         -device nvme,bus=port1,serial=1,subsys=subsystem,sriov_max_vfs=2,sriov_vq_flexible=4,sriov_vi_flexible=2",
    );
    rig.sh("sed -i 's/1234:1111/1b36:0010/' cloud.toml; cd /sys/bus/pci/devices/0000:01:00.0
        echo 0 >sriov_drivers_autoprobe; echo 2 >sriov_numvfs; echo 1 >sriov_drivers_autoprobe")
        .ok();
    rig.up("--gpus all");
    rig.ctl(&format!("vm create --gpu rigcard {SMALL}")).fails(5, "vf-rigcardx2");
    let vm = rig.json(&format!("vm create slice --gpu vf-rigcard {SMALL}"));
    assert_eq!(vm["gpus"], json!([{"model": "vf-rigcard", "address": "0000:01:00.1", "kind": "REAL"}]));
    assert_eq!(rig.ssh("slice", "lspci -d 1b36:0010 | wc -l"), "1");
    rig.ctl("vm delete slice -y").ok();
    let gpu = rig.json("gpu get 01:00.1");
    assert_eq!(json!([gpu["state"], gpu["slice"], gpu["cleaned"]]), json!(["FREE", true, "RESET"]));
    assert_eq!(rig.drivers("01:00.0 01:00.1"), "nvme vfio-pci");
}
