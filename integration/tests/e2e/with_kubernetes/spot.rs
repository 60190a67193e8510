//! A spot pool in a cluster on the LAN, behind its host's NAT.

use gpucloud_integration::Sandbox;
use serde_json::json;

use super::{
    API_SERVER, SMALL, attach, await_pods, beside_own_cluster, deployment, nodes, steps, text, until, vms_made,
};

#[test]
fn a_pending_pod_gets_a_spot_node_and_another_after_a_preemption() {
    let (cloud, _own) = beside_own_cluster("", "--emulate-gpus a6000x4 --spot-notice 70s");
    cloud.ctl("cluster attach ml --kubeconfig kubeconfig").fails(1, &format!("may not reach {API_SERVER}"));
    attach(&cloud);
    cloud.ctl("share create data --size 64M --host h1").ok();
    let flags = "--taint nvidia.com/gpu=present:NoSchedule --node-label team=vision --share data:/data";
    cloud.ctl(&format!("node-pool create gpu --cluster ml --gpu a6000x4 --spot --min 0 --max 8 {SMALL} {flags}")).ok();
    assert_eq!(cloud.list("vm").len(), 0);

    let mut train =
        deployment("train", 1, 3, "cd /dev; stat -c '%n %s' emulated*; cat /data/runs; echo again >>/data/runs");
    let pod = &mut train["spec"]["template"]["spec"];
    pod["volumes"] = json!([{"name": "data", "hostPath": {"path": "/data"}}]);
    pod["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    cloud.apply(json!([train]));
    let first = text(&await_pods(&cloud, "train", 1)[0]["spec"]["nodeName"]);
    let cards = "emulated-gpu0 16777216\nemulated-gpu1 16777216\nemulated-gpu2 16777216";
    until(&cloud, "the pod has its three GPUs", || {
        cloud.kubectl("logs deploy/train").ok().starts_with(&format!("{cards}\ncat"))
    });
    it_looks_like_any_clouds_node(&cloud, &first);
    cloud.ssh(&first, "sudo systemctl restart kubelet gpucloud-agent").ok();
    cloud.apply(json!([deployment("fourth", 1, 1, "ls /dev/emulated*")]));
    await_pods(&cloud, "fourth", 1);
    until(&cloud, "it has the last GPU", || cloud.kubectl("logs deploy/fourth").stdout == "/dev/emulated-gpu3\n");
    cloud.kubectl("delete deployment fourth").ok();

    let spec = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": "train"}}});
    cloud.apply(json!([{"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "train"}, "spec": spec}]));
    cloud.ctl(&format!("vm create urgent --gpu a6000x4 {SMALL} --no-wait")).ok();
    until(&cloud, "the budget holds the pod", || {
        nodes(&cloud).iter().any(|node| text(&node["reason"]).contains("disruption budget"))
    });
    assert_eq!(cloud.objects("nodes")[0]["spec"]["unschedulable"], true);
    until(&cloud, "the Node has gone", || cloud.objects("nodes").is_empty());
    let events = cloud.objects("events --field-selector reason=Killing");
    let is_train = |event: &serde_json::Value| text(&event["involvedObject"]["name"]).starts_with("train");
    assert!(events.iter().any(is_train), "the kubelet, and not the power button, ended the pod");
    cloud.ctl("vm wait urgent").ok();
    until(&cloud, "one replacement waits", || steps(&cloud) == "QUEUED");

    cloud.ctl("vm delete urgent -y").ok();
    assert_ne!(await_pods(&cloud, "train", 1)[0]["spec"]["nodeName"], first);
    until(&cloud, "the pod has its GPUs and its file", || {
        cloud.kubectl("logs deploy/train").ok() == format!("{cards}\nagain")
    });

    cloud.ctl("node-pool update gpu --scale-down-delay 5s").ok();
    cloud.kubectl("delete deployment train").ok();
    until(&cloud, "the empty node has gone", || cloud.list("vm").is_empty() && cloud.objects("nodes").is_empty());
    assert_eq!((vms_made(&cloud), cloud.json("node-pool get gpu")["size"].take()), (3, json!(0)));
}

fn it_looks_like_any_clouds_node(cloud: &Sandbox, name: &str) {
    until(cloud, "it is ready", || steps(cloud) == "READY");
    let node = cloud.objects("nodes").remove(0);
    assert_eq!(
        node["spec"]["providerID"],
        format!("gpucloud://{}", text(&cloud.json(&format!("vm get {name}"))["id"]))
    );
    assert_eq!(node["spec"]["taints"], json!([{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}]));
    assert_eq!(node["status"]["allocatable"]["nvidia.com/gpu"], "4");
    let keys = ["node.kubernetes.io/instance-type", "karpenter.sh/capacity-type", "nvidia.com/gpu.product", "team"];
    assert_eq!(keys.map(|key| text(&node["metadata"]["labels"][key])), ["a6000x4", "spot", "NVIDIA-A6000", "vision"]);
    let tokens = cloud.kubectl("get secrets -n kube-system -o name").ok();
    assert_eq!(tokens, "secret/bootstrap-token-theirs", "its token has gone");
}
