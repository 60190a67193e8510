//! Tests of the queue: whose turn it is, backfill, and VMs that return to the queue after a preemption.

use gpucloud_integration::{Cloud, eventually};

use super::states;
use crate::tenants::{columns, two_tenants};

fn list_queue(cloud: &Cloud) -> String {
    columns(&cloud.json("queue list"), &["name"])
}

#[test]
fn turns_go_by_use_and_priority_and_a_tenant_sees_only_its_own() {
    let mut cloud = two_tenants();
    let [ann, al] = ["ann", "al"].map(|name| cloud.add_user(name, "acme", "member"));
    let bob = cloud.add_user("bob", "other", "member");
    cloud.ctl_as(&ann, "vm create hush --gpu t4x4 --count 2").ok();
    for (token, name) in [(&ann, "ann1"), (&ann, "ann2"), (&al, "al1"), (&bob, "bob1")] {
        cloud.ctl_as(token, &format!("vm create {name} --gpu t4x4 --queue --no-wait")).ok();
    }
    cloud.ctl_as(&bob, "vm create never --gpu t4x8 --queue").fails(5, "would not fit in an empty cloud");
    assert_eq!(list_queue(&cloud), "bob1, al1, ann1, ann2");
    let seen = cloud.ctl_as(&bob, "queue list").ok();
    assert!(
        seen.contains("2 hosts with too few such GPUs free")
            && !["acme", "ann", "hush"].iter().any(|name| seen.contains(name)),
        "{seen}"
    );

    // Priorities change the order, which survives a restart.
    cloud.ctl_as(&ann, "vm update ann2 --priority 5").fails(4, "only an admin");
    cloud.ctl_as(&ann, "vm update ann1 --priority -1").ok();
    assert_eq!(list_queue(&cloud), "bob1, al1, ann2, ann1");
    cloud.ctl("--tenant acme vm update ann1 --priority 500").ok();
    cloud.kill();
    cloud.start("");
    assert_eq!(columns(&cloud.ctl_as(&bob, "queue list -o json").json(), &["position", "name"]), "2 bob1");

    cloud.ctl_as(&ann, "vm delete hush-1 hush-2 -y").ok();
    cloud.ctl_as(&ann, "vm wait ann1").ok();
    cloud.ctl_as(&bob, "vm wait bob1").ok();
    cloud.ctl_as(&al, "vm stop al1").ok();
    assert_eq!(list_queue(&cloud), "ann2");
}

#[test]
fn backfill_uses_what_is_idle_and_never_starves_a_large_request() {
    let cloud = Cloud::simulated("a,t4,4,16,65536\nb,l4,1,16,65536", "--spot-notice 1s");
    cloud.ctl("vm create first --gpu t4x2 --max-duration 10h").ok();
    cloud.ctl("vm create large --gpu t4x4 --queue --no-wait").ok();
    assert_eq!(list_queue(&cloud), "large");
    cloud.ctl("vm create jumper --gpu t4").fails(5, "1 host kept for a request that is ahead in the queue");
    cloud.ctl("vm create long --gpu t4 --max-duration 11h --queue --no-wait").ok();
    for flags in
        ["brief --gpu t4 --max-duration 1h", "filler --gpu t4 --spot --on-preempt requeue", "elsewhere --gpu l4"]
    {
        cloud.ctl(&format!("vm create {flags} --queue")).ok();
    }
    cloud.ctl("vm delete first -y").ok();
    assert_eq!(list_queue(&cloud), "large, long");
    cloud.ctl("vm delete brief -y").ok();
    cloud.ctl("vm wait large").ok();
    assert_eq!(states(&cloud, ""), "elsewhere RUNNING, filler QUEUED, large RUNNING, long QUEUED");

    cloud.ctl("vm stop large").ok();
    eventually("both run", || states(&cloud, "") == "elsewhere RUNNING, filler RUNNING, large STOPPED, long RUNNING");
    cloud.ctl("vm start large").fails(5, "no capacity");
    assert_eq!(cloud.json("vm start large --queue --no-wait")["state"], "QUEUED");
}

#[test]
fn a_requeued_vm_comes_back_unless_its_owner_stops_it_and_a_group_waits_as_one() {
    let cloud = Cloud::simulated("a,t4,2,16,65536", "--spot-notice 6s");
    cloud.ctl("vm create x --gpu t4 --on-preempt requeue").fails(2, "needs --spot");
    cloud.ctl("vm create spot --gpu t4 --spot --on-preempt requeue --count 2").ok();
    cloud.ctl("vm create firm --gpu t4x2 --no-wait").ok();
    cloud.ctl("vm stop spot-2").ok();
    cloud.ctl("vm wait firm").ok();
    cloud.ctl("vm create pair --gpu t4 --spot --count 2 --queue --no-wait").ok();
    assert_eq!(columns(&cloud.json("queue list"), &["vms"]), r#"["spot-1"], ["pair-1","pair-2"]"#);
    cloud.ctl("vm delete firm -y").ok();
    cloud.ctl("vm wait spot-1").ok();
    assert_eq!(list_queue(&cloud), "pair-1");
    assert_eq!(states(&cloud, ""), "pair-1 QUEUED, pair-2 QUEUED, spot-1 RUNNING, spot-2 STOPPED");
    cloud.ctl("vm delete spot-1 -y").ok();
    cloud.ctl("vm wait pair-1").ok();
    cloud.ctl("vm wait pair-2").ok();
}
