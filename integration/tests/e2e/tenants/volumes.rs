//! Volumes and moves, with real VMs on two hosts.

use std::fs;

use gpucloud_integration::{Cluster, eventually, run};
use serde_json::json;

use super::{SMALL, columns, two_machines};

const SECRET: &str = "the-plans-for-the-next-model";

/// The directories that a host has for VMs, stores and arrivals.
fn holdings(cluster: &Cluster, host: &str) -> String {
    cluster
        .sh(&format!("cd {host}/host; find vms stores incoming -mindepth 1 -maxdepth 1 | cut -d_ -f1 | sort | xargs"))
}

#[test]
fn a_volume_outlives_its_vm_and_a_move_that_is_killed_halfway_loses_nothing() {
    let mut cluster = two_machines(|_| {}, "--overlay vxlan --no-egress");
    cluster.ctl("volume create data --size 200M").ok();
    cluster.ctl(&format!("vm create first --gpu t4 {SMALL} --volume data:/data --no-wait")).ok();
    cluster.ctl(&format!("vm create second --gpu l4 {SMALL} --disk-limit 8M")).ok();
    cluster.ctl("vm wait first").ok();
    let sum = cluster
        .ssh("first", &format!("cd /data; echo {SECRET} >note; head -c 40M /dev/urandom >large; md5sum large"))
        .ok();

    it_grows_in_use_and_leaves_only_when_the_guest_lets_go(&cluster);
    a_snapshot_is_restored_and_exported(&cluster, &sum);
    it_follows_a_running_vm_to_another_host(&cluster, &sum);
    a_killed_move_goes_on(&mut cluster, &sum);
    a_deleted_volume_leaves_nothing_for_the_next_tenant(&cluster);
}

fn it_grows_in_use_and_leaves_only_when_the_guest_lets_go(cluster: &Cluster) {
    cluster.ctl("volume grow data --size 1G").ok();
    assert!(cluster.ssh("first", "df -m --output=size /data | tail -1").ok().trim().parse::<u32>().unwrap() > 900);
    cluster.ctl("volume snapshot data").fails(1, "the VM first uses the volume data");
    cluster.ssh("first", "sudo systemd-run -qu sitter --working-directory /data -p Type=exec sleep 1000").ok();
    cluster.ctl("volume detach data").fails(1, "target is busy");
    assert_eq!(cluster.ssh("first", "cat /data/note; sudo systemctl stop sitter").ok(), SECRET);
    assert_eq!(cluster.json("volume detach data")["state"], "AVAILABLE");
    assert_eq!(cluster.ssh("first", "ls /data /sys/block | xargs").ok(), "/data: /sys/block: vda vdb");
}

fn a_snapshot_is_restored_and_exported(cluster: &Cluster, sum: &str) {
    cluster.ctl("volume snapshot data good").ok();
    cluster.ctl("volume attach data first").ok();
    cluster.ssh("first", "rm /mnt/data/large").ok();
    cluster.ctl("volume export data now.img").fails(1, "the VM first uses");
    cluster.ctl("volume export data good.img --snapshot good").ok();
    assert_eq!(cluster.sh("e2fsck -fn good.img >/dev/null; debugfs -R 'dump large large' good.img; md5sum large"), sum);

    cluster.ctl("vm delete first -y").ok();
    cluster.ctl("volume restore data good -y").ok();
    let piped =
        run(cluster.gcloudctl("volume export data -").stdout(fs::File::create(cluster.path("now.img")).unwrap()));
    assert_eq!(piped.ok() + &cluster.sh("cmp now.img good.img; rm now.img"), "");
}

fn it_follows_a_running_vm_to_another_host(cluster: &Cluster, sum: &str) {
    let volume = cluster.json("volume attach data second");
    assert_eq!(json!([volume["state"], volume["host"]]), json!(["ATTACHED", "h2"]));
    eventually("its old host has let go", || holdings(cluster, "h1").is_empty());
    // 40 MiB at 8 MiB a second. A limit sets a least time, which no slow machine can undercut.
    let timed = "cd /mnt/data; start=$SECONDS; md5sum large; [ $((SECONDS - start)) -ge 4 ] || echo too fast";
    assert_eq!(cluster.ssh("second", timed).ok(), sum);
}

fn a_killed_move_goes_on(cluster: &mut Cluster, sum: &str) {
    cluster.ssh("second", "head -c 40M /dev/urandom >ballast; echo mine >file").ok();
    cluster.ctl("vm move second").fails(1, "stop it first");
    cluster.ctl("vm stop second").ok();
    let stall = |cluster: &Cluster| {
        cluster.drop_incoming("h1", "ip saddr 10.9.0.2 quota over 30 mbytes");
        assert_eq!(cluster.json("vm move second --no-wait")["moving_to"], "h1");
        eventually("part of it has come", || {
            cluster.sh("du -sm h1/host/incoming | cut -f1").parse::<u32>().unwrap() > 25
        });
    };
    stall(cluster);
    cluster.ctl("vm move second --cancel").ok();
    eventually("that part is dropped", || holdings(cluster, "h1").is_empty());
    cluster.kill("h2");
    cluster.heal("h1");
    cluster.start("h2", "host");
    eventually("h2 is back", || cluster.json("host get h2")["state"] == "READY");

    stall(cluster);
    cluster.kill("h1");
    cluster.kill("h2");
    assert_eq!(holdings(cluster, "h2"), "stores/vol vms/vm");
    // Its first file rots meanwhile, which only the checksum can notice.
    cluster.sh("echo rot | dd of=$(echo h1/host/incoming/vol_*/snap_*) bs=1 seek=2000 conv=notrunc status=none");
    cluster.heal("h1");
    cluster.start("h1", "up");
    cluster.start("h2", "host");
    cluster.ctl("vm update second --gpu t4 --disk-limit none").ok();
    assert_eq!(cluster.json("vm start second")["host"], "h1");
    assert_eq!(cluster.ssh("second", "cat file; cd /mnt/data; md5sum large").ok(), format!("mine\n{sum}"));
    let log = cluster.log("h1");
    let first = log.lines().find(|line| line.contains("receiving snap_")).unwrap();
    assert!(!first.contains("from byte 0 ") && log.contains("does not match its checksum"), "{log}");
    cluster.ctl("volume export data moved.img --snapshot good").ok();
    cluster.sh("cmp moved.img good.img");
    eventually("the source is deleted last", || holdings(cluster, "h2").is_empty());
}

fn a_deleted_volume_leaves_nothing_for_the_next_tenant(cluster: &Cluster) {
    cluster.ctl("volume delete data -y").fails(1, "the VM second has the volume data");
    cluster.ctl("vm delete second -y").ok();
    assert_eq!(columns(&cluster.json("volume list"), &["name", "state", "host"]), "data AVAILABLE h1");
    cluster.ctl("volume delete data -y").ok();
    assert_eq!(holdings(cluster, "h1"), "");
    cluster.ctl("--tenant other volume create data --size 1G --host h1").ok();
    cluster.ctl("--tenant other volume export data next.img").ok();
    assert_eq!(cluster.sh("cmp -n 1G next.img /dev/zero; stat -c %s next.img"), (1 << 30).to_string());
}
