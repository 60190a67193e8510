//! Joins a cluster with kubeadm, and starts what a node runs beside the kubelet.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;
use std::{io, thread};

use base64::prelude::{BASE64_STANDARD, Engine};
use gpucloud_agent::BootConfig;
use gpucloud_agent::cluster::{Membership, Node, PodNetwork};
use serde_json::json;

use super::api::{Api, CA};
use super::pod_network::{self, CONTROL_PLANE, PODS};
use super::{ReportError, device_plugin, retry_until_success, write_secret};
use crate::lan;
use crate::tools::{run_tool, sync};

const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
const KUBELET_PKI: &str = "/var/lib/kubelet/pki";
const CREDENTIAL: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
/// This file names the VM whose credentials are on the disk. In an image made from a node, that is another VM.
const JOINED_AS: &str = "/etc/kubernetes/gpucloud-node";
const DISCOVERY: &str = "/run/gpucloud/discovery.conf";
const JOIN_CONFIG: &str = "/run/gpucloud/join.json";
const SANDBOX_IMAGE: &str = "localhost/sandbox:1";
const LEASE_POLLS: u32 = 60;

pub fn run(boot: &BootConfig, membership: &Membership, node: &Node, report_error: ReportError) {
    if File::create_new("/run/gpucloud/node.begun").is_ok() {
        pod_network::clear_pod_range();
    }
    thread::scope(|scope| {
        if !node.resource.is_empty() {
            let serve = || device_plugin::serve(&boot.gpus, node, &|| report_error(String::new()));
            scope.spawn(move || retry_until_success("offer its GPUs", report_error, serve));
        }
        let runtime = scope.spawn(|| retry_until_success("start containerd", report_error, start_containerd));
        retry_until_success("join its cluster", report_error, || {
            configure_kubelet(boot, node).and_then(|()| join(boot, membership, node))
        });
        runtime.join().expect("the thread does not panic");
        let api = Api { server: &membership.server, credential: CREDENTIAL };
        match node.pod_network {
            PodNetwork::AddOn => {}
            PodNetwork::Local => pod_network::maintain_local_network(boot, &api),
            PodNetwork::Routed => {
                retry_until_success("set up its network", report_error, || {
                    pod_network::open_tunnel(boot)?;
                    pod_network::add_route(CONTROL_PLANE, api.host().parse().map_err(io::Error::other)?)?;
                    start_kube_proxy(boot)
                });
                pod_network::maintain_routes(boot, &api)
            }
        }
    });
}

fn start_containerd() -> io::Result<()> {
    run_tool("modprobe", &["--all", "overlay", "br_netfilter"])?;
    fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
    run_tool("systemctl", &["start", "containerd"])?;
    let images = |arguments: &[&str]| run_tool("ctr", &[&["--namespace", "k8s.io", "images"], arguments].concat());
    images(&["import", "/usr/lib/gpucloud/sandbox.tar"])?;
    // The image is pinned, because no registry could bring it back once the kubelet had collected it.
    images(&["label", SANDBOX_IMAGE, "io.cri-containerd.pinned=pinned"])
}

fn await_lease() -> io::Result<Ipv4Addr> {
    for _ in 0..LEASE_POLLS {
        if let Some(address) = lan::address() {
            return Ok(address);
        }
        thread::sleep(Duration::from_secs(1));
    }
    Err(io::Error::other("the LAN's DHCP server has given it no address"))
}

/// Overrides the cluster's own kubelet settings, which were written for its first machines and need not hold in this
/// VM.
fn configure_kubelet(boot: &BootConfig, node: &Node) -> io::Result<()> {
    let mut settings = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "providerID": node.provider_id,
        "cgroupDriver": "systemd",
        "resolvConf": "/etc/resolv.conf",
        "authentication": {"x509": {"clientCAFile": CA}},
    });
    let mut flags =
        vec![format!("--node-labels={}", node.labels.join(",")), format!("--hostname-override={}", boot.name)];
    if !node.taints.is_empty() {
        flags.push(format!("--register-with-taints={}", node.taints.join(",")));
    }
    if node.published_port != 0 {
        settings["port"] = node.published_port.into();
        flags.push("--cloud-provider=external".to_owned());
    } else {
        flags.push(format!("--node-ip={}", if node.is_on_lan { await_lease()? } else { boot.address }));
    }
    fs::write("/etc/kubernetes/kubelet.d/10-gpucloud.conf", settings.to_string())?;
    fs::write("/run/gpucloud/kubelet.env", format!("KUBELET_GPUCLOUD_ARGS={}\n", flags.join(" ")))
}

fn join(boot: &BootConfig, Membership { server, ca, .. }: &Membership, node: &Node) -> io::Result<()> {
    let cluster =
        json!({"server": format!("https://{server}"), "certificate-authority-data": BASE64_STANDARD.encode(ca)});
    let bootstrap_kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "it", "cluster": cluster}],
        "users": [{"name": "it", "user": {"token": node.token}}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "current-context": "it",
    });
    if fs::read_to_string(JOINED_AS).is_ok_and(|id| id == node.provider_id) && Path::new(KUBECONFIG).exists() {
        // The kubelet falls back on this file if its certificate expired while the VM was off.
        write_secret("/etc/kubernetes/bootstrap-kubelet.conf", &bootstrap_kubeconfig.to_string())?;
        return run_tool("systemctl", &["start", "kubelet"]);
    }
    fs::remove_file(KUBECONFIG).ok();
    fs::remove_file(CA).ok();
    fs::remove_dir_all(KUBELET_PKI).ok();
    write_secret(DISCOVERY, &bootstrap_kubeconfig.to_string())?;
    let config = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "JoinConfiguration",
        "discovery": {"file": {"kubeConfigPath": DISCOVERY}},
        "nodeRegistration": {"name": boot.name, "criSocket": "unix:///run/containerd/containerd.sock"},
        // The image is known to pass the preflight checks.
        "skipPhases": ["preflight"],
        "timeouts": {"discovery": "30s", "tlsBootstrap": "2m"},
    });
    fs::write(JOIN_CONFIG, config.to_string())?;
    run_tool("kubeadm", &["join", "--config", JOIN_CONFIG]).map_err(|error| {
        let message = error.to_string();
        io::Error::other(message.lines().rfind(|line| line.starts_with("error")).unwrap_or(&message))
    })?;
    // Without a sync, a power cut could leave the marker file on the disk and lose the credentials.
    sync();
    fs::write(JOINED_AS, &node.provider_id)
}

/// Starts kube-proxy with the kubelet's credentials, which the control plane allows to read Services.
fn start_kube_proxy(boot: &BootConfig) -> io::Result<()> {
    let command = format!(
        "--collect --unit kube-proxy --property Restart=always --property RestartSec=2 kube-proxy --proxy-mode=nftables \
         --kubeconfig={KUBECONFIG} --cluster-cidr={PODS} --hostname-override={}",
        boot.name
    );
    if Path::new("/run/systemd/transient/kube-proxy.service").exists() {
        return Ok(());
    }
    run_tool("systemd-run", &Vec::from_iter(command.split_whitespace()))
}
