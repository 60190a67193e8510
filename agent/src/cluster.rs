//! A VM's part in a Kubernetes cluster, as its host hands it over.

use serde::{Deserialize, Serialize};

/// In the handover, for root alone.
pub const FILE: &str = "cluster.json";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Membership {
    /// `HOST:PORT` of the API server.
    pub server: String,
    /// PEM.
    pub ca: String,
    pub role: Role,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Role {
    ControlPlane {
        /// PEM.
        ca_key: String,
        /// A further name for the API server's certificate.
        tunnel_name: String,
    },
    Node(Node),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Node {
    pub token: String,
    pub provider_id: String,
    /// As the kubelet's flags take them.
    pub labels: Vec<String>,
    pub taints: Vec<String>,
    /// As "nvidia.com/gpu". Empty to leave its GPUs to another device plugin.
    pub resource: String,
    pub replicas: u32,
    pub pod_network: PodNetwork,
    /// It goes by its address on the LAN.
    pub is_on_lan: bool,
    /// Unless it is 0, the API server reaches the kubelet at this port of the host, whose address the controller gives.
    pub published_port: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum PodNetwork {
    /// Ours, across nodes and with Services.
    Routed,
    /// The cluster's own add-on brings it.
    AddOn,
    /// Ours, on this node alone.
    Local,
}
