//! Finds out whether a cluster that is being deleted has claims to keep.

use gpucloud_client::host_of;
use gpucloud_planner::kubernetes::objects::PersistentVolume;
use gpucloud_state::store::Cluster;

use crate::kubernetes::client::{Kube, MAX_ITEMS, Outcome};

/// Whether a PersistentVolume on the cluster's own storage is marked Retain. It is true too if there are too many to tell.
pub async fn any_is_retained(kube: &mut Kube, cluster: &Cluster) -> Outcome<bool> {
    let volumes = kube.list::<PersistentVolume>("/api/v1/persistentvolumes").await?;
    let is_retained = |volume: &PersistentVolume| {
        volume.spec.persistent_volume_reclaim_policy == "Retain" && volume.spec.nfs.server == host_of(&cluster.server)
    };
    Ok(volumes.len() >= MAX_ITEMS || volumes.iter().any(is_retained))
}
