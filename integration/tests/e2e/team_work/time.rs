//! Tests of estimated starts and of reservations.

use gpucloud_integration::{Cloud, eventually};
use serde_json::Value;

/// Returns in how many minutes the request is expected to have started.
fn minutes_until(queued: &Value) -> i64 {
    let time = queued["start_estimate"]["time"].as_str().unwrap_or_else(|| panic!("there is no estimate: {queued}"));
    (time.parse::<jiff::Timestamp>().unwrap().as_second() - jiff::Timestamp::now().as_second()) / 60
}

#[test]
fn a_waiting_request_has_an_estimate_or_says_why_not() {
    let cloud = Cloud::simulated("a,t4,2,16,65536\nb,l4,1,16,65536\nc,a100,2,16,65536", "");
    cloud.ctl("vm create busy --gpu t4x2 --max-duration 2h").ok();
    cloud.ctl("vm create endless --gpu l4").ok();
    cloud.ctl("job run -d --name next --gpu t4x2 --max-duration 4h -- train").ok();
    cloud.ctl("vm create later --gpu t4 --queue --no-wait").ok();
    cloud.ctl("vm create never --gpu l4 --queue --no-wait").ok();
    assert!((170..=181).contains(&minutes_until(&cloud.json("job get next"))));
    assert!((530..=541).contains(&minutes_until(&cloud.json("vm get later"))));
    assert!(cloud.ctl("vm get never").ok().contains("no estimate: it waits for VMs that have no --max-duration"));
    assert!(cloud.ctl("vm list --state queued").ok().contains("t4x2 (requested)"));

    // The GPU is free, but the quota is not until Bo's other VM ends.
    let bo = cloud.add_user("bo", "default", "member");
    cloud.ctl("quota set --user bo --gpus 1").ok();
    cloud.ctl_as(&bo, "vm create one --gpu a100 --max-duration 1h").ok();
    cloud.ctl_as(&bo, "vm create two --gpu a100 --queue --no-wait").ok();
    let queue = cloud.list("queue");
    assert!((80..=91).contains(&minutes_until(queue.iter().find(|entry| entry["name"] == "two").unwrap())));
}

#[test]
fn reserved_gpus_are_used_by_others_only_until_their_holder_needs_them() {
    let cloud = Cloud::simulated("a,a6000,4,16,65536", "--spot-notice 1s --spot-min-runtime 1h");
    cloud.ctl("tenant create lab").ok();
    let ann = cloud.add_user("ann", "lab", "admin");
    let bo = cloud.add_user("bo", "lab", "member");
    let reserve = |flags: &str| cloud.ctl_as(&ann, &format!("reservation create {flags}"));
    cloud.ctl("vm create endless --gpu a6000").ok();
    reserve("paper --gpu a6000x4 --from +1h --until +1h").fails(5, "cannot be guaranteed");
    cloud.ctl("vm update endless --max-duration 30m").ok();
    reserve("paper --gpu a6000x4 --from +1h --until +1h --user bo").ok();
    reserve("twice --gpu a6000 --from +90m --until +1h").fails(5, "other reservations are in the way");
    reserve("large --gpu a6000x8 --until +1h").fails(5, "no host that takes VMs has such GPUs");
    reserve("past --gpu a6000 --until 2020-01-01").fails(2, "in the past");
    cloud.ctl_as(&bo, "reservation create mine --gpu a6000 --until +1h").fails(4, "only an admin");
    cloud.ctl("quota set --tenant lab --gpus 1").ok();
    reserve("much --gpu a6000x2 --from +1d --until +1h").fails(5, "quota");
    cloud.ctl("quota set --tenant lab --gpus none").ok();

    // Before the start, only what ends in time and what can be evicted may use the GPUs and their share of the host.
    cloud.ctl("vm create long --gpu a6000").fails(5, "a reservation in the way");
    cloud.ctl("vm create greedy --vcpus 8").fails(5, "a reservation in the way");
    cloud.ctl("vm create short --gpu a6000 --max-duration 50m").ok();
    cloud.ctl("vm update short --max-duration 2h").fails(1, "reserved for somebody else");
    cloud.ctl("vm delete endless short -y").ok();
    cloud.ctl_as(&bo, "reservation delete paper -y").ok();

    // During the period, only the holder and spot VMs may.
    reserve("now --gpu a6000x4 --until +1h --user bo").ok();
    cloud.ctl_as(&ann, "vm create anns --gpu a6000 --max-duration 1m").fails(5, "a reservation in the way");
    cloud.ctl("vm create spot --gpu a6000x4 --spot").ok();
    cloud.ctl_as(&bo, "vm create bos --gpu a6000x4").ok();
    assert_eq!(cloud.state("spot"), "STOPPED");
    assert_eq!(cloud.json("reservation list --all-tenants")[0]["used_gpus"], 4);
}

#[test]
fn a_reservation_leaves_a_gpu_that_goes_out_of_service_and_ends_by_itself() {
    let cloud = Cloud::simulated("a,t4,2,16,65536", "");
    let first = cloud.json("reservation create kept --gpu t4 --until +1h")["gpus"][0].take();
    let quarantine = |gpu: &Value| cloud.ctl(&format!("gpu quarantine a/{}", gpu.as_str().unwrap())).ok();
    cloud.ctl("reservation create brief --gpu t4 --until +10s").ok();
    quarantine(&first);
    eventually("it has the other GPU", || cloud.json("reservation get kept")["gpus"][0] != first);
    eventually("the brief one is gone", || cloud.list("reservation").len() == 1);
    quarantine(&cloud.json("reservation get kept")["gpus"][0]);
    assert_eq!(cloud.json("reservation get kept")["problem"], "one of its GPUs is out of service");
}
