//! Tests with real VMs on hosts that come and go.

use std::fs::File;
use std::os::unix::fs::FileExt;

use gpucloud_integration::{Machines, built_image, eventually, run};
use rustix::process::Signal;

use super::await_ready_hosts;

const EMULATED: &str = "--accel tcg --no-egress --emulate-gpus";
const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";

#[test]
fn one_machine_grows_into_a_cluster_and_its_vms_notice_nothing() {
    let mut cloud = Machines::on_a_lan();
    cloud.copy_image("base", "cache");
    let listen = cloud.endpoint("c1");
    cloud.start("c1", &format!("up --name c1 --listen {listen} --image-cache cache {EMULATED} t4"));
    cloud.ctl("vm create old --gpu t4 --vcpus 1").ok();
    let old_boot = cloud.ssh("old", BOOT_ID).ok();
    cloud.add_controller("c2");
    cloud.add_controller("c3");

    // SSH, logs and the console reach a VM behind NAT through any controller.
    join_host_behind_nat_and_check_image_fetch(&mut cloud);
    let new = cloud.json("vm create new --gpu a6000x2 --vcpus 1");
    assert!(new["host"] == "home" && new["image_digest"] == cloud.json("vm get old")["image_digest"], "{new}");
    for name in Machines::CONTROLLERS {
        assert_eq!(cloud.ctl_at(name, "vm ssh new -- hostname").ok(), "new");
    }
    eventually("the console has a prompt", || cloud.ctl_at("c2", "vm logs new").ok().contains("cloud@new:~$"));
    cloud.write("typed", "echo $((6 * 7))th\n");
    let mut console = cloud.gcloudctl("--endpoint 10.9.0.3 vm console new");
    run(console.stdin(File::open(cloud.path("typed")).unwrap())).ok();
    eventually("its answer is in the log", || cloud.ctl("vm logs new").ok().contains("42th"));

    // The VMs keep running while controllers die.
    let new_boot = cloud.ssh("new", BOOT_ID).ok();
    cloud.kill("c1");
    assert_eq!(cloud.ssh("new", BOOT_ID).ok(), new_boot);
    cloud.kill("c2");
    cloud.kill("c3");
    cloud.ctl("vm list").fails(7, "cannot reach a controller");
    // A host that restarts meanwhile keeps its VMs too.
    cloud.spawn("home", "host");
    cloud.await_log("home", "no link to a controller");
    cloud.spawn("c2", "controller");
    cloud.start("c1", "up");
    await_ready_hosts(&cloud, 2);
    assert_eq!(["old", "new"].map(|vm| cloud.ssh(vm, BOOT_ID).ok()), [old_boot, new_boot.clone()]);

    // The VM of a removed host is given up, and is found again when the host rejoins.
    cloud.ctl("host remove home --force -y").ok();
    cloud.await_failure("home", "has been removed from the cloud");
    assert_eq!(cloud.state("new"), "FAILED");
    cloud.ssh("new", "true").fails(1, "was removed");
    cloud.start("home", &format!("host --join {}", cloud.join_token("host")));
    eventually("it runs again", || cloud.state("new") == "RUNNING");
    assert_eq!(cloud.ssh("new", BOOT_ID).ok(), new_boot);
}

fn join_host_behind_nat_and_check_image_fetch(cloud: &mut Machines) {
    cloud.put_behind_nat("home");
    // The link is so slow that the fetch can be cut short.
    cloud.sh("tc qdisc add dev to-home root tbf rate 80mbit burst 64k latency 50ms");
    let token = cloud.join_token("host");
    cloud.start("home", &format!("host --name home --image-cache empty {EMULATED} a6000x2 --join {token}"));
    let root = built_image("base").root;
    let partial = cloud.path(&format!("home/host/images/{root}.part"));
    eventually("a part has come", || partial.metadata().is_ok_and(|file| file.len() > 4 << 20));
    cloud.kill("home");
    cloud.sh("tc qdisc del dev to-home root");
    File::options().write(true).open(&partial).unwrap().write_all_at(b"rot", 2000).unwrap();
    let length = partial.metadata().unwrap().len();

    // The host resumes the fetch, notices the damage, and ends with a whole image.
    cloud.start("home", "host");
    cloud.await_log("home", &format!("fetching {root} from byte {length} of"));
    cloud.await_log("home", &format!("does not have the digest {root}"));
    eventually("it has come whole", || partial.with_extension("").exists());
    cloud.sh(&format!("cmp home/host/images/{root} cache/blobs/{root}"));
}

#[test]
fn after_a_shutdown_or_a_power_cut_on_demand_vms_start_again_and_spot_vms_are_preempted() {
    let mut cloud = Machines::on_loopback();
    built_image("base");
    cloud.start("c1", "controller");
    cloud.start("h", &format!("host {EMULATED} t4x2 --join {}", cloud.join_token("host")));
    cloud.ctl("vm create steady --gpu t4 --vcpus 1 --no-wait").ok();
    cloud.ctl("vm create spot --gpu t4 --vcpus 1 --spot").ok();
    let first_boot = cloud.ssh("steady", &format!("echo synced >file; sync; {BOOT_ID}")).ok();
    let comes_back = |cloud: &mut Machines, cause: &str| {
        cloud.start("h", "host");
        assert_eq!(cloud.json("vm wait spot --state stopped")["reason"], format!("preempted: {cause}"));
        eventually("it is up again", || cloud.ssh("steady", "true").succeeded());
        assert_eq!((cloud.state("steady"), cloud.free_gpus()), ("RUNNING".into(), 1));
    };

    cloud.cut_power("h");
    comes_back(&mut cloud, "it went off while its host was down");
    assert_ne!(cloud.ssh("steady", BOOT_ID).ok(), first_boot);

    cloud.ctl("vm start spot").ok();
    // A guest that is still booting does not hear its power button.
    cloud.ssh("spot", "sudo systemctl is-system-running --wait; true").ok();
    cloud.ssh("steady", "sudo systemctl is-system-running --wait; echo unsynced >>file").ok();
    // This script answers as systemd does while it takes the machine down. `full::packages` has the real systemd.
    cloud.sh("mkdir bin; printf '#!/bin/sh\\necho stopping\\nexit 1\\n' >bin/systemctl; chmod +x bin/systemctl");
    cloud.signal("h", Signal::TERM);
    cloud.await_log("h", "VMs shut down: 2");
    assert_eq!(cloud.sh("grep -l 'reboot: Power down' h/host/vms/*/console.log | wc -l"), "2");
    comes_back(&mut cloud, "its host was shut down");
    assert_eq!(cloud.ssh("steady", "cat file").ok(), "synced\nunsynced");
}
