//! Checks what a user asks of a VM that is to join a cluster.

use gpucloud_api::text::quoted;
use gpucloud_api::v1::{CreateVmRequest, NodeSettings};
use gpucloud_api::{Invalid, invalid};
use prost::Message;
use tonic::Status;

use super::call::Call;
use crate::loops::clusters::{check_images, joining};
use crate::state::store::{Cluster, Node, Vm};
use crate::state::{CLUSTER_LABEL, State};

const MAX_REPLICAS: u32 = 64;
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
    let is_domain =
        |it: &str| it.len() <= 253 && it.split('.').all(|part| gpucloud_api::ids::check_name("", part).is_ok());
    (is_word(name) && (value.is_empty() || is_word(value)) && domain.is_none_or(is_domain))
        .then(|| domain.unwrap_or(""))
}

fn label(given: &str) -> Result<String, Invalid> {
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

fn taint(given: &str) -> Result<String, Invalid> {
    match given.trim().rsplit_once(':') {
        Some((pair, effect)) if domain_of(pair).is_some() && EFFECTS.contains(&effect) => Ok(given.trim().to_owned()),
        _ => Err(invalid!(
            "{} is not a taint: write KEY[=VALUE]:EFFECT, with one of {}",
            quoted(given),
            EFFECTS.join(", ")
        )),
    }
}

fn checked(given: &NodeSettings) -> Result<NodeSettings, Invalid> {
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

impl<T: Message> Call<T> {
    pub(super) fn own_cluster<'a>(&self, state: &'a State, name: &str) -> Result<&'a Cluster, Status> {
        let cluster = state.clusters.find(self.tenant(), name)?;
        self.caller.check_owns(state, &cluster.owned()).map(|()| cluster)
    }

    pub(super) fn node_for(&self, state: &State, request: &CreateVmRequest) -> Result<Option<Node>, Status> {
        let settings = request.node.clone().unwrap_or_default();
        if request.cluster.is_empty() {
            let refusal = || invalid!("--node-label, --taint, --gpu-replicas and --no-device-plugin need --cluster");
            return if settings == NodeSettings::default() { Ok(None) } else { Err(refusal().into()) };
        }
        let cluster = self.own_cluster(state, &request.cluster)?;
        let (settings, sight) = (checked(&settings)?, self.leader.sights.current(state, cluster));
        cluster.check_stays()?;
        sight.check_takes_nodes(cluster)?;
        Ok(Some(Node { settings: Some(settings), ..joining(state, cluster, &sight) }))
    }

    pub(super) fn check_version(&self, state: &State, vm: &Vm) -> Result<(), Status> {
        let cluster = state.clusters.get(&(&vm.node().cluster_id).into());
        match cluster.map(|it| self.leader.sights.current(state, it).version).filter(|it| !it.is_empty()) {
            Some(version) => check_images(state, vm, &version).map_err(Status::failed_precondition),
            None => Ok(()),
        }
    }
}
