//! A host that systemd really reboots, and one that really loses power.

use gpucloud_integration::{Rig, eventually};

use super::SMALL;

/// As in docs/cluster.md.
const UNIT: &str = "[Unit]
After=network.target
RequiresMountsFor=/mnt
[Service]
WorkingDirectory=/mnt
ExecStartPre=-/sbin/modprobe -qa kvm_intel kvm_amd
ExecStart=/mnt/gpucloudd up --data-dir data --config cloud.toml --gpus all
StandardError=append:/mnt/daemon.log
KillMode=process
TimeoutStopSec=120
[Install]
WantedBy=multi-user.target";
const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";

#[test]
fn guests_are_shut_down_first_and_on_demand_vms_come_back() {
    let mut rig = Rig::boot(&Rig::cards(1));
    rig.sh(&format!("echo '{UNIT}' >/etc/systemd/system/gpucloud.service; systemctl enable --now gpucloud; sync")).ok();
    let await_cloud = |rig: &Rig| eventually("the cloud answers", || rig.ctl("status").succeeded());
    await_cloud(&rig);
    rig.ctl(&format!("vm create steady --gpu rigcard --vcpus 1 {SMALL}")).ok();
    rig.ssh("steady", "sudo systemctl is-system-running --wait; echo unsynced >file");

    let boot = rig.sh(BOOT_ID).ok();
    rig.sh("systemd-run -q --on-active=1 --timer-property=AccuracySec=1 systemctl reboot").ok();
    eventually("it has rebooted", || Some(rig.sh(BOOT_ID)).is_some_and(|now| now.succeeded() && now.ok() != boot));
    rig.await_boot();
    rig.sh("grep 'VMs shut down: 1' daemon.log").ok();
    let comes_back = |rig: &Rig| {
        await_cloud(rig);
        assert_eq!(rig.json("host get rig")["accel"], "kvm");
        eventually("the VM is up again", || rig.ctl("vm ssh steady -- true").succeeded());
        assert_eq!(rig.ssh("steady", "cat file; lspci -d 1234:1111 | wc -l"), "unsynced\n1");
    };
    comes_back(&rig);

    rig.monitor("system_reset");
    rig.await_boot();
    comes_back(&rig);
}
