//! Tests real VFIO, on the rig's emulated PCI hardware. `full` has the slower tests.

use gpucloud_integration::Rig;
use serde_json::json;

const FUNCTIONS: &str = "01:00.0 01:00.1 02:00.0 02:00.1";
const UNTOUCHED: &str = "pci-pf-stub none pci-pf-stub none";
/// This command reads the first word of card 1's memory, or writes it if a value follows. The card has the same address
/// in its guest.
pub const FIRST_WORD: &str = "sudo setpci -s 01:00.0 COMMAND=2:2 &&
    sudo busybox devmem $(head -1 /sys/bus/pci/devices/0000:01:00.0/resource | cut -c-18) 32";

#[test]
fn a_tenant_reaches_a_passed_through_device_and_leaves_nothing_on_it() {
    let boot_display = "-device pcie-root-port,id=port3,chassis=3 -device VGA,bus=port3,romfile=";
    let rig = Rig::boot(&(Rig::cards(2) + boot_display));
    let doctor = rig.sh("gpucloudd doctor --config cloud.toml -o json").json();
    assert_eq!(json!([doctor["gpus"][1]["usable"], doctor["problems"]]), json!([true, []]));
    assert_eq!(rig.drivers(FUNCTIONS), UNTOUCHED);
    rig.up("--gpus 01:00.0 --require-clean verified");
    let host = rig.json("host get rig");
    assert_eq!(
        json!([host["accel"], host["net"], host["vmm"], host["vmm_reason"], host["gpus"].as_array().unwrap().len()]),
        json!(["kvm", "routed", "qemu", "cloud-hypervisor is not on the PATH", 1])
    );

    let [finding] = &host["findings"].as_array().unwrap()[..] else { panic!("{host}") };
    assert_eq!(
        json!([finding["gpu"], finding["is_problem"], finding["message"]]),
        json!(["0000:03:00.0", true, doctor["gpus"][2]["problems"][0]["message"]])
    );

    let vm = rig.json("vm create tenant --gpu rigcard --memory 512M --disk 2G");
    assert_eq!(vm["gpus"], json!([{"model": "rigcard", "address": "0000:01:00.0", "kind": "REAL"}]));
    assert_eq!(rig.drivers(FUNCTIONS), "vfio-pci vfio-pci pci-pf-stub none");
    rig.sh("gpucloudd up --data-dir other --config cloud.toml --gpus all").fails(1, "another gpucloudd has the GPU");

    // The daemon is killed first, so the rest also shows that a VM with a real device is adopted.
    rig.up("");
    let seen =
        rig.ssh("tenant", &format!("lspci -n -s 01:00 | cut -d\" \" -f3; {FIRST_WORD} 0xC0FFEE42; {FIRST_WORD}"));
    assert_eq!(seen, "1234:1111\n8086:293e\n0xC0FFEE42");
    assert_eq!(rig.ssh("tenant", "grep -cwE \"vmx|svm\" /proc/cpuinfo || true"), "0");
    rig.ctl("vm stop tenant --force").ok();
    let gpu = rig.json("gpu get 01:00.0");
    assert_eq!(json!([gpu["state"], gpu["cleaned"]]), json!(["FREE", "VERIFIED"]));

    // A reclaimed card goes back to the host's driver, without the tenant's word in its memory.
    assert_eq!(rig.json("gpu reclaim 01:00.0")["state"], "RECLAIMED");
    assert_eq!((rig.drivers(FUNCTIONS).as_str(), rig.sh(FIRST_WORD).ok().as_str()), (UNTOUCHED, "0x00000000"));
    rig.ctl("vm start tenant").fails(5, "no capacity");
    assert_eq!(rig.json("gpu release 01:00.0")["state"], "FREE");
    rig.sh("gpucloudd down --data-dir data").ok();
    assert_eq!(rig.drivers(FUNCTIONS), UNTOUCHED);
}
