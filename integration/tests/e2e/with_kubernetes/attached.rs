//! Nodes of a cluster on the LAN.

use gpucloud_integration::{Background, Cluster, OwnCluster, Sandbox, built_image};
use serde_json::json;

use super::{SMALL, await_pods, deployment, nodes, steps, text, until};

pub const API_SERVER: &str = "10.9.0.254";

/// The host `h1` with four GPUs, on a LAN with that cluster.
pub fn beside_own_cluster(prepare: &str, flags: &str) -> (Cluster, OwnCluster) {
    let mut cloud = Cluster::on_a_lan();
    built_image("kubernetes");
    let listen = cloud.endpoint("h1");
    cloud.sh(prepare);
    let own = OwnCluster::start(&cloud, API_SERVER);
    cloud.start("h1", &format!("up --name h1 --listen {listen} --accel tcg --emulate-gpus a6000x4 {flags}"));
    (cloud, own)
}

pub fn attach(cloud: &Sandbox) {
    cloud.ctl(&format!("tenant update default --allow {API_SERVER}")).ok();
    assert_eq!(cloud.json("cluster attach ml --kubeconfig kubeconfig")["state"], "READY");
}

#[test]
fn a_pending_pod_gets_a_spot_node_and_another_after_a_preemption() {
    let (cloud, _own) = beside_own_cluster("", "--spot-notice 70s");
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
    let created =
        cloud.json("events").as_array().unwrap().iter().filter(|event| event["action"] == "vm.create").count();
    assert_eq!((created, cloud.json("node-pool get gpu")["size"].take()), (3, json!(0)));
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

#[test]
fn a_bridged_node_goes_by_its_lan_address_and_joins_again_after_a_stop() {
    let bridge = "ip netns exec h1 sh -ec 'ip link add br0 up type bridge; ip link set eth0 master br0
        ip address flush dev eth0; ip address add 10.9.0.1/24 dev br0'";
    let (cloud, _own) = beside_own_cluster(bridge, "");
    cloud.write("udhcpd.conf", "interface lan\nstart 10.9.0.77\nend 10.9.0.77\nlease_file leases\n");
    let _dhcp = Background(cloud.command("busybox").args(["udhcpd", "-f", "udhcpd.conf"]).spawn().unwrap());
    cloud.ctl("tenant update default --bridge br0").ok();
    cloud.ctl("cluster attach ml --kubeconfig kubeconfig").ok();
    cloud.ctl(&format!("vm create one --cluster ml --gpu a6000 --no-device-plugin {SMALL} --timeout 10m")).ok();
    let status = cloud.objects("nodes")[0]["status"].take();
    assert_eq!(
        (text(&status["addresses"][0]["address"]), status["capacity"].get("nvidia.com/gpu")),
        ("10.9.0.77".into(), None)
    );
    assert_eq!(cloud.json("vm get one")["ports"], json!([]));

    cloud.ctl("vm stop one").ok();
    until(&cloud, "the Node has gone", || cloud.objects("nodes").is_empty());
    cloud.ctl("vm start one").ok();
    cloud.apply(json!([deployment("hello", 1, 0, "echo hello")]));
    await_pods(&cloud, "hello", 1);
    until(&cloud, "its log can be read", || cloud.kubectl("logs deploy/hello").ok() == "hello");

    cloud.ctl("cluster delete ml -y").ok();
    assert_eq!((cloud.list("vm").len(), cloud.objects("nodes").len()), (0, 0));
    assert_eq!(cloud.objects("events --field-selector reason=Killing").len(), 1, "it was drained");
}
