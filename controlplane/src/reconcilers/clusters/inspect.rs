//! Finds out, on each new connection, whether a cluster can take nodes, and what those nodes must bring.

use gpucloud_planner::kubernetes::objects::{DaemonSet, Version, sanitize};
use gpucloud_state::Cluster;
use serde::de::IgnoredAny;

use super::bootstrap_tokens::check_may_put_tokens;
use crate::kubernetes::client::{KubeClient, KubeResult};
use crate::leader::observed_clusters::ObservedCluster;

/// A DaemonSet that mounts this directory of its node installs a pod network.
const CNI_CONFIG_DIRECTORY: &str = "/etc/cni";

pub async fn inspect_cluster(kube: &mut KubeClient, cluster: &Cluster, observed: &mut ObservedCluster) -> KubeResult {
    let version: Version = kube.get("/version").await?;
    observed.version = sanitize(version.git_version.trim_start_matches('v'));
    // A node joins with kubeadm, which reads these two ConfigMaps.
    require_object(kube, "/api/v1/namespaces/kube-system/configmaps/kubeadm-config").await?;
    require_object(kube, "/api/v1/namespaces/kube-system/configmaps/kubelet-config").await?;

    if cluster.is_attached() {
        // A missing right should show now, and not only once there is a VM.
        check_may_put_tokens(kube).await?;
        let daemon_sets: Vec<DaemonSet> = kube.list("/apis/apps/v1/daemonsets").await?;
        let mut volumes = daemon_sets.iter().flat_map(|set| &set.spec.template.spec.volumes);
        observed.has_network_add_on = volumes.any(|volume| volume.host_path.path.starts_with(CNI_CONFIG_DIRECTORY));
    } else {
        // The cluster admits no pod without this service account.
        require_object(kube, "/api/v1/namespaces/default/serviceaccounts/default").await?;
        // This is the last object that the cloud's control plane creates as it starts.
        require_object(kube, "/apis/discovery.k8s.io/v1/namespaces/kube-system/endpointslices/kube-dns").await?;
    }
    Ok(())
}

async fn require_object(kube: &mut KubeClient, path: &str) -> KubeResult {
    kube.get::<IgnoredAny>(path).await?;
    Ok(())
}
