//! Tests the Kubernetes layer on top of a GPU image, which has another kernel, and Docker on the same containerd.

use gpucloud_integration::built_image;
use serde_json::json;

use super::{attach, await_pods, deployment, start_beside_own_cluster, wait_until};

#[test]
fn an_amd_node_runs_pods_beside_docker() {
    built_image("rocm-kubernetes");
    let (cloud, _own) = start_beside_own_cluster("", "--emulate-gpus w6800x1");
    attach(&cloud);
    cloud.ctl("vm create one --cluster ml --gpu w6800 --image rocm-kubernetes --vcpus 1 --timeout 10m").ok();
    cloud.ssh("one", "docker info").ok();
    let mut train = deployment(
        "train",
        1,
        0,
        "ls /dev/emulated*; wget -q -O - http://169.254.169.254/latest/meta-data/instance-type; echo",
    );
    train["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"] = json!({"amd.com/gpu": 1});
    cloud.apply(json!([train]));
    await_pods(&cloud, "train", 1);
    wait_until(&cloud, "it has its GPU and its network", || {
        cloud.kubectl("logs deploy/train").stdout == "/dev/emulated-gpu0\nw6800x1\n"
    });
}
