//! Tests what every VMM back end must do. Most of the checks are those of `gpucloudd selftest`, which an operator runs
//! on real cards.

use gpucloud_integration::{Rig, eventually};
use serde_json::{Value, json};

use super::{SMALL, for_each_vmm};

fn outcomes(report: &Value, name: &str) -> Vec<String> {
    let named = report["checks"].as_array().unwrap().iter().filter(|check| check["name"] == name);
    named.map(|check| check["outcome"].as_str().unwrap().to_owned()).collect()
}

for_each_vmm!(the_selftest_passes_and_fails_without_the_scrub);
fn the_selftest_passes_and_fails_without_the_scrub(vmm: &str) {
    let rig = Rig::for_vmm(vmm, &Rig::cards(2));
    // When cloud-hypervisor is installed, `auto` must pick it.
    let choice = if vmm == "cloud-hypervisor" { "auto" } else { vmm };
    let selftest =
        |flags| rig.sh(&format!("gpucloudd selftest --config cloud.toml --work-dir . --vmm {choice} -o json {flags}"));

    let report = selftest("").json();
    assert_eq!(json!([report["vmm"], report["passed"]]), json!([vmm, true]));
    for (check, times) in [
        ("clean", 4),
        ("handover", 1),
        ("own cards only", 2),
        ("console", 1),
        ("host share", 1),
        ("kill in reset", 1),
        ("kill in scrub", 1),
        ("kill in assignment", 1),
        ("outlives the daemon", 1),
        ("power button", 1),
        ("memory", 2),
        ("give back", 1),
    ] {
        assert_eq!(outcomes(&report, check), vec!["passed"; times], "{check}: {report:#}");
    }

    // Without the scrub, exactly the check of the card's memory fails.
    let unscrubbed = selftest("--no-scrub --gpus 01:00.0");
    let report: Value = serde_json::from_str(&unscrubbed.stdout).unwrap_or_else(|_| panic!("{unscrubbed:?}"));
    let failed: Vec<_> =
        report["checks"].as_array().unwrap().iter().filter(|check| check["outcome"] == "failed").collect();
    let leak = json!({"name": "memory", "outcome": "failed", "detail": "0000:01:00.0: the next tenant reads the last one's pattern"});
    assert_eq!((unscrubbed.code, failed), (Some(1), vec![&leak]));
}

for_each_vmm!(a_vmm_is_confined_and_its_tenant_hears_of_a_lost_card);
fn a_vmm_is_confined_and_its_tenant_hears_of_a_lost_card(vmm: &str) {
    let rig = Rig::for_vmm(vmm, &Rig::cards(2));
    if vmm == "libvirt" {
        let foreign = "<domain type='kvm'><name>foreign</name><memory>65536</memory><os><type>hvm</type></os></domain>";
        rig.sh(&format!("echo \"{foreign}\" | virsh create --paused /dev/stdin")).ok();
    }
    rig.up(&format!("--gpus all --vmm {vmm}"));
    rig.ctl(&format!("vm create first --gpu rigcard {SMALL}")).ok();
    check_confinement(&rig);

    check_vm_survives_full_disk(&rig);

    // A guest that reboots itself keeps its disk and its card.
    let boot_id = "cat /proc/sys/kernel/random/boot_id";
    let before =
        rig.ssh("first", &format!("echo kept >file; {boot_id}; sudo systemd-run -q --on-active=1 --timer-property=AccuracySec=1 systemctl reboot"));
    eventually("the guest has rebooted itself", || {
        let now = rig.ctl(&format!("vm ssh first -- {boot_id}"));
        now.succeeded() && now.stdout.trim() != before
    });
    assert_eq!(rig.ssh("first", "cat file; lspci -d 1234:1111 | wc -l"), "kept\n1");

    // A free card that is unplugged is quarantined.
    rig.monitor("device_del card2");
    assert_eq!(rig.await_gpu("02:00.0", "QUARANTINED")["reason"], "it is gone from the PCI bus");
    assert_eq!(rig.json("status")["free_gpus"], 0);
    rig.ctl(&format!("vm create second --gpu rigcard {SMALL}")).fails(5, "no capacity");

    // Cutting the port's link is what a card that falls off the bus looks like.
    rig.sh("setpci -s $(basename $(dirname $(readlink /sys/bus/pci/devices/0000:01:00.0))) SECONDARY_BUS=0 SUBORDINATE_BUS=0").ok();
    rig.await_gpu("01:00.0", "QUARANTINED");
    assert!(rig.json("vm get first")["warnings"][0].as_str().unwrap().contains("fallen off the bus"));
    eventually("its console shows it", || rig.ctl("vm logs first").ok().contains("0000:01:00.0 is quarantined"));

    // Nothing outlives a keeper, however that ends.
    rig.sh("kill -9 $(head -c99 data/host/vms/*/keeper.identity | tail -n1 | cut -d' ' -f1)").ok();
    eventually("the VM has failed", || rig.json("vm get first")["state"] == "FAILED");
    let left = "ps -eo uid= | awk '$1 > 1000000000'; ls -A /run/gpucloud/stages 2>/dev/null || true
        find /sys/fs/cgroup/gpucloud -mindepth 1 -type d";
    assert_eq!(rig.sh(left).ok(), "");
    if vmm == "libvirt" {
        assert_eq!(rig.sh("virsh list --all --name").ok(), "foreign");
    }
}

fn check_confinement(rig: &Rig) {
    let vmm = format!("/proc/{}", rig.sh("ps -eo uid=,pid= | awk '$1 > 1000000000 { print $2 }'").ok());
    let status = rig.sh(&format!("cat {vmm}/task/*/status | grep -E '^(CapEff|Seccomp):' | sort -u | xargs")).ok();
    assert!(status.starts_with("CapEff: 0000000000000000 Seccomp:") && status.ends_with("Seccomp: 2"), "{status}");
    let group = rig.sh("basename $(readlink /sys/bus/pci/devices/0000:01:00.0/iommu_group)").ok();
    assert_eq!(rig.sh(&format!("ls {vmm}/root/dev/vfio | xargs")).ok(), format!("{group} vfio"));

    let as_vmm = |script: &str| {
        let identity = format!("-S $(stat -c %u {vmm}) -G $(stat -c %g {vmm})");
        rig.sh(&format!("nsenter -t $(basename {vmm}) -m -r {identity} sh -c '{script}'")).succeeded()
    };
    assert!(as_vmm("test -w /dev/vfio/vfio"));
    assert!(!as_vmm("ls /mnt/data/host") && !as_vmm("cat /etc/shadow") && !as_vmm("cat /dev/vda"));

    let limits = format!(
        "c=/sys/fs/cgroup$(cut -d: -f3 {vmm}/cgroup); until [ $(cat $c/memory.max 2>/dev/null || echo max) != max ]; do c=$(dirname $c); done
         echo $(($(cat $c/memory.max) >> 20)) $(cat $c/cpu.max)"
    );
    assert_eq!(rig.sh(&limits).ok(), "1296 200000 100000");
}

fn check_vm_survives_full_disk(rig: &Rig) {
    let writer = "until [ -e /run/enough ]; do head -c 300K /dev/zero >>/written; sync /written; echo wrote >/dev/ttyS0; sleep .3; done";
    rig.ssh("first", &format!("sudo systemd-run -qu writer sh -ec \"{writer}\""));
    let writes = || rig.sh("grep -c wrote data/host/vms/*/console.log || true").ok();
    eventually("it writes", || writes() != "0");
    // Root's reserve stays, so the daemon goes on.
    rig.sh("fallocate -l $(($(stat -fc %a*%S .) + 100000000)) filler").ok();
    let mut paused_at = String::new();
    eventually("it has stopped writing", || {
        paused_at = writes();
        rig.sh("sleep 7").ok();
        writes() == paused_at
    });
    rig.sh("rm filler").ok();
    eventually("it goes on", || writes() != paused_at);
    assert_eq!(
        rig.ssh(
            "first",
            "systemctl is-active writer; sudo touch /run/enough; sudo dmesg | grep -c \"I/O error\" || true"
        ),
        "active\n0"
    );
}
