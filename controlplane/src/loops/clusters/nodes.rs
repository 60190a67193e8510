//! Gives each VM that is to join a token, drains those that leave, and deletes the Nodes of those that have gone.

use std::collections::HashMap;
use std::time::Duration;

use gpucloud_api::v1::cluster_node::Step;
use gpucloud_api::v1::vm::State as VmState;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::{Roster, Sight, drain, release};
use crate::core::Leader;
use crate::kubernetes::authority::bootstrap_token;
use crate::kubernetes::client::{Kube, Outcome, brief, if_found};
use crate::kubernetes::objects::{Node, amounts};
use crate::kubernetes::route::source_address;
use crate::kubernetes::version::check_skew;
use crate::state::store::Vm;
use crate::state::store::vm::Claim;
use crate::state::{CLUSTER_LABEL, gpu_resource, provider_id};

const TOKEN_LIFETIME: Duration = Duration::from_secs(15 * 60);
const SECRETS: &str = "/api/v1/namespaces/kube-system/secrets";
/// A kubelet that leaves its addresses to the cloud has it until they are set.
const UNINITIALISED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
/// The cloud has cordoned it, and not its tenant.
pub const CORDONED: &str = "gpucloud/cordoned";
const HOST_PATIENCE: Duration = Duration::from_secs(5);

/// By their ids, when each was last given its time.
pub type Tokens = HashMap<String, Instant>;
/// By the ids of their VMs.
pub type Joined = HashMap<String, Node>;

/// Its path and its content.
pub fn token_secret(id: &str, secret: &str, vm_name: &str, expire_ms: i64) -> (String, Value) {
    let name = format!("bootstrap-token-{id}");
    let data = json!({
        "description": format!("for the gpucloud VM {vm_name}"),
        "token-id": id,
        "token-secret": secret,
        "expiration": jiff::Timestamp::from_second(expire_ms / 1000).unwrap_or_default().to_string(),
        "usage-bootstrap-authentication": "true",
        "auth-extra-groups": "system:bootstrappers:kubeadm:default-node-token",
    });
    let (kind, metadata) = ("bootstrap.kubernetes.io/token", json!({"name": name}));
    (
        format!("{SECRETS}/{name}"),
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": kind, "stringData": data}),
    )
}

pub fn node_path(name: &str) -> String {
    format!("/api/v1/nodes/{name}")
}

/// Whether it should have a Node. A silent host cannot say that a leaving VM has gone.
fn is_present(roster: &Roster, vm: &Vm, now_ms: i64) -> bool {
    let is_over = vm.state() == VmState::Preempting && (vm.node().is_drained || vm.preempt_time_ms <= now_ms);
    vm.claim() == Claim::Held
        && vm.state() != VmState::Deleting
        && !(roster.silent.contains(&vm.id) && (is_over || roster.cluster.deleting))
}

pub async fn tend(
    leader: &Leader,
    kube: &mut Kube,
    roster: &Roster,
    tokens: &mut Tokens,
    sight: &mut Sight,
) -> Outcome<Joined> {
    let (mut joined, now_ms) = (Joined::new(), leader.ambient.now_ms());
    let present = || roster.workers.iter().filter(|vm| is_present(roster, vm, now_ms));
    let by_provider_id: HashMap<_, _> = present().map(|vm| (provider_id(&vm.id), vm)).collect();
    for node in
        kube.list::<Node>(&format!("/api/v1/nodes?labelSelector={CLUSTER_LABEL}%3D{}", roster.cluster.id)).await?
    {
        match by_provider_id.get(&node.spec.provider_id).filter(|vm| vm.name == node.metadata.name) {
            Some(vm) => drop(joined.insert(vm.id.clone(), node)),
            // A VM that has started since the roster was read cannot have joined yet.
            None if node.spec.provider_id.starts_with(&provider_id("")) => {
                kube.delete(&node_path(&node.metadata.name)).await?
            }
            None => {}
        }
    }

    let (mut steps, mut valid) = (HashMap::new(), Tokens::new());
    for vm in present().filter(|vm| vm.state() == VmState::Preempting && !vm.node().is_drained) {
        let obstacle = match joined.get(&vm.id) {
            Some(node) => drain::drain(kube, vm, node, leader.ambient.now_ms()).await?,
            None => None,
        };
        match obstacle {
            Some(obstacle) => drop(steps.insert(vm.id.clone(), (Step::Draining, obstacle))),
            None => release(leader, vm).await,
        }
    }
    for vm in present().filter(|vm| !vm.is_leaving()) {
        let step = match joined.get(&vm.id) {
            Some(node) => welcome(leader, kube, roster, vm, node).await?,
            None => (Step::Joining, invite(leader, kube, vm, &sight.version, tokens, &mut valid).await?),
        };
        steps.insert(vm.id.clone(), step);
    }
    for spent in tokens.keys().filter(|id| !valid.contains_key(*id)) {
        kube.delete(&token_secret(spent, "", "", 0).0).await?;
    }
    (*tokens, sight.nodes) = (valid, steps);
    Ok(joined)
}

/// Returns why it gets no token, if it does not.
async fn invite(
    leader: &Leader,
    kube: &mut Kube,
    vm: &Vm,
    version: &str,
    tokens: &Tokens,
    valid: &mut Tokens,
) -> Outcome<String> {
    let (id, secret) = bootstrap_token(&leader.identity.secrets, &vm.id, vm.run);
    if let Some(issued) = tokens.get(&id).filter(|issued| issued.elapsed() < TOKEN_LIFETIME / 3) {
        valid.insert(id, *issued);
        return Ok(String::new());
    }
    if let Err(skew) = check_skew(&vm.image.clone().unwrap_or_default(), version) {
        return Ok(skew);
    }
    match if_found::<Node>(kube.get(&node_path(&vm.name)).await)? {
        Some(node) if node.spec.provider_id == provider_id(&vm.id) => {
            // It may only have joined since the list was made.
            let label = json!({"metadata": {"labels": {CLUSTER_LABEL: vm.node().cluster_id}}});
            return kube.patch(&node_path(&vm.name), label).await.map(|()| String::new());
        }
        Some(_) => return Ok("the cluster has another node of this name; delete that, or this VM".to_owned()),
        None => {}
    }
    let (path, secret) =
        token_secret(&id, &secret, &vm.name, leader.ambient.now_ms() + TOKEN_LIFETIME.as_millis() as i64);
    kube.apply(&path, secret).await?;
    valid.insert(id, Instant::now());
    Ok(String::new())
}

async fn welcome(leader: &Leader, kube: &mut Kube, roster: &Roster, vm: &Vm, node: &Node) -> Outcome<(Step, String)> {
    let path = node_path(&vm.name);
    // It has started again before its Node could be deleted.
    if node.metadata.annotations.contains_key(CORDONED) {
        kube.patch(&path, json!({"metadata": {"annotations": {CORDONED: null}}, "spec": {"unschedulable": null}}))
            .await?;
    }
    if vm.node().published_port != 0 && node.spec.taints.iter().any(|taint| taint.key == UNINITIALISED) {
        let asked = timeout(HOST_PATIENCE, source_address(leader, &roster.cluster, (&vm.host_id).into())).await;
        let Ok(Some(address)) = asked else {
            return Ok((Step::NotReady, "its host does not give its address".to_owned()));
        };
        let addresses = json!([{"type": "InternalIP", "address": address}, {"type": "Hostname", "address": vm.name}]);
        kube.patch(&format!("{path}/status"), json!({"status": {"addresses": addresses}})).await?;
        let Node { metadata, mut spec, .. } = kube.get(&path).await?;
        spec.taints.retain(|taint| taint.key != UNINITIALISED);
        let change =
            json!({"metadata": {"resourceVersion": metadata.resource_version}, "spec": {"taints": spec.taints}});
        // If it has changed meanwhile, the next round does it.
        kube.patch(&path, change)
            .await
            .or_else(|it| if it.code == Some(http::StatusCode::CONFLICT) { Ok(()) } else { Err(it) })?;
        return Ok((Step::NotReady, "it is being given its address".to_owned()));
    }
    let resource = leader.read(|state| state.model_of(vm).map(gpu_resource));
    let lacks = |resource: &&str| amounts(&node.status.allocatable).get(*resource).is_none_or(|count| *count == 0.0);
    // A GPU Operator may advertise MIG instances under names of its own.
    Ok(match (node.readiness(), resource.filter(|it| lacks(it) && vm.spec().mig.is_empty())) {
        (Some(ready), _) if ready.status != "True" => (Step::NotReady, brief(&ready.message)),
        (None, _) => (Step::NotReady, String::new()),
        (_, Some(resource)) if vm.node().settings().no_device_plugin => {
            (Step::Ready, format!("it waits for your device plugin to advertise {resource}"))
        }
        (_, Some(resource)) => (Step::NotReady, format!("it has yet to advertise {resource}")),
        _ => (Step::Ready, String::new()),
    })
}
