//! Gives each VM that is to join a token, drains those that leave, and deletes the Nodes of those that have gone.

use std::collections::HashMap;
use std::time::Duration;

use gpucloud_api::kubernetes::CLUSTER_LABEL;
use gpucloud_api::v1::cluster_node::Step;
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_planner::kubernetes::objects::{Node, amounts};
use gpucloud_planner::kubernetes::version::check_skew;
use gpucloud_state::store::Vm;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::vm::Claim;
use gpucloud_state::{gpu_resource, provider_id};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::{Roster, commit, drain, release};
use crate::kubernetes::authority::bootstrap_token;
use crate::kubernetes::client::{Kube, Outcome, brief, if_found};
use crate::kubernetes::route::source_address;
use crate::leader::Leader;
use crate::leader::sight::Sight;

const TOKEN_LIFETIME: Duration = Duration::from_secs(15 * 60);
const SECRETS: &str = "/api/v1/namespaces/kube-system/secrets";
/// A kubelet that leaves its addresses to the cloud has it until they are set.
const UNINITIALISED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
/// The cloud has cordoned it, and not its tenant.
pub const CORDONED: &str = "gpucloud/cordoned";
const HOST_PATIENCE: Duration = Duration::from_secs(5);

/// By their ids, when each was last given its time.
type Tokens = HashMap<String, Instant>;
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

/// Those of the VMs that should have one. The others are deleted.
async fn find_nodes(leader: &Leader, kube: &mut Kube, roster: &Roster, present: &[&Vm]) -> Outcome<Joined> {
    let (mut joined, ours) = (Joined::new(), provider_id(""));
    for node in
        kube.list::<Node>(&format!("/api/v1/nodes?labelSelector={CLUSTER_LABEL}%3D{}", roster.cluster.id)).await?
    {
        let Some(vm_id) = node.spec.provider_id.strip_prefix(&ours).map(String::from) else { continue };
        let has_just_started = || {
            leader.read(|state| {
                state.compute.vms.require(&vm_id).is_ok_and(|vm| vm.claim() == Claim::Held && !vm.is_leaving())
            })
        };
        match present.iter().find(|vm| vm.id == vm_id) {
            Some(vm) if vm.name == node.metadata.name => drop(joined.insert(vm_id, node)),
            None if has_just_started() => {}
            _ => kube.delete(&node_path(&node.metadata.name)).await?,
        }
    }
    Ok(joined)
}

#[derive(Default)]
pub struct Memory {
    tokens: Tokens,
    /// By their ids, the runs in which VMs have had a Node.
    joined_runs: HashMap<String, u64>,
}

impl Memory {
    pub async fn tend(
        &mut self,
        leader: &Leader,
        kube: &mut Kube,
        roster: &Roster,
        sight: &mut Sight,
    ) -> Outcome<Joined> {
        let present: Vec<_> =
            roster.workers.iter().filter(|vm| is_present(roster, vm, leader.ambient.now_ms())).collect();
        let joined = find_nodes(leader, kube, roster, &present).await?;
        let has_joined = |vm: &&&Vm| joined.contains_key(&vm.id) || self.joined_runs.get(&vm.id) == Some(&vm.run);
        self.joined_runs = present.iter().filter(has_joined).map(|vm| (vm.id.clone(), vm.run)).collect();

        let (mut steps, mut valid) = (HashMap::new(), Tokens::new());
        for vm in present.iter().filter(|vm| vm.state() == VmState::Preempting && !vm.node().is_drained) {
            let obstacle = match joined.get(&vm.id) {
                Some(node) => drain::drain(kube, vm, node, leader.ambient.now_ms()).await?,
                None => None,
            };
            match obstacle {
                Some(obstacle) => drop(steps.insert(vm.id.clone(), (Step::Draining, obstacle))),
                None => release(leader, vm).await,
            }
        }
        for vm in present.iter().filter(|vm| !vm.is_leaving()) {
            let step = match joined.get(&vm.id) {
                Some(node) => welcome(leader, kube, roster, vm, node).await?,
                None => (Step::Joining, self.invite(leader, kube, vm, &sight.version, &mut valid).await?),
            };
            steps.insert(vm.id.clone(), step);
        }
        for spent in self.tokens.keys().filter(|id| !valid.contains_key(*id)) {
            kube.delete(&token_secret(spent, "", "", 0).0).await?;
        }
        (self.tokens, sight.nodes) = (valid, steps);
        Ok(joined)
    }

    /// Returns why it gets no token, if it does not.
    async fn invite(
        &self,
        leader: &Leader,
        kube: &mut Kube,
        vm: &Vm,
        version: &str,
        valid: &mut Tokens,
    ) -> Outcome<String> {
        let (id, secret) = bootstrap_token(leader, &vm.id, vm.run);
        if let Some(issued) = self.tokens.get(&id).filter(|issued| issued.elapsed() < TOKEN_LIFETIME / 3) {
            valid.insert(id, *issued);
            return Ok(String::new());
        }
        if let Err(skew) = check_skew(&vm.image.clone().unwrap_or_default(), version) {
            return Ok(skew);
        }
        match if_found::<Node>(kube.get(&node_path(&vm.name)).await)? {
            // It has lost that label, or has joined since the list was made.
            Some(node) if node.spec.provider_id == provider_id(&vm.id) => {
                let label = json!({"metadata": {"labels": {CLUSTER_LABEL: vm.node().cluster_id}}});
                kube.patch(&node_path(&vm.name), label).await?;
            }
            Some(_) => return Ok("the cluster has another node of this name; delete that, or this VM".to_owned()),
            // A kubelet registers only as it starts.
            None if self.joined_runs.contains_key(&vm.id) => {
                if !vm.node().pool_id.is_empty() {
                    commit(leader, Action::DeleteVm(vm.id.clone())).await;
                }
                return Ok(format!(
                    "its Node has been deleted; it joins again after `gcloudctl vm reboot {}`",
                    vm.name
                ));
            }
            None => {
                let expire_ms = leader.ambient.now_ms() + TOKEN_LIFETIME.as_millis() as i64;
                let (path, secret) = token_secret(&id, &secret, &vm.name, expire_ms);
                kube.apply(&path, secret).await?;
                valid.insert(id, Instant::now());
            }
        }
        Ok(String::new())
    }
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
