//! Tests in which a cluster or a host fails.

use gpucloud_integration::{Sandbox, built_image, run};
use rustix::process::Signal;
use serde_json::json;

use super::{
    SMALL, attach, count_vm_creates, deployment, node_steps, nodes, start_beside_own_cluster, text, wait_until,
};

fn await_state(cloud: &Sandbox, state: &str, cause: &str) {
    wait_until(cloud, &format!("it is {state}"), || cloud.json("cluster get ml")["state"] == state);
    let reason = text(&cloud.json("cluster get ml")["reason"]);
    assert!(reason.contains(cause), "{reason}");
}

#[test]
fn a_silent_host_is_replaced_and_a_cluster_in_trouble_gets_no_vm_and_holds_none() {
    let (mut cloud, mut own) = start_beside_own_cluster("", "--emulate-gpus a6000x1 --spot-notice 20s");
    attach(&cloud);
    check_ended_credential_is_reported(&cloud);
    check_too_new_node_is_refused(&cloud);

    // The node on a silent host gets a replacement, and is kept when its host returns.
    cloud.address("h2");
    let token = cloud.join_token("host");
    cloud.start("h2", &format!("host --name h2 --accel tcg --emulate-gpus w6800x1 --join {token}"));
    cloud.ctl("host cordon h1").ok();
    cloud.ctl(&format!("node-pool create gpu --cluster ml --gpu a6000|w6800 --spot {SMALL} --timeout 10m")).ok();
    let first = text(&nodes(&cloud)[0]["name"]);
    assert_eq!(cloud.objects("nodes")[0]["status"]["allocatable"]["amd.com/gpu"], "1");
    cloud.ctl("host uncordon h1").ok();
    cloud.signal("h2", Signal::STOP);
    let names = || Vec::from_iter(cloud.objects("nodes").iter().map(|node| text(&node["metadata"]["name"])));
    wait_until(&cloud, "another has its place", || node_steps(&cloud) == "READY UNKNOWN");
    assert!(names().contains(&first), "silence has cost a node its place in the cluster");
    cloud.signal("h2", Signal::CONT);
    wait_until(&cloud, "the spare one has gone", || node_steps(&cloud) == "READY");
    assert_eq!(names_of_vms(&cloud), first, "silence has cost a node its disk");

    // While the API server is away, a preempted node goes and no new node comes.
    own.kill_api_server();
    await_state(&cloud, "UNREACHABLE", "cannot reach 10.9.0.254:6443");
    cloud.ctl(&format!("vm preempt {} -y --timeout 5m", names_of_vms(&cloud))).ok();
    cloud.ctl("vm create more --cluster ml").fails(1, "UNREACHABLE");
    wait_until(&cloud, "its VM has gone", || cloud.list("vm").is_empty());
    assert_eq!(cloud.json("node-pool get gpu")["reason"], "its cluster is UNREACHABLE");
    cloud.ctl("node-pool update gpu --min 0 --max 2 --no-autoscale --no-wait").ok();
    assert_eq!(count_vm_creates(&cloud), 2);

    // With the API server back the pool grows again, and backs off when a new node fails.
    own.start_api_server(&cloud);
    cloud.apply(json!([deployment("wide", 2, 1, "true")]));
    wait_until(&cloud, "the pool goes on", || count_vm_creates(&cloud) == 3);
    let third = names_of_vms(&cloud);
    cloud.ctl(&format!("vm stop {third} --force --no-wait")).ok();
    wait_until(&cloud, "the pool backs off", || {
        text(&cloud.json("node-pool get gpu")["reason"]).contains("it waits 30s, since")
    });
    assert_eq!((count_vm_creates(&cloud), cloud.json("node-pool get gpu")["size"].take()), (3, json!(1)));
    assert!(cloud.objects("nodes").is_empty(), "the Node of the preempted VM has gone");
}

fn names_of_vms(cloud: &Sandbox) -> String {
    cloud.list("vm").iter().map(|vm| text(&vm["name"])).collect::<Vec<_>>().join(" ")
}

fn check_ended_credential_is_reported(cloud: &Sandbox) {
    cloud.kubectl("create serviceaccount cloud").ok();
    let token = cloud.kubectl("create token cloud").ok();
    cloud.sh(&format!("sed '/client-key-data/d; s/client-certificate-data.*/token: {token}/' kubeconfig >with-token"));
    cloud.ctl("cluster attach ml --kubeconfig with-token").fails(1, "lacks a right");
    cloud.kubectl("create clusterrolebinding cloud --clusterrole cluster-admin --serviceaccount default:cloud").ok();
    await_state(cloud, "READY", "");
    // The token is stored encrypted. grep exits with 1 only if it has read everything and found nothing.
    run(cloud.command("grep").args(["-rqF", &token, "h1", "h1.log"])).fails(1, "");
    cloud.kubectl("delete serviceaccount cloud").ok();
    await_state(cloud, "UNAUTHORIZED", "has expired or been revoked");
    cloud.ctl("node-pool create gpu --cluster ml").fails(1, "cluster attach ml --kubeconfig");
    attach(cloud);
}

/// Only the image's manifest is too new, since the cloud goes by the manifest alone.
fn check_too_new_node_is_refused(cloud: &Sandbox) {
    let mut image = built_image("base");
    cloud.copy_image("base", "cache");
    image.name = "next".to_owned();
    image.manifest.kubernetes_version = "1.35.0".to_owned();
    cloud.write("cache/next.json", serde_json::to_vec(&image).unwrap());
    run(cloud.gcloudctl("image push next").env("GPUCLOUD_IMAGE_CACHE", "cache")).ok();
    cloud
        .ctl("node-pool create new --cluster ml --image next")
        .fails(1, "version skew: the image next has Kubernetes \"1.35.0\"");
    cloud.ctl("vm create new --cluster ml --image next").fails(1, "version skew");
}
