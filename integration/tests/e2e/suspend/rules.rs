//! Tests what the controller makes of suspension, on simulated hosts.

use gpucloud_integration::{Cloud, eventually};
use serde_json::json;

use super::Operator;
use crate::jobs::await_job;

const SIZES: &str = "--vcpus 2 --memory 8G --disk 10G";

#[test]
fn saved_memory_counts_as_disk_and_ties_a_vm_to_its_hardware() {
    let cloud = Cloud::simulated("a,t4,1,16,65536\nb,l4,1,16,65536\nc,t4,1,16,65536", "");
    cloud.ctl("host cordon b").ok();
    let first_host = cloud.json(&format!("vm create box --gpu t4|l4 {SIZES}"))["host"].take();
    cloud.ctl("host uncordon b").ok();
    cloud.ctl("volume create data --size 1G").ok();
    cloud.ctl("quota set --disk 15G").ok();
    cloud.await_obstacle("box", "its memory needs up to");
    cloud.ctl("vm suspend box").fails(1, "cannot be suspended now");
    cloud.ctl("quota set --disk 20G").ok();
    let vm = cloud.json("vm suspend box");
    assert_eq!(json!([vm["state"], vm["saved_memory_mib"], cloud.free_gpus()]), json!(["SUSPENDED", 8192, 3]));
    cloud.ctl("volume create more --size 2G").fails(5, "quota");
    cloud.ctl("quota set --disk unlimited").ok();
    for change in ["vm update box --memory 16G", "vm update box --gpu l4", "volume attach data box", "vm stop box"] {
        cloud.ctl(change).fails(1, "its saved memory would be lost");
    }

    // Only the other host with a T4 could resume it.
    let home = cloud.json("vm move box")["host"].take();
    assert!(home != first_host && home != "b", "{home}");

    // The VM waits for a T4 although it would boot on an L4, and then moves to the host that has one.
    for name in ["one", "two"] {
        cloud.ctl(&format!("vm create {name} --gpu t4")).ok();
    }
    cloud.ctl("vm start box").fails(5, "no capacity");
    let elsewhere = if cloud.vm("one")["host"] == home { "two" } else { "one" };
    cloud.ctl(&format!("vm delete {elsewhere} -y")).ok();
    let vm = cloud.json("vm start box");
    assert!(vm["host"] != home && vm["gpus"][0]["model"] == "t4" && vm["saved_memory_mib"] == 0, "{vm}");
    let events = cloud.ctl("events").ok();
    assert!(events.contains("vm.suspended") && events.contains("vm.resumed"), "{events}");
}

#[test]
fn an_eviction_takes_the_vm_that_can_be_suspended_which_then_goes_on_by_itself() {
    let cloud = Cloud::simulated("a,t4,2,16,65536", "--spot-notice 1s");
    cloud.ctl("vm create --gpu t4 --on-preempt suspend").fails(2, "needs --spot");
    cloud.ctl(&format!("vm create older --gpu t4 --spot --on-preempt suspend {SIZES}")).ok();
    cloud.ctl(&format!("vm create younger --gpu t4 --spot {SIZES}")).ok();
    // A VM that started in this very second would lose nothing either.
    let started = jiff::Timestamp::now().as_second();
    eventually("the younger VM has done some work", || jiff::Timestamp::now().as_second() > started + 1);
    cloud.ctl(&format!("vm create firm --gpu t4 {SIZES}")).ok();
    let older = cloud.vm("older");
    assert_eq!(
        json!([older["state"], older["saved_memory_mib"], cloud.state("younger")]),
        json!(["QUEUED", 8192, "RUNNING"])
    );
    cloud.ctl("vm delete firm younger -y").ok();
    assert_eq!(cloud.json("vm wait older --state running")["saved_memory_mib"], 0);

    // A job that is resumed is still in its first run.
    cloud.ctl("job run -d --gpu t4 --count 2 --spot --on-preempt suspend true").fails(2, "only a job with one node");
    cloud.ctl(&format!("job run -d --name train --gpu t4 --spot --on-preempt suspend {SIZES} true")).ok();
    await_job(&cloud, "train", "RUNNING");
    cloud.ctl("vm suspend train").fails(1, "only by --on-preempt suspend");
    cloud.ctl(&format!("vm create firm --gpu t4x2 {SIZES}")).ok();
    assert_eq!(cloud.vm("train")["saved_memory_mib"], 8192);
    cloud.ctl("vm delete firm -y").ok();
    cloud.ctl("vm wait train --state running").ok();
    assert_eq!(cloud.json("job get train")["run"], 1);
}
