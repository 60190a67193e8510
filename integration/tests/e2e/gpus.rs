//! Tests of what an operator can do with GPUs, and of what a guest can and cannot do to its host.

use gpucloud_integration::{Cloud, Sandbox, eventually};
use serde_json::json;

#[test]
fn a_quarantined_gpu_gets_no_new_vm_and_a_reservation_on_it_moves() {
    let mut cloud = Cloud::simulated("a,t4,1,4,4096\nb,t4,1,4,4096", "--spot-notice 1h");
    cloud.ctl("gpu quarantine sim-00").fails(2, "several hosts");
    cloud.ctl("gpu quarantine a/sim-07").fails(3, "no GPU");
    assert_eq!(cloud.json("gpu quarantine b/sim-00")["state"], "QUARANTINED");
    assert_eq!(cloud.json("vm create spot --gpu t4 --spot")["host"], "a");
    assert_eq!(cloud.json("vm create urgent --gpu t4 --no-wait")["host"], "a");
    cloud.kill();
    cloud.start("");
    assert_eq!((cloud.json("gpu get b/sim-00")["reason"].take(), cloud.free_gpus()), ("by the operator".into(), 0));

    assert_eq!(cloud.json("gpu release b/sim-00")["state"], "FREE");
    cloud.ctl("gpu quarantine a/sim-00 --reason smoke").ok();
    assert_eq!(cloud.json("vm wait urgent")["host"], "b");
    eventually("its holder is told", || {
        cloud.json("vm get spot")["warnings"] == json!(["its GPU sim-00 is quarantined: smoke"])
    });
}

#[test]
fn a_reclaim_stops_an_on_demand_vm_after_its_notice_and_keeps_its_disk() {
    let cloud = Cloud::simulated("a,t4,1,4,4096", "--spot-notice 1s");
    cloud.ctl("vm create it --gpu t4 --spot --on-preempt delete").ok();
    for command in ["vm stop it", "vm update it --on-demand", "vm start it"] {
        cloud.ctl(command).ok();
    }
    cloud.ctl("gpu reclaim sim-00").fails(2, "add -y");
    assert_eq!(cloud.json("gpu reclaim sim-00 -y")["state"], "RECLAIMED");
    let vm = cloud.json("vm get it");
    assert_eq!(json!([vm["state"], vm["reason"]]), json!(["STOPPED", "the operator reclaimed its GPU"]));
    cloud.ctl("vm start it").fails(5, "no capacity");
    cloud.ctl("gpu release sim-00").ok();
    cloud.ctl("vm start it").ok();
}

#[test]
fn bridged_cards_never_go_to_two_tenants() {
    let cloud = Cloud::emulated(Sandbox::enter(), "--emulate-gpus t4x3 --nvlink emu-00+emu-01 --no-egress");
    cloud.ctl("tenant create other").ok();
    cloud.ctl("tenant create other").fails(2, "already exists");
    let create = |flags: &str| cloud.ctl(&format!("vm create {flags} --vcpus 1 --no-wait -o json"));
    // The scheduler would take the single card first, to keep the pair whole.
    cloud.ctl("gpu quarantine emu-02").ok();
    assert_eq!(create("mine --gpu t4").json()["gpus"][0]["address"], "emu-00");
    cloud.ctl("gpu release emu-02").ok();
    create("theirs --gpu t4x2 --tenant other").fails(5, "GPUs free on one host: t4x1");
    assert_eq!(create("theirs --gpu t4 --tenant other").json()["gpus"][0]["address"], "emu-02");
    assert_eq!(create("more --gpu t4").json()["gpus"][0]["address"], "emu-01");
    cloud.ctl("vm get theirs").fails(3, "no VM");
}

#[test]
fn a_guests_word_is_only_a_hint_and_it_cannot_fill_its_host() {
    let sandbox = Sandbox::enter();
    sandbox.sh(
        "mkdir 'data, sets' && echo shared >'data, sets/file' && echo \"host_share = ['sets=data, sets']\" >cloud.toml",
    );
    let mut cloud = Cloud::emulated(sandbox, "--emulate-gpus t4x2 --max-gpu-temp 90 --no-egress --config cloud.toml");
    let id = cloud.json("vm create it --gpu t4x2")["id"].as_str().unwrap().to_owned();
    assert_eq!(
        cloud.ssh("it", "cat /mnt/sets/file; sudo mount -o remount,rw /mnt/sets; ! sudo touch /mnt/sets/x").ok(),
        "shared"
    );
    let keeper = cloud.vmms()[0];
    let vmm = format!("/proc/{}", cloud.sh(&format!("pgrep -P {keeper} qemu")));
    assert_eq!(
        cloud.sh(&format!("[ $(stat -c %u {vmm}) -gt 65535 ]; ls {vmm}/root/dev {vmm}/root/vms/* | grep -v : | xargs")),
        "net null urandom disk.qcow2 handover.img run volumes"
    );

    // A guest that floods its console cannot fill the host's disk, even while no daemon runs.
    eventually("the console has its shell", || cloud.ctl("vm logs it").ok().contains("cloud@it:~$"));
    let log = format!("data/host/vms/{id}/console.log");
    cloud.ssh("it", "sudo systemd-run -q sh -c 'yes flood | head -c 1700000 >/dev/ttyS0'").ok();
    cloud.kill();
    eventually("the flood is through", || cloud.path(&log).metadata().unwrap().len() > 1_700_000);
    assert!(cloud.sh(&format!("du -k {log} | cut -f1")).parse::<u32>().unwrap() < 1300);
    cloud.start("");

    // A guest that floods its agent's port cannot fill the daemon's memory.
    let peak_kib = || {
        cloud.sh(&format!("awk '/VmHWM/ {{ print $2 }}' /proc/{}/status", cloud.daemon_pid())).parse::<u32>().unwrap()
    };
    let before = peak_kib();
    let babble = "sudo sh -ec 'systemctl stop gpucloud-agent; head -c 24M /dev/zero >/dev/virtio-ports/gpucloud.agent
        systemctl start gpucloud-agent'";
    cloud.ssh("it", babble).ok();
    assert!(peak_kib() < before + 12 * 1024);

    // What a guest reports about its GPUs can stop its own VM, but quarantines no card.
    let stand_in = r#"gpu=$(lspci -D -d 1234:1111 | tail -1 | cut -c-12)
        printf '#!/bin/sh\necho "0000%s, 95, 61.7, 100"\n' $gpu | sudo install /dev/stdin /usr/local/bin/nvidia-smi
        echo "NVRM: Xid (PCI:${gpu%.0}): 79, GPU has fallen off the bus." | sudo tee /dev/kmsg"#;
    cloud.ssh("it", stand_in).ok();
    let hints = json!({"temperature_c": 95, "power_watts": 62, "utilization_percent": 100, "xids": [79]});
    eventually("its hints arrive", || cloud.json("gpu get emu-01")["health"] == hints);
    assert_eq!(cloud.json("gpu get emu-00")["health"], json!({"xids": []}));
    assert_eq!(cloud.json("gpu get emu-01")["state"], "ASSIGNED");
    eventually("it is warned", || cloud.json("vm get it")["warnings"].to_string().contains("at 95 C"));
    let stopped = cloud.json("vm wait it --state stopped");
    assert_eq!(stopped["reason"], "stopped because a GPU is at 95 C, and its host's limit is 90 C");
    assert!(cloud.ctl("vm logs it").ok().contains("gpucloud: a GPU is at 95 C"));
    assert_eq!((cloud.free_gpus(), cloud.json("gpu get emu-01")["health"].take()), (2, json!({"xids": []})));

    // The disk gets another backing file, as a VMM that had been taken over could leave it.
    cloud.sh(&format!("qemu-img rebase -u -F raw -b /etc/passwd data/host/vms/{id}/disk.qcow2"));
    cloud.ctl("vm start it").fails(1, "names another file");
}
