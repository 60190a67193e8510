//! Tests of what an operator does with hosts, and of what follows when hosts fall silent.

use std::thread::sleep;
use std::time::Duration;

use gpucloud_integration::{Machines, eventually};
use rustix::process::Signal;
use serde_json::json;

use super::{await_ready_hosts, names, three_controllers_and_two_hosts};

#[test]
fn a_host_is_cordoned_drained_and_removed() {
    let mut cloud = three_controllers_and_two_hosts();
    assert_eq!(cloud.json("host cordon a")["state"], "CORDONED");
    assert_eq!(cloud.json("status")["free_gpus"], 4, "no VM can have those of a cordoned host");
    for vm in ["steady", "spot --spot"] {
        assert_eq!(cloud.json(&format!("vm create {vm} --gpu t4x2"))["host"], "b");
    }
    cloud.ctl("vm create more --gpu t4x4").fails(5, "1 host cordoned");
    assert_eq!(cloud.json("host uncordon a")["state"], "READY");

    // A drain preempts the spot VM, and leaves the on-demand VM running.
    let drained = cloud.ctl("host drain b -o json");
    assert!(drained.stderr.contains("On-demand VMs go on running there: 1."), "{drained:?}");
    assert_eq!(drained.json()["state"], "CORDONED");
    let spot = cloud.json("vm get spot");
    assert_eq!(
        json!([spot["state"], spot["reason"]]),
        json!(["STOPPED", "preempted because its host is being drained"])
    );
    assert_eq!(cloud.state("steady"), "RUNNING");

    // A removed host stays locked out until it joins with a new token.
    cloud.ctl("host remove b -y").fails(1, "still has VMs, volumes or shares (1)");
    cloud.ctl("host remove b --force -y").ok();
    cloud.await_log("fleet", "the cloud turns b away");
    assert_eq!((cloud.state("steady"), names(&cloud.json("host list"))), ("FAILED".into(), vec!["a"]));
    cloud.ctl("vm delete steady spot -y").ok();
    cloud.ctl("host remove a -y").ok();
    cloud.await_failure("fleet", "has been removed from the cloud");
    cloud.spawn("fleet", "host");
    cloud.await_failure("fleet", "has been removed from the cloud");
    cloud.start("fleet", &format!("host --join {}", cloud.join_token("host")));
    assert_eq!(cloud.free_gpus(), 8);
}

#[test]
fn silence_frees_nothing_and_a_new_leader_waits_for_its_hosts() {
    let mut cloud = three_controllers_and_two_hosts();
    cloud.ctl("vm create it --gpu t4x4").ok();
    let states = |cloud: &Machines| json!([cloud.list("host")[0]["state"], cloud.state("it")]);

    // The hosts stay silent for longer than their timeout, but no leader sees more than a part of that silence.
    cloud.signal("fleet", Signal::STOP);
    for name in Machines::CONTROLLERS {
        cloud.kill(name);
    }
    sleep(Duration::from_secs(21));
    for name in Machines::CONTROLLERS {
        cloud.spawn(name, "controller");
    }
    cloud.leader();
    sleep(Duration::from_secs(2));
    assert_eq!(states(&cloud), json!(["READY", "RUNNING"]));

    // Once the leader gives the hosts up, the VM still holds its GPUs.
    eventually("they are given up", || cloud.list("host").iter().all(|host| host["state"] == "UNREACHABLE"));
    let held = cloud.list("gpu").iter().filter(|gpu| gpu["vm"] == "it").count();
    assert_eq!((cloud.state("it"), held), ("UNKNOWN".into(), 4));
    cloud.ctl("vm create other --gpu t4").fails(5, "2 hosts unreachable");

    cloud.signal("fleet", Signal::CONT);
    await_ready_hosts(&cloud, 2);
    assert_eq!((states(&cloud), cloud.free_gpus()), (json!(["READY", "RUNNING"]), 4));

    // An idle fleet writes nothing.
    let position = || cloud.log_position();
    let before = position();
    sleep(Duration::from_secs(3));
    assert_eq!(position(), before);
}
