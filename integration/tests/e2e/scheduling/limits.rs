//! Tests of quotas, power budgets and timeouts.

use std::thread;

use gpucloud_integration::{Background, Cloud, Sandbox, eventually};
use serde_json::json;

use super::states;
use crate::tenants::columns;

#[test]
fn quotas_bound_on_demand_use_and_spot_has_a_cap_of_its_own() {
    let cloud = Cloud::simulated("a,t4,8,64,524288\nb,a100-80gb,8,64,524288", "--spot-notice 1s");
    cloud.ctl("tenant create acme").ok();
    let [boss, ann] = [("boss", "admin"), ("ann", "member")].map(|(name, role)| cloud.add_user(name, "acme", role));
    cloud.ctl_as(&boss, "quota set --gpus 99").fails(4, "only an operator");
    cloud.ctl("quota set --tenant acme --model t44=1").fails(2, "the nearest names are t4");
    cloud.ctl("quota set --tenant acme --gpus 4 --model T4=1 --spot-gpus 3 --disk 100G").ok();
    cloud.ctl_as(&boss, "quota set --user ann --gpus 2").ok();

    assert_eq!([(); 2].map(|()| cloud.ctl_as(&ann, "vm create --gpu any -o json").json()["host"].take()), ["a", "b"]);
    cloud.ctl_as(&ann, "vm create --gpu a100").fails(5, "ann's quota of 2 on-demand GPUs: 2 in use, and this takes 1");
    cloud.ctl_as(&boss, "vm create --gpu t4").fails(5, "the tenant's quota of 1 on-demand t4");
    cloud.ctl_as(&boss, "vm create --gpu a100x5 --queue").fails(5, "quota of 4 on-demand GPUs");
    let racers = thread::scope(|scope| {
        [(); 6].map(|()| scope.spawn(|| cloud.ctl_as(&boss, "vm create --gpu a100"))).map(|racer| racer.join().unwrap())
    });
    assert_eq!(racers.iter().filter(|run| run.succeeded()).count(), 2);
    cloud.ctl_as(&ann, "vm create --gpu t4x3 --spot").ok();
    cloud.ctl_as(&ann, "vm create --gpu t4 --spot").fails(5, "quota of 3 spot GPUs");
    cloud.ctl_as(&ann, "volume create data --size 51G").fails(5, "quota of 100G of disk: 50G in use");
    cloud.ctl_as(&ann, "volume create data --size 45G").ok();
    assert_eq!(cloud.ctl_as(&ann, "vm create small -o json").json()["disk_mib"], 5120);
    cloud.ctl_as(&ann, "volume grow data --size 46G").fails(5, "of disk");

    // A request over the quota waits in the queue until the quota is lifted.
    cloud.ctl_as(&boss, "vm create later --gpu a100 --queue --no-wait").ok();
    assert!(cloud.ctl_as(&ann, "queue list").ok().contains("over the tenant's quota"));
    let listed = cloud.ctl_as(&ann, "quota list").ok();
    assert!(["4/4", "t4 1/1", "3/3", "100G/100G", "2/2"].iter().all(|usage| listed.contains(usage)), "{listed}");
    cloud.ctl("quota set --tenant acme --gpus none --disk none").ok();
    cloud.ctl_as(&boss, "vm wait later").ok();
}

#[test]
fn nothing_starts_that_could_trip_a_breaker() {
    let cloud = Cloud::simulated("left,rtx4090,4,32,131072\nright,rtx4090,4,32,131072", "--spot-notice 1s");
    cloud.ctl("host update left --circuit garage").fails(3, "there is no circuit");
    cloud.ctl("circuit set garage --limit 1.8kW").ok();
    cloud.ctl("host update left --circuit garage --label side=left --base-watts 100 --idle-gpu-watts 20").ok();
    cloud.ctl("host update right --circuit garage --label side=right --power-limit 800W").ok();
    let drawn = || columns(&cloud.json("circuit list"), &["power_watts"]);
    // A card takes 450 W at the most.
    assert_eq!(drawn(), (100 + 4 * 20 + 200 + 4 * 30).to_string());
    cloud
        .ctl("vm create --gpu rtx4090x2 --label side=right")
        .fails(5, "1 host with at most 480 W of the power budget left");
    cloud.ctl("vm create spot --gpu rtx4090x3 --spot").ok();
    assert_eq!(drawn(), "1790");
    cloud.ctl("vm create --gpu rtx4090 --spot").fails(5, "2 hosts with at most 10 W");
    cloud.ctl("vm create cpu").ok();

    // An on-demand VM evicts a spot VM for its watts.
    assert_eq!(cloud.json("vm create firm --gpu rtx4090 --label side=right")["state"], "RUNNING");
    assert_eq!((cloud.state("spot"), drawn()), (json!("STOPPED"), "920".to_owned()));
    assert!(cloud.ctl("circuit set garage --limit 600").stderr.contains("could draw 920 W already"));
    cloud.ctl("vm start spot --queue --no-wait").fails(5, "would not fit in an empty cloud");
    cloud.ctl("circuit delete garage -y").ok();
    cloud.ctl("vm start spot").ok();
}

#[test]
fn a_maximum_duration_warns_and_stops_and_a_member_cannot_lift_it() {
    let cloud = Cloud::simulated("a,t4,4,16,65536", "");
    let [boss, ann] = [("boss", "admin"), ("ann", "member")].map(|(name, role)| cloud.add_user(name, "default", role));
    cloud.ctl_as(&ann, "tenant update default --max-duration 1d").fails(4, "only an admin");
    cloud.ctl("tenant update default --max-duration 2d").ok();
    assert_eq!(
        cloud.ctl_as(&boss, "tenant update default --max-duration 3d -o json").json()["timeouts"]["max_duration_s"],
        172_800
    );
    cloud.ctl_as(&ann, "vm create deleter --gpu t4 --spot --on-preempt delete --max-duration 9d").ok();
    cloud.ctl_as(&ann, "vm create requeuer --gpu t4 --spot --on-preempt requeue --idle-timeout 10s").ok();
    assert_eq!(
        cloud.ctl_as(&ann, "vm update deleter --max-duration none -o json").json()["timeouts"]["max_duration_s"],
        172_800
    );

    cloud.ctl_as(&boss, "tenant update default --max-duration 4s").ok();
    eventually("both have stopped", || states(&cloud, "") == "deleter STOPPED, requeuer STOPPED");
    assert_eq!(cloud.json("vm get deleter")["reason"], "it has reached its maximum duration of 4s");
    assert_eq!(cloud.ctl("events").ok().matches("vm.notice").count(), 2);
}

#[test]
fn an_idle_vm_is_warned_and_stopped_but_not_one_that_is_used_or_gives_no_readings() {
    let cloud = Cloud::emulated(Sandbox::enter(), "--emulate-gpus t4x2 --no-egress");
    cloud.ctl("vm create vm --gpu t4 --count 2 --vcpus 1 --memory 512M --idle-timeout 20s").ok();
    let stand_in = r#"printf '#!/bin/sh\necho "%s, 40, 20, 0"\n' $(lspci -D -d 1234:1111 | cut -c-12) | sudo install /dev/stdin /usr/local/bin/nvidia-smi"#;
    let talker = Background(
        cloud
            .gcloudctl("vm ssh vm-1 --")
            .arg("while head -c 9K /dev/zero; do sleep 2; done")
            .stdout(std::process::Stdio::null())
            .spawn()
            .unwrap(),
    );
    let _forgotten = Background(cloud.gcloudctl("vm ssh vm-1 -- sleep 1000").spawn().unwrap());
    cloud.ssh("vm-1", stand_in).ok();
    eventually("its readings arrive", || cloud.list("gpu").iter().any(|gpu| gpu["health"]["utilization_percent"] == 0));
    // SSH traffic counts as use. This sleep is long enough for a warning, if the VM were taken for idle.
    thread::sleep(std::time::Duration::from_secs(25));
    assert_eq!(columns(&cloud.json("vm list"), &["state", "warnings"]), "RUNNING [], RUNNING []");

    cloud.ssh("vm-1", "sudo systemd-run -qu preprocess sha256sum /dev/zero").ok();
    drop(talker);
    // CPU load counts as use too. This sleep is long enough for a stop, if the VM were taken for idle.
    thread::sleep(std::time::Duration::from_secs(60));
    assert_eq!(columns(&cloud.json("vm list"), &["state", "warnings"]), "RUNNING [], RUNNING []");

    cloud.ssh("vm-1", "sudo systemctl stop preprocess").ok();
    assert_eq!(cloud.json("vm wait vm-1 --state stopped")["reason"], "stopped because it was idle for 20s");
    assert!(cloud.ctl("vm logs vm-1").ok().contains("gpucloud: no GPU use or SSH activity"));
    assert_eq!((cloud.state("vm-2"), cloud.vm_directories()), (json!("RUNNING"), 2));
}
