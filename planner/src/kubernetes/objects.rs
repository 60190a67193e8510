//! The fields of Kubernetes's objects that the cloud reads.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub type Labels = BTreeMap<String, String>;
/// By resource, in cores, bytes or pieces.
pub type Amounts = BTreeMap<String, f64>;

macro_rules! objects {
    ($($name:ident { $($(#[$attribute:meta])* $field:ident: $kind:ty),* $(,)? })*) => {$(
        #[derive(Debug, Clone, Default, Serialize, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name { $($(#[$attribute])* pub $field: $kind),* }
    )*};
}

objects! {
    Status { message: String }
    Version { git_version: String }
    Metadata {
        name: String,
        namespace: String,
        uid: String,
        resource_version: String,
        labels: Labels,
        annotations: Labels,
        owner_references: Vec<Owner>,
        deletion_timestamp: Option<String>,
        deletion_grace_period_seconds: i64,
    }
    Owner { kind: String }
    Named { metadata: Metadata }
    Condition { #[serde(rename = "type")] kind: String, status: String, reason: String, message: String }

    Node { metadata: Metadata, spec: NodeSpec, status: NodeStatus }
    NodeSpec { #[serde(rename = "providerID")] provider_id: String, unschedulable: bool, taints: Vec<Taint> }
    NodeStatus { conditions: Vec<Condition>, allocatable: Labels }
    Taint { key: String, value: String, effect: String }

    Pod { metadata: Metadata, spec: PodSpec, status: PodStatus }
    PodSpec {
        containers: Vec<Container>,
        init_containers: Vec<Container>,
        node_selector: Labels,
        affinity: Affinity,
        tolerations: Vec<Toleration>,
        termination_grace_period_seconds: i64,
        volumes: Vec<Volume>,
    }
    PodStatus { conditions: Vec<Condition>, nominated_node_name: String }
    Container { resources: Resources, restart_policy: String }
    Resources { requests: Labels }
    Toleration { key: String, operator: String, value: String, effect: String }
    Affinity { node_affinity: NodeAffinity }
    NodeAffinity { #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")] required: Option<NodeSelector> }
    NodeSelector { node_selector_terms: Vec<Term> }
    Term { match_expressions: Vec<Expression>, match_fields: Vec<Expression> }
    Expression { key: String, operator: String, values: Vec<String> }
    Volume { host_path: HostPath }
    HostPath { path: String }

    DaemonSet { spec: DaemonSetSpec }
    DaemonSetSpec { template: Pod }
    PersistentVolume { spec: PersistentVolumeSpec }
    PersistentVolumeSpec { persistent_volume_reclaim_policy: String, nfs: Nfs }
    Nfs { server: String }
    TokenRequest { status: TokenStatus }
    TokenStatus { token: String }
}

/// As "500m", "1.5Gi" or "1e3". The API server has checked it, so anything else counts as nothing.
fn quantity(text: &str) -> f64 {
    const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
    let number = text.trim_end_matches(char::is_alphabetic);
    let position = |units: &[&str]| units.iter().position(|unit| *unit == &text[number.len()..]).map(|at| at as i32);
    let factor = position(&BINARY).map(|at| 1024f64.powi(at + 1)).or(position(&DECIMAL).map(|at| 1000f64.powi(at - 3)));
    number.parse().unwrap_or(0.0) * factor.unwrap_or(0.0)
}

pub fn amounts(texts: &Labels) -> Amounts {
    texts.iter().map(|(resource, text)| (resource.clone(), quantity(text))).collect()
}

impl Node {
    pub fn readiness(&self) -> Option<&Condition> {
        self.status.conditions.iter().find(|condition| condition.kind == "Ready")
    }
}

impl Pod {
    pub fn path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods/{}", self.metadata.namespace, self.metadata.name)
    }

    /// A DaemonSet's or the kubelet's own. It neither keeps a node nor leaves it.
    pub fn belongs_to_node(&self) -> bool {
        self.metadata.owner_references.iter().any(|owner| ["DaemonSet", "Node"].contains(&owner.kind.as_str()))
    }

    /// The scheduler has tried, and no other pod is making way for it.
    pub fn is_unschedulable(&self) -> bool {
        let has_failed =
            self.status.conditions.iter().any(|it| it.kind == "PodScheduled" && it.reason == "Unschedulable");
        has_failed && self.status.nominated_node_name.is_empty() && self.metadata.deletion_timestamp.is_none()
    }

    pub fn requests(&self) -> Amounts {
        let (sidecars, first): (Vec<_>, Vec<_>) =
            self.spec.init_containers.iter().partition(|it| it.restart_policy == "Always");
        let mut sum = Amounts::from([("pods".to_owned(), 1.0)]);
        for (resource, amount) in
            self.spec.containers.iter().chain(sidecars).flat_map(|it| amounts(&it.resources.requests))
        {
            *sum.entry(resource).or_default() += amount;
        }
        for (resource, amount) in first.into_iter().flat_map(|it| amounts(&it.resources.requests)) {
            let total = sum.entry(resource).or_default();
            *total = total.max(amount);
        }
        sum
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn quantities_have_their_units() {
        let read = ["4", "500m", "1.5Gi", "2k", "1e3", "1E", "3Zi", ""].map(super::quantity);
        assert_eq!(read, [4.0, 0.5, 1_610_612_736.0, 2000.0, 1000.0, 1e18, 0.0, 0.0]);
    }
}
