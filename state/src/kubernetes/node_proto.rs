//! Converts [`ClusterNode`] from and to its stored message.

use crate::convert::{enum_or_default, non_empty, non_zero, or_empty};
use crate::{ClusterNode, proto};

impl From<proto::Node> for ClusterNode {
    fn from(message: proto::Node) -> Self {
        Self {
            cluster_id: message.cluster_id.into(),
            is_control_plane: message.is_control_plane,
            pool_id: non_empty(message.pool_id),
            pool_name: non_empty(message.pool_name),
            settings: message.settings,
            pod_network: enum_or_default(message.pod_network),
            reach: enum_or_default(message.reach),
            published_port: non_zero(message.published_port),
            is_deleted: message.is_deleted,
            is_drained: message.is_drained,
        }
    }
}

impl From<ClusterNode> for proto::Node {
    fn from(node: ClusterNode) -> Self {
        Self {
            cluster_id: node.cluster_id.into(),
            is_control_plane: node.is_control_plane,
            pool_id: or_empty(node.pool_id),
            pool_name: or_empty(node.pool_name),
            settings: node.settings,
            pod_network: node.pod_network.into(),
            reach: node.reach.into(),
            published_port: node.published_port.unwrap_or(0),
            is_deleted: node.is_deleted,
            is_drained: node.is_drained,
        }
    }
}
