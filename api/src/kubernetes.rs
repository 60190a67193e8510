//! What a user may ask of a cluster's node, and the file with which kubectl reaches the cluster.

use base64::prelude::{BASE64_STANDARD, Engine};
use gpucloud_common::text::quoted;
use gpucloud_common::{Invalid, ids, invalid};
use serde_json::json;

use crate::v1::{Kubeconfig, NodeSettings};

/// By it the cloud finds its own nodes.
pub const CLUSTER_LABEL: &str = "gpucloud/cluster-id";
pub const MAX_REPLICAS: u32 = 64;
const MAX_LABELS: usize = 32;
const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

fn is_word(text: &str) -> bool {
    let is_end = |c: char| c.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(is_end)
        && text.ends_with(is_end)
        && text.chars().all(|c| is_end(c) || "-_.".contains(c))
}

/// As Kubernetes has it for labels and taints. Returns the domain of its key.
fn domain_of(pair: &str) -> Option<&str> {
    let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
    let (domain, name) = key.split_once('/').map_or((None, key), |(domain, name)| (Some(domain), name));
    let is_domain = |it: &str| it.len() <= 253 && it.split('.').all(|part| ids::check_name("", part).is_ok());
    (is_word(name) && (value.is_empty() || is_word(value)) && domain.is_none_or(is_domain))
        .then(|| domain.unwrap_or(""))
}

pub fn label(given: &str) -> Result<String, Invalid> {
    let label = given.trim();
    let domain = domain_of(label).filter(|_| label.contains('='));
    let domain = domain
        .ok_or_else(|| invalid!("{} is not a node's label: write KEY=VALUE, such as team=vision", quoted(label)))?;
    let is_under =
        |parents: [&str; 2]| parents.iter().any(|parent| format!(".{domain}").ends_with(&format!(".{parent}")));
    let is_reserved = is_under(["kubernetes.io", "k8s.io"])
        && !is_under(["node.kubernetes.io", "kubelet.kubernetes.io"])
        && !["zone=", "region="].iter().any(|name| label.starts_with(&format!("topology.kubernetes.io/{name}")));
    match is_reserved || label.starts_with(&format!("{CLUSTER_LABEL}=")) {
        true => Err(invalid!("a node may not give itself the label {}; choose a key outside {domain}", quoted(label))),
        false => Ok(label.to_owned()),
    }
}

pub fn taint(given: &str) -> Result<String, Invalid> {
    match given.trim().rsplit_once(':') {
        Some((pair, effect)) if domain_of(pair).is_some() && EFFECTS.contains(&effect) => Ok(given.trim().to_owned()),
        _ => Err(invalid!(
            "{} is not a taint: write KEY[=VALUE]:EFFECT, with one of {}",
            quoted(given),
            EFFECTS.join(", ")
        )),
    }
}

pub fn checked_settings(given: &NodeSettings) -> Result<NodeSettings, Invalid> {
    if given.gpu_replicas > MAX_REPLICAS {
        return Err(invalid!("--gpu-replicas can be at most {MAX_REPLICAS}"));
    }
    if given.gpu_replicas > 1 && given.no_device_plugin {
        return Err(invalid!(
            "with --no-device-plugin, set the replicas in your own plugin and not with --gpu-replicas"
        ));
    }
    if given.labels.len().max(given.taints.len()) > MAX_LABELS {
        return Err(invalid!("a node can be given at most {MAX_LABELS} labels and {MAX_LABELS} taints"));
    }
    let taints: Vec<_> = given.taints.iter().map(|it| taint(it)).collect::<Result<_, _>>()?;
    let identity =
        |taint: &str| [taint.split(['=', ':']).next(), taint.rsplit(':').next()].map(|it| it.map(String::from));
    if let Some(at) = (1..taints.len()).find(|at| taints[..*at].iter().any(|it| identity(it) == identity(&taints[*at])))
    {
        return Err(invalid!("the taint {} is given twice", taints[at]));
    }
    let labels = given.labels.iter().map(|it| label(it)).collect::<Result<_, _>>()?;
    Ok(NodeSettings { labels, taints, gpu_replicas: given.gpu_replicas.max(1), ..*given })
}

impl Kubeconfig {
    /// `endpoint` is any controller's.
    pub fn file(&self, endpoint: &str) -> String {
        let server = format!("https://{endpoint}");
        let ca = BASE64_STANDARD.encode(&self.certificate_authority);
        // The token is the cluster's word. As a JSON string it cannot add a key, such as a program for kubectl to run.
        let [name, server, server_name, token] = [&self.cluster, &server, &self.tls_server_name, &self.token]
            .map(|text| json!(text.replace(|c: char| !c.is_ascii_graphic(), "")));
        format!(
            "apiVersion: v1
kind: Config
clusters:
- name: {name}
  cluster:
    server: {server}
    tls-server-name: {server_name}
    certificate-authority-data: {ca}
users:
- name: {name}
  user:
    token: {token}
contexts:
- name: {name}
  context:
    cluster: {name}
    user: {name}
current-context: {name}
"
        )
    }
}
