//! Tests of the command line and the control plane, on simulated hosts.

use std::collections::BTreeSet;
use std::thread;

use gpucloud_common::openssh;
use gpucloud_integration::{Cloud, eventually, run};
use serde_json::json;

const ONE_HOST: &str = "big,a6000,8,64,524288";

#[test]
fn a_vm_goes_through_its_whole_life() {
    let cloud = Cloud::simulated(ONE_HOST, "");
    let vm = cloud.json("vm create train --gpu A6000:4 --spot");
    assert_eq!(
        json!([vm["name"], vm["state"], vm["host"], vm["spot"], vm["reason"]]),
        json!(["train", "RUNNING", "big", true, ""])
    );
    assert_eq!(json!([vm["vcpus"], vm["memory_mib"]]), json!([32, 262_144]));
    assert_eq!(vm["gpus"][3], json!({"model": "a6000", "address": "sim-03", "kind": "SIMULATED"}));
    assert_eq!(cloud.json(&format!("vm get {}", vm["id"].as_str().unwrap())), vm);
    assert!(cloud.ctl("vm ls").ok().contains("a6000x4 (simulated)"));
    cloud.ctl("vm ssh train -- true").fails(1, "simulated");
    cloud.ctl("vm update train --gpu none").fails(1, "stop it first");
    assert_eq!(cloud.json("vm reboot train")["gpus"], vm["gpus"]);

    // A stopped VM frees its GPUs, and can start again in another shape.
    assert_eq!(cloud.json("vm stop train")["gpus"], json!([]));
    assert_eq!(cloud.free_gpus(), 8);
    cloud.ctl("vm wait train --timeout 1s").fails(6, "train is STOPPED");
    cloud.ctl("vm update train --disk 2G").fails(2, "can only grow");
    cloud.ctl("vm create hog --gpu a6000x8 --vcpus 8 --memory 8G").ok();
    cloud.ctl("vm start train").fails(5, "vm update train --gpu none");
    cloud.ctl("vm update train --gpu none --memory 1gb --disk 20G").ok();
    let vm = cloud.json("vm start train");
    assert_eq!(
        json!([vm["state"], vm["gpus"], vm["memory_mib"], vm["disk_mib"]]),
        json!(["RUNNING", [], 1024, 20_480])
    );

    cloud.ctl("vm delete train").fails(2, "add -y");
    cloud.ctl("vm delete train hgo -y").fails(3, "no VM \"hgo\"");
    cloud.ctl("vm rm train hog -y").ok();
    cloud.ctl("vm wait train --state deleted").ok();
    assert_eq!((cloud.list("vm").len(), cloud.free_gpus()), (0, 8));
}

#[test]
fn a_flexible_request_takes_the_cheapest_card_that_is_enough() {
    let cloud = Cloud::simulated("a,a100-80gb,2,16,65536\nb,rtx4090,2,16,65536\nc,t4,2,16,65536\nd,g3,1,4,4096", "");
    let host = |flags| cloud.json(&format!("vm create {flags}"))["host"].take();
    assert_eq!(host("--gpu any --min-vram 24G"), "b");
    assert_eq!(host("--gpu a100|h100 --gpu-count 2"), "a");
    assert_eq!(host("--gpu G3"), "d");
    cloud.ctl("vm create --gpu any --min-vram 25G").fails(5, "GPUs free on one host: rtx4090x1, t4x2");
}

#[test]
fn a_refused_create_names_the_cause_and_leaves_nothing() {
    let cloud = Cloud::simulated(ONE_HOST, "");
    cloud.ctl("vm create taken --gpu a6000x6").ok();
    cloud.write("id", openssh::generate_private_key());
    for (flags, code, cause) in [
        ("--gpu a600x4", 2, "nearest names are a6000"),
        ("--gpu a6000x0", 2, "1 to 16 GPUs"),
        ("--vcpus 0", 2, "--vcpus must be from 1"),
        ("--memory 0", 2, "--memory must be from 256M"),
        ("--memory 999T", 2, "--memory must be from"),
        ("--disk 1M", 2, "--disk must be from 2G"),
        ("--disk lots", 2, "not a size"),
        ("My_VM", 2, "such as \"my-vm\""),
        ("taken --gpu a6000x8", 2, "already exists"),
        ("--ssh-key id", 2, "private key"),
        ("--ssh-key nowhere", 2, "cannot read nowhere"),
        ("--image ubuntu", 2, "there are: base"),
        ("--on-preempt delete", 2, "needs --spot"),
        ("--tenant other", 3, "no tenant"),
        ("--gpu a6000x4", 5, "GPUs free on one host: a6000x2"),
        ("--gpu h100", 5, "1 host without such a GPU"),
        ("--memory 1T", 5, "at most 128G of memory free"),
    ] {
        cloud.ctl(&format!("vm create {flags}")).fails(code, cause);
    }
    assert_eq!((cloud.list("vm").len(), cloud.free_gpus()), (1, 2));
}

#[test]
fn an_eviction_reserves_the_place_for_the_request_that_caused_it() {
    let mut cloud = Cloud::simulated(ONE_HOST, "--spot-notice 1h");
    cloud.ctl("vm create spot --gpu a6000x6 --spot").ok();
    cloud.ctl("vm create --gpu a6000x4 --spot").fails(5, "no capacity");
    let urgent = cloud.json("vm create urgent --gpu a6000x8 --no-wait");
    assert_eq!(json!([urgent["state"], urgent["gpus"]]), json!(["QUEUED", []]));
    let notice = cloud.json("vm get spot");
    assert!(notice["state"] == "PREEMPTING" && notice["preempt_time"].is_string());

    cloud.kill();
    cloud.start("");
    assert_eq!(cloud.json("vm get spot"), notice);
    cloud.ctl("vm create thief --gpu a6000").fails(5, "no capacity");
    cloud.ctl("vm stop spot --force").ok();
    assert_eq!(cloud.json("vm wait urgent")["gpus"].as_array().unwrap().len(), 8);
}

#[test]
fn a_preempted_vm_is_stopped_or_deleted_as_its_owner_asked() {
    let cloud = Cloud::simulated(ONE_HOST, "--spot-notice 1s");
    cloud.ctl("vm create kept --gpu a6000x4 --spot").ok();
    cloud.ctl("vm create scratch --gpu a6000x4 --spot --on-preempt delete").ok();
    assert_eq!(cloud.json("vm preempt kept")["reason"], "preempted on request");
    cloud.ctl("vm start kept").ok();
    cloud.ctl("vm create urgent --gpu a6000x8").ok();
    cloud.ctl("vm wait scratch --state deleted").ok();
    assert_eq!(cloud.state("kept"), "STOPPED");
    cloud.ctl("vm preempt urgent").fails(1, "only spot VMs");
}

#[test]
fn racing_creates_never_share_a_gpu_and_never_leave_one_idle() {
    let cloud = Cloud::simulated(ONE_HOST, "");
    let codes: Vec<_> = thread::scope(|scope| {
        let racers: Vec<_> = (0..20).map(|_| scope.spawn(|| cloud.ctl("vm create --gpu a6000").code)).collect();
        racers.into_iter().map(|racer| racer.join().unwrap()).collect()
    });
    assert_eq!([0, 5].map(|code| codes.iter().filter(|found| **found == Some(code)).count()), [8, 12]);
    assert_eq!(cloud.list("vm").iter().map(|vm| vm["gpus"].to_string()).collect::<BTreeSet<_>>().len(), 8);
}

#[test]
fn a_list_has_all_of_its_pages() {
    let cloud = Cloud::simulated(&(0..40).map(|n| format!("h{n},t4,33,64,65536\n")).collect::<String>(), "");
    let gpus = cloud.list("gpu");
    let distinct: BTreeSet<_> = gpus.iter().map(|gpu| format!("{} {}", gpu["host"], gpu["address"])).collect();
    assert_eq!((gpus.len(), distinct.len()), (1320, 1320));
}

#[test]
fn a_silent_host_keeps_its_vms_and_its_reservations_move() {
    let mut cloud = Cloud::simulated("a,t4,1,4,4096", "--spot-notice 1h");
    cloud.ctl("vm create spot --gpu t4 --spot").ok();
    cloud.ctl("vm create urgent --gpu t4 --no-wait").ok();
    cloud.kill();
    cloud.write("hosts.csv", "name,gpu_model,gpus,vcpus,memory_mib\nb,t4,1,4,4096");
    cloud.start("--simulate hosts.csv");
    eventually("the host is missed", || cloud.json("host get a")["state"] == "UNREACHABLE");
    assert_eq!(cloud.json("vm wait urgent")["host"], "b");
    let spot = cloud.json("vm get spot");
    assert_eq!(json!([spot["state"], spot["gpus"][0]["model"]]), json!(["UNKNOWN", "t4"]));
}

#[test]
fn keys_tokens_and_configs_work_as_windows_saves_them() {
    let mut cloud = Cloud::simulated(ONE_HOST, "");
    let key = openssh::public_half(&openssh::generate_private_key()).unwrap();
    cloud.write("key.pub", format!("\u{feff} {} me@pc \r\n", key.line));
    assert_eq!(cloud.json("ssh-key add laptop key.pub")["fingerprint"], key.fingerprint);
    assert_eq!(cloud.json("ssh-key add key.pub")["name"], "laptop");

    cloud.write("windows.toml", format!("\u{feff}{}", cloud.read("data/admin.toml").replace('\n', " \r\n")));
    cloud.ctl("ssh-key rm laptop -y --config windows.toml").ok();
    let by_token =
        |token: &str| run(cloud.program_command("gcloudctl", "ssh-key list -o json").env("GCLOUDCTL_TOKEN", token));
    assert_eq!(by_token(&format!(" {}\r\n", cloud.context().token)).json(), json!([]));
    by_token(&cloud.context().token[..60]).fails(4, "cut short");
    run(&mut cloud.program_command("gcloudctl", "status")).fails(4, "not signed in");

    cloud.kill();
    cloud.ctl("vm list").fails(7, "cannot reach a controller at 127.0.0.1:7443");
}
