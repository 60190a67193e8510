//! Packs a cluster's pending pods onto the nodes that it has or is about to have, and onto as few new nodes as
//! possible.
//!
//! [`NodeShape`] knows only some of Kubernetes's rules. For the others, such as a pod's affinity or its volumes, the
//! packing believes Kubernetes's scheduler. If a pod stays pending beside a node that seems to fit, that node does not
//! fit. If that node is empty as well, another node from the same pool would be no better, and the pool ignores the
//! pod.

use gpucloud_common::ids::{NodePoolId, VmId};
use std::cmp::Reverse;
use std::collections::HashSet;

use super::node_shape::NodeShape;
use super::objects::{Pod, Resources};

/// A node that exists, or that a pool is going to add.
#[derive(Debug, Default)]
pub(super) struct NodeSlot {
    /// This is `None` for a node that has no VM yet.
    pub vm_id: Option<VmId>,
    /// This is `None` for a node that the tenant has made outside any pool.
    pub pool_id: Option<NodePoolId>,
    /// The node will turn out to have one of these shapes.
    pub shapes: Vec<NodeShape>,
    /// Whether Kubernetes's scheduler can put pods on the node now.
    pub is_schedulable: bool,
    /// Whether the node has been unchanged for so long that Kubernetes's scheduler has tried every older pod on it.
    pub is_settled: bool,
    /// Whether the node has no pod that would keep it from being removed.
    pub is_empty: bool,
    /// The packing sets this when it assigns a pending pod to the node.
    pub is_needed: bool,
}

impl NodeSlot {
    pub fn is_in_pool(&self, pool_id: &NodePoolId) -> bool {
        self.pool_id.as_ref() == Some(pool_id)
    }
}

/// A node pool that the packing may add nodes to.
pub(super) struct PoolGrowth {
    pub pool_id: NodePoolId,
    /// A new node will have one of these shapes.
    pub shapes: Vec<NodeShape>,
    pub max_new_nodes: u32,
    /// The packing sets this field and the next.
    pub new_nodes: u32,
    pub wants_more_than_max: bool,
}

pub(super) struct PendingPod {
    pub pod: Pod,
    /// Whether the pod has been pending for so long that Kubernetes's scheduler has tried it on every settled node.
    pub is_settled: bool,
}

/// A pod for which a pool adds no node, because an empty node of that pool did not take it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct IgnoredPod {
    pub pod_uid: String,
    pub pool_id: NodePoolId,
}

impl IgnoredPod {
    pub fn new(pod: &Pod, pool_id: &NodePoolId) -> Self {
        Self { pod_uid: pod.metadata.uid.clone(), pool_id: pool_id.clone() }
    }
}

pub(super) struct Packing<'a> {
    /// A pod goes to the first of these nodes that fits. New nodes are added at the end.
    pub nodes: &'a mut Vec<NodeSlot>,
    /// A new node comes from the first of these pools that fits.
    pub pools: &'a mut [PoolGrowth],
    /// The packing obeys this set, and adds to it.
    pub ignored: &'a mut HashSet<IgnoredPod>,
}

impl Packing<'_> {
    /// Assigns the pods, those with the most GPUs first. Small pods can then fill the gaps.
    pub fn assign_pods(&mut self, pending_pods: &[PendingPod]) {
        let mut with_requests: Vec<_> = pending_pods.iter().map(|pending| (pending, pending.pod.requests())).collect();
        with_requests.sort_by_key(|(_, requests)| Reverse(count_gpus(requests)));
        for (pending, requests) in with_requests {
            let found = self.find_node(pending, &requests).or_else(|| self.add_node(&pending.pod, &requests));
            let Some(index) = found else { continue };
            let node = &mut self.nodes[index];
            node.shapes.retain(|shape| shape.fits_pod(&pending.pod, &requests));
            for shape in &mut node.shapes {
                shape.subtract(&requests);
            }
            node.is_needed = true;
        }
    }

    fn find_node(&self, pending: &PendingPod, requests: &Resources) -> Option<usize> {
        self.nodes.iter().position(|node| {
            let is_ruled_out = if node.is_schedulable {
                node.is_settled && pending.is_settled
            } else {
                node.pool_id
                    .as_ref()
                    .is_some_and(|pool_id| self.ignored.contains(&IgnoredPod::new(&pending.pod, pool_id)))
            };
            !is_ruled_out && any_shape_fits(&node.shapes, &pending.pod, requests)
        })
    }

    /// Returns the index of the new node, or `None` if no pool can add a node for the pod.
    fn add_node(&mut self, pod: &Pod, requests: &Resources) -> Option<usize> {
        for pool in self.pools.iter_mut().filter(|pool| any_shape_fits(&pool.shapes, pod, requests)) {
            let as_ignored = IgnoredPod::new(pod, &pool.pool_id);
            if self.ignored.contains(&as_ignored) {
                continue;
            }
            let is_unused = |node: &NodeSlot| {
                node.is_in_pool(&pool.pool_id) && node.is_schedulable && node.is_empty && !node.is_needed
            };
            if self.nodes.iter().any(is_unused) {
                self.ignored.insert(as_ignored);
            } else if pool.new_nodes == pool.max_new_nodes {
                pool.wants_more_than_max = true;
            } else {
                pool.new_nodes += 1;
                let node = NodeSlot {
                    pool_id: Some(pool.pool_id.clone()),
                    shapes: pool.shapes.clone(),
                    ..NodeSlot::default()
                };
                self.nodes.push(node);
                return Some(self.nodes.len() - 1);
            }
        }
        None
    }
}

fn any_shape_fits(shapes: &[NodeShape], pod: &Pod, requests: &Resources) -> bool {
    shapes.iter().any(|shape| shape.fits_pod(pod, requests))
}

fn count_gpus(requests: &Resources) -> u64 {
    requests.iter().filter(|(resource, _)| resource.ends_with("/gpu")).map(|(_, count)| *count as u64).sum()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::kubernetes::objects::Taint;

    /// A node with 8 GPUs has the taint "big".
    fn shape(gpus: u32) -> NodeShape {
        let free = [("pods", 110.0), ("cpu", 4.0), ("nvidia.com/gpu", gpus.into())];
        let mut shape = NodeShape {
            labels: [("model".to_owned(), format!("x{gpus}"))].into(),
            taints: Vec::new(),
            free: free.map(|(resource, amount)| (resource.to_owned(), amount)).into(),
        };
        if gpus == 8 {
            shape.taints.push(Taint { key: "big".into(), effect: "NoSchedule".into(), ..Taint::default() });
        }
        shape
    }

    fn pending_pod(gpus: u32, mut spec: Value) -> PendingPod {
        spec["containers"] = json!([{"resources": {"requests": {"nvidia.com/gpu": gpus.to_string(), "cpu": "100m"}}}]);
        let pod = serde_json::from_value(json!({"metadata": {"uid": gpus.to_string()}, "spec": spec})).unwrap();
        PendingPod { pod, is_settled: false }
    }

    #[derive(Debug, PartialEq)]
    struct Outcome {
        /// These are the new nodes of three pools with 1, 4 and 8 GPUs, each of which may add three nodes.
        new_nodes: [u32; 3],
        ignored_pods: usize,
    }

    fn pack(pods: &[PendingPod], mut nodes: Vec<NodeSlot>) -> Outcome {
        let mut pools = [1, 4, 8].map(|gpus| PoolGrowth {
            pool_id: gpus.to_string().into(),
            shapes: vec![shape(gpus)],
            max_new_nodes: 3,
            new_nodes: 0,
            wants_more_than_max: false,
        });
        let mut ignored = HashSet::new();
        Packing { nodes: &mut nodes, pools: &mut pools, ignored: &mut ignored }.assign_pods(pods);
        Outcome { new_nodes: pools.map(|pool| pool.new_nodes), ignored_pods: ignored.len() }
    }

    #[test]
    fn pods_get_the_fewest_and_smallest_nodes_that_take_them() {
        let new_nodes_for = |gpu_counts: &[u32]| {
            let pods: Vec<_> = gpu_counts.iter().map(|gpus| pending_pod(*gpus, json!({}))).collect();
            pack(&pods, Vec::new()).new_nodes
        };
        assert_eq!(new_nodes_for(&[1, 3, 2, 2]), [0, 2, 0]);
        assert_eq!(new_nodes_for(&[1; 5]), [3, 1, 0]);
        assert_eq!(new_nodes_for(&[0; 41]), [2, 0, 0]);
        assert_eq!(new_nodes_for(&[4; 9]), [0, 3, 0]);
        assert_eq!(new_nodes_for(&[8, 9]), [0, 0, 0]);
    }

    #[test]
    fn selectors_affinity_and_tolerations_choose_the_pool() {
        let new_nodes_for = |spec| pack(&[pending_pod(1, spec)], Vec::new()).new_nodes;
        let tolerations = json!([{"key": "big", "operator": "Exists"}]);
        let terms = json!([{"matchExpressions": [{"key": "model", "operator": "NotIn", "values": ["x1", "x4"]}]}]);
        let affinity =
            json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
        assert_eq!(new_nodes_for(json!({"tolerations": tolerations, "affinity": affinity})), [0, 0, 1]);
        assert_eq!(new_nodes_for(json!({"nodeSelector": {"model": "x4"}})), [0, 1, 0]);
    }

    #[test]
    fn the_scheduler_has_the_last_word_and_an_empty_node_is_never_doubled() {
        let new_pod = || [pending_pod(2, json!({}))];
        let old_pod = || new_pod().map(|pending| PendingPod { is_settled: true, ..pending });
        let booting =
            || NodeSlot { pool_id: Some("4".into()), shapes: vec![shape(4)], is_empty: true, ..NodeSlot::default() };
        let empty = || NodeSlot { is_schedulable: true, is_settled: true, ..booting() };
        let busy = || NodeSlot { is_empty: false, ..empty() };
        let no_change = Outcome { new_nodes: [0, 0, 0], ignored_pods: 0 };

        assert_eq!(pack(&old_pod(), vec![booting()]), no_change, "a node is on its way");
        assert_eq!(pack(&new_pod(), vec![busy()]), no_change, "the scheduler has yet to try the pod");
        let one_more_node = Outcome { new_nodes: [0, 1, 0], ..no_change };
        assert_eq!(pack(&old_pod(), vec![busy()]), one_more_node, "the node's pods may be in the way");
        let pod_is_ignored = Outcome { ignored_pods: 1, ..no_change };
        assert_eq!(pack(&old_pod(), vec![empty()]), pod_is_ignored, "another node would be no better");
    }
}
