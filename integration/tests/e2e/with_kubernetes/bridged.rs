//! Tests a node that has its own address on the LAN, in a cluster that has a network add-on.

use gpucloud_integration::Background;
use serde_json::{Value, json};

use super::{SMALL, await_pods, deployment, nodes, start_beside_own_cluster, text, wait_until};

/// Returns a DaemonSet that puts a CNI config on each node, as real network add-ons do.
fn add_on() -> Value {
    let ipam = json!({"type": "host-local", "subnet": "172.30.0.0/24"});
    let config = json!({"cniVersion": "1.0.0", "name": "theirs", "type": "ptp", "ipam": ipam});
    let mut set = deployment("add-on", 0, 0, &format!("sleep 5; echo '{config}' >/cni/10-theirs.conf"));
    set["kind"] = "DaemonSet".into();
    set["spec"].as_object_mut().unwrap().remove("replicas");
    let pod = &mut set["spec"]["template"]["spec"];
    pod["hostNetwork"] = json!(true);
    pod["tolerations"] = json!([{"operator": "Exists"}]);
    pod["volumes"] = json!([{"name": "cni", "hostPath": {"path": "/etc/cni/net.d"}}]);
    pod["containers"][0]["volumeMounts"] = json!([{"name": "cni", "mountPath": "/cni"}]);
    set
}

#[test]
fn a_bridged_node_goes_by_its_lan_address_and_joins_again_after_a_stop() {
    let bridge = "ip netns exec h1 sh -ec 'ip link add br0 up type bridge; ip link set eth0 master br0
        ip address flush dev eth0; ip address add 10.9.0.1/24 dev br0'";
    let (cloud, _own) = start_beside_own_cluster(bridge, "--emulate-gpus a6000x1");
    cloud.write("udhcpd.conf", "interface lan\nstart 10.9.0.77\nend 10.9.0.77\nlease_file leases\n");
    let _dhcp = Background(cloud.command("busybox").args(["udhcpd", "-f", "udhcpd.conf"]).spawn().unwrap());
    cloud.ctl("tenant update default --bridge br0").ok();
    cloud.apply(json!([add_on()]));
    cloud.ctl("cluster attach ml --kubeconfig kubeconfig").ok();
    cloud.ctl(&format!("vm create one --cluster ml --gpu a6000 --no-device-plugin {SMALL} --timeout 10m")).ok();
    let status = cloud.objects("nodes")[0]["status"].take();
    assert_eq!(
        (text(&status["addresses"][0]["address"]), status["capacity"].get("nvidia.com/gpu")),
        ("10.9.0.77".into(), None)
    );
    assert_eq!(cloud.json("vm get one")["ports"], json!([]));

    assert_eq!(cloud.ssh("one", "ls /etc/cni/net.d").ok(), "10-theirs.conf");

    // A node that is stopped leaves the cluster, and joins again when it starts.
    cloud.ctl("vm stop one").ok();
    wait_until(&cloud, "the Node has gone", || cloud.objects("nodes").is_empty());
    cloud.ctl("vm start one").ok();
    cloud.apply(json!([deployment("hello", 1, 0, "echo hello")]));
    assert!(text(&await_pods(&cloud, "hello", 1)[0]["status"]["podIP"]).starts_with("172.30.0."));
    wait_until(&cloud, "its log can be read", || cloud.kubectl("logs deploy/hello").ok() == "hello");

    // A Node that the cluster's admin has deleted comes back with a reboot.
    cloud.kubectl("delete node one").ok();
    wait_until(&cloud, "it says so", || text(&nodes(&cloud)[0]["reason"]).contains("vm reboot one"));
    cloud.ctl("vm reboot one").ok();
    wait_until(&cloud, "it is back", || nodes(&cloud)[0]["step"] == "READY");

    cloud.ctl("cluster delete ml -y").ok();
    assert_eq!((cloud.list("vm").len(), cloud.objects("nodes").len()), (0, 0));
    assert!(cloud.objects("pods -l app=hello").iter().all(|pod| pod["spec"]["nodeName"].is_null()), "it was drained");
}
