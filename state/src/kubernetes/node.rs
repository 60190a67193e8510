//! A VM's part in a Kubernetes cluster.
//!
//! A running node that is deleted gets a notice, as on preemption, and so its host keeps the deadline whatever becomes
//! of the cluster or the controllers. Once it is drained it is shut down at once.

use std::sync::LazyLock;

use gpucloud_api::kubernetes::CLUSTER_LABEL;
use gpucloud_api::link::{ClusterOrder, NodeOrder};
use gpucloud_api::v1::port::Protocol;
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_api::v1::{GpuModel, NodeSettings, Port};
use gpucloud_common::Rejection;

use super::node_pool::MAX_NODES;
use crate::store::node::Reach;
use crate::store::{Node, ReleaseNode, Vm};
use crate::{Applied, State};

/// A TLS connection to a controller for a name below it is for a cluster.
pub const TUNNEL_DOMAIN: &str = "kubernetes.gpucloud.internal";
const DRAIN_NOTICE_S: u32 = 120;
const AMD_VENDOR: &str = "1002:";

pub fn provider_id(vm_id: &str) -> String {
    format!("gpucloud://{vm_id}")
}

pub fn gpu_resource(model: &GpuModel) -> &'static str {
    if model.pci_ids.iter().any(|id| id.starts_with(AMD_VENDOR)) { "amd.com/gpu" } else { "nvidia.com/gpu" }
}

/// Operators name models and their generations as they like.
fn label_value(text: &str) -> String {
    let plain: String = text.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).take(63).collect();
    plain.trim_matches('-').to_owned()
}

impl Node {
    pub fn settings(&self) -> &NodeSettings {
        static NONE: LazyLock<NodeSettings> = LazyLock::new(NodeSettings::default);
        self.settings.as_ref().unwrap_or(&NONE)
    }

    pub fn replicas(&self) -> u32 {
        self.settings().gpu_replicas.max(1)
    }

    pub fn kubelet_port(&self) -> Port {
        Port {
            port: self.published_port,
            host_port: self.published_port,
            protocol: Protocol::Tcp.into(),
            sources: Vec::new(),
        }
    }
}

impl Vm {
    /// It is empty for a VM outside any cluster.
    pub fn node(&self) -> &Node {
        static NONE: LazyLock<Node> = LazyLock::new(Node::default);
        self.node.as_deref().unwrap_or(&NONE)
    }

    pub fn is_worker(&self) -> bool {
        self.node.as_ref().is_some_and(|node| !node.is_control_plane)
    }

    /// Whether it has been deleted, though it may still be draining.
    pub fn is_deleted(&self) -> bool {
        self.state() == VmState::Deleting || self.node().is_doomed
    }

    /// Those that it has with that model of GPU, each as KEY=VALUE. Its owner's come last, and win.
    pub fn node_labels(&self, model: Option<&GpuModel>) -> Vec<String> {
        let (node, count) = (self.node(), self.spec().gpu().count);
        let instance_type = model.map_or("cpu".to_owned(), |model| format!("{}x{count}", model.name));
        let mut labels = vec![
            format!("{CLUSTER_LABEL}={}", node.cluster_id),
            format!("node.kubernetes.io/instance-type={}", label_value(&instance_type)),
            format!("gpucloud/spot={}", self.spec().spot),
            format!("karpenter.sh/capacity-type={}", if self.spec().spot { "spot" } else { "on-demand" }),
        ];
        labels.extend((!node.pool_name.is_empty()).then(|| format!("gpucloud/node-pool={}", node.pool_name)));
        if let Some(model) = model {
            let resource = gpu_resource(model);
            let product = format!("{}-{}", resource.trim_end_matches(".com/gpu"), model.name).to_uppercase();
            labels.extend([
                format!("gpucloud/gpu={}", label_value(&model.name)),
                format!("{resource}.present=true"),
                format!("{resource}.product={}", label_value(&product)),
                format!("{resource}.family={}", label_value(&model.generation).to_lowercase()),
                format!("{resource}.count={count}"),
                format!("{resource}.memory={}", model.vram_mib),
                format!("{resource}.replicas={}", node.replicas()),
            ]);
        }
        [labels, node.settings().labels.clone()].concat()
    }

    /// For a change of its ports, which must leave the kubelet's.
    pub(crate) fn with_kubelet_port(&self, mut ports: Vec<Port>) -> Vec<Port> {
        let own = self.node().kubelet_port();
        ports.extend((own.port != 0 && !ports.contains(&own)).then_some(own));
        ports
    }
}

impl State {
    pub fn model_of(&self, vm: &Vm) -> Option<&GpuModel> {
        let host = self.fleet.hosts.get(&(&vm.host_id).into())?;
        host.model_of(host.gpu(vm.gpus.first()?)?)
    }

    /// For a new VM, which has its other ports.
    pub(crate) fn enlist(&self, mut vm: Vm) -> Result<Vm, Rejection> {
        let Some(node) = &vm.node else { return Ok(vm) };
        let cluster = self.kubernetes.clusters.require(&node.cluster_id)?;
        cluster.check_stays()?;
        if !node.pool_id.is_empty() {
            self.kubernetes.node_pools.require(&node.pool_id)?;
        }
        if self.workers_of(cluster).count() >= MAX_NODES as usize && vm.is_worker() {
            return Err(Rejection::exhausted(format!("a cluster can have at most {MAX_NODES} nodes")));
        }
        if node.reach() == Reach::Published {
            let mut ports = self.assign_ports(&vm, [vm.spec().ports.clone(), vec![node.kubelet_port()]].concat())?;
            vm.node.get_or_insert_default().published_port = ports.pop().unwrap_or_default().host_port;
            vm.spec.get_or_insert_default().ports = vm.with_kubelet_port(ports);
        }
        Ok(vm)
    }

    /// Of a node that runs.
    pub(crate) fn doom(&mut self, mut vm: Vm) {
        vm.node.get_or_insert_default().is_doomed = true;
        match vm.state() {
            VmState::Preempting => self.put_vm(vm),
            _ => self.give_notice(vm, DRAIN_NOTICE_S, "it is drained, and then deleted"),
        }
    }

    pub(crate) fn release_node(&mut self, ReleaseNode { vm_id, run }: ReleaseNode) -> Applied {
        let mut vm = self.compute.vms.require(&vm_id)?.clone();
        if vm.run == run && vm.state() == VmState::Preempting {
            vm.node.get_or_insert_default().is_drained = true;
            self.put_vm(vm);
        }
        Ok(vm_id)
    }

    /// Its CA's key is still sealed, and it has no token yet.
    pub(crate) fn cluster_order(&self, vm: &Vm) -> Option<ClusterOrder> {
        let (node, cluster) = (vm.node.as_ref()?, self.kubernetes.clusters.get(&(&vm.node().cluster_id).into())?);
        let order = ClusterOrder { server: cluster.server.clone(), ca: cluster.ca.clone(), ..ClusterOrder::default() };
        if node.is_control_plane {
            return Some(ClusterOrder {
                ca_key: cluster.sealed_secret.clone(),
                tunnel_name: format!("*.{TUNNEL_DOMAIN}"),
                ..order
            });
        }
        let model = self.model_of(vm);
        let node = NodeOrder {
            token: String::new(),
            provider_id: provider_id(&vm.id),
            labels: vm.node_labels(model),
            taints: node.settings().taints.clone(),
            resource: model.filter(|_| !node.settings().no_device_plugin).map_or("", gpu_resource).to_owned(),
            replicas: node.replicas(),
            pod_network: node.pod_network,
            is_on_lan: node.reach() == Reach::Lan,
            published_port: node.published_port,
        };
        Some(ClusterOrder { node: Some(node), ..order })
    }
}
