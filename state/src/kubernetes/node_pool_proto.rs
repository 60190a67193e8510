//! Converts [`NodePool`] from and to its stored message.

use crate::{NodePool, proto};

impl From<proto::NodePool> for NodePool {
    fn from(message: proto::NodePool) -> Self {
        Self {
            id: message.id.into(),
            name: message.name,
            cluster_id: message.cluster_id.into(),
            create_time_ms: message.create_time_ms,
            spec: message.spec.unwrap_or_default(),
            settings: message.settings,
            scaling: message.scaling.unwrap_or_default(),
            size: message.size,
        }
    }
}

impl From<NodePool> for proto::NodePool {
    fn from(pool: NodePool) -> Self {
        Self {
            id: pool.id.into(),
            name: pool.name,
            cluster_id: pool.cluster_id.into(),
            create_time_ms: pool.create_time_ms,
            spec: Some(pool.spec),
            settings: pool.settings,
            scaling: Some(pool.scaling),
            size: pool.size,
        }
    }
}
