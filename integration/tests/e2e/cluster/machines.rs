//! Real VMs on hosts that come and go.

use std::fs::File;
use std::os::unix::fs::FileExt;

use gpucloud_integration::{Cluster, built_image, eventually, run};
use rustix::process::Signal;

use super::await_ready_hosts;

const EMULATED: &str = "--accel tcg --no-egress --emulate-gpus";
const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";

#[test]
fn one_machine_grows_into_a_cluster_and_its_vms_notice_nothing() {
    let mut cluster = Cluster::on_a_lan();
    cluster.copy_image("base", "cache");
    let listen = cluster.endpoint("c1");
    cluster.start("c1", &format!("up --name c1 --listen {listen} --image-cache cache {EMULATED} t4"));
    cluster.ctl("vm create old --gpu t4 --vcpus 1").ok();
    let old_boot = cluster.ssh("old", BOOT_ID).ok();
    cluster.add_controller("c2");
    cluster.add_controller("c3");

    a_host_behind_nat_joins_and_fetches_the_image(&mut cluster);
    let new = cluster.json("vm create new --gpu a6000x2 --vcpus 1");
    assert!(new["host"] == "home" && new["image_digest"] == cluster.json("vm get old")["image_digest"], "{new}");
    for name in Cluster::CONTROLLERS {
        assert_eq!(cluster.ctl_at(name, "vm ssh new -- hostname").ok(), "new");
    }
    eventually("the console has a prompt", || cluster.ctl_at("c2", "vm logs new").ok().contains("cloud@new:~$"));
    cluster.write("typed", "echo $((6 * 7))th\n");
    let mut console = cluster.gcloudctl("--endpoint 10.9.0.3 vm console new");
    run(console.stdin(File::open(cluster.path("typed")).unwrap())).ok();
    eventually("its answer is in the log", || cluster.ctl("vm logs new").ok().contains("42th"));

    let new_boot = cluster.ssh("new", BOOT_ID).ok();
    cluster.kill("c1");
    assert_eq!(cluster.ssh("new", BOOT_ID).ok(), new_boot);
    cluster.kill("c2");
    cluster.kill("c3");
    cluster.ctl("vm list").fails(7, "cannot reach a controller");
    // A host that restarts meanwhile keeps its VMs too.
    cluster.spawn("home", "host");
    cluster.await_log("home", "no link to a controller");
    cluster.spawn("c2", "controller");
    cluster.start("c1", "up");
    await_ready_hosts(&cluster, 2);
    assert_eq!(["old", "new"].map(|vm| cluster.ssh(vm, BOOT_ID).ok()), [old_boot, new_boot.clone()]);

    // Its VM is given up, and found again.
    cluster.ctl("host remove home --force -y").ok();
    cluster.await_failure("home", "has been removed from the cloud");
    assert_eq!(cluster.state("new"), "FAILED");
    cluster.start("home", &format!("host --join {}", cluster.join_token("host")));
    eventually("it runs again", || cluster.state("new") == "RUNNING");
    assert_eq!(cluster.ssh("new", BOOT_ID).ok(), new_boot);
}

fn a_host_behind_nat_joins_and_fetches_the_image(cluster: &mut Cluster) {
    cluster.put_behind_nat("home");
    // So slow that the fetch can be cut short.
    cluster.sh("tc qdisc add dev to-home root tbf rate 80mbit burst 64k latency 50ms");
    let token = cluster.join_token("host");
    cluster.start("home", &format!("host --name home --image-cache empty {EMULATED} a6000x2 --join {token}"));
    let root = built_image("base").root;
    let partial = cluster.path(&format!("home/host/images/{root}.part"));
    eventually("a part has come", || partial.metadata().is_ok_and(|file| file.len() > 4 << 20));
    cluster.kill("home");
    cluster.sh("tc qdisc del dev to-home root");
    File::options().write(true).open(&partial).unwrap().write_all_at(b"rot", 2000).unwrap();
    let length = partial.metadata().unwrap().len();

    cluster.start("home", "host");
    cluster.await_log("home", &format!("fetching {root} from byte {length} of"));
    cluster.await_log("home", &format!("does not have the digest {root}"));
    eventually("it has come whole", || partial.with_extension("").exists());
    cluster.sh(&format!("cmp home/host/images/{root} cache/blobs/{root}"));
}

#[test]
fn after_a_shutdown_or_a_power_cut_on_demand_vms_start_again_and_spot_vms_are_preempted() {
    let mut cluster = Cluster::on_loopback();
    built_image("base");
    cluster.start("c1", "controller");
    cluster.start("h", &format!("host {EMULATED} t4x2 --join {}", cluster.join_token("host")));
    cluster.ctl("vm create steady --gpu t4 --vcpus 1 --no-wait").ok();
    cluster.ctl("vm create spot --gpu t4 --vcpus 1 --spot").ok();
    let first_boot = cluster.ssh("steady", &format!("echo synced >file; sync; {BOOT_ID}")).ok();
    let comes_back = |cluster: &mut Cluster, cause: &str| {
        cluster.start("h", "host");
        assert_eq!(cluster.json("vm wait spot --state stopped")["reason"], format!("preempted: {cause}"));
        eventually("it is up again", || cluster.ssh("steady", "true").succeeded());
        assert_eq!((cluster.state("steady"), cluster.free_gpus()), ("RUNNING".into(), 1));
    };

    cluster.cut_power("h");
    comes_back(&mut cluster, "it went off while its host was down");
    assert_ne!(cluster.ssh("steady", BOOT_ID).ok(), first_boot);

    cluster.ctl("vm start spot").ok();
    // A guest that is still booting does not hear its power button.
    cluster.ssh("spot", "sudo systemctl is-system-running --wait; true").ok();
    cluster.ssh("steady", "sudo systemctl is-system-running --wait; echo unsynced >>file").ok();
    // As systemd answers while it takes the machine down. `full::reboot` has the real one.
    cluster.sh("mkdir bin; printf '#!/bin/sh\\necho stopping\\nexit 1\\n' >bin/systemctl; chmod +x bin/systemctl");
    cluster.signal("h", Signal::TERM);
    cluster.await_log("h", "VMs shut down: 2");
    assert_eq!(cluster.sh("grep -l 'reboot: Power down' h/host/vms/*/console.log | wc -l"), "2");
    comes_back(&mut cluster, "its host was shut down");
    assert_eq!(cluster.ssh("steady", "cat file").ok(), "synced\nunsynced");
}
