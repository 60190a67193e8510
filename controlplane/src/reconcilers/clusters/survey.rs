//! Finds out whether a cluster can take nodes, and what they must bring.

use gpucloud_planner::kubernetes::objects::{DaemonSet, Version};
use gpucloud_state::store::Cluster;
use serde::de::IgnoredAny;

use super::nodes::token_secret;
use crate::kubernetes::client::{Kube, Outcome, brief};
use crate::leader::sight::Sight;

const CNI_CONFIGS: &str = "/etc/cni";

pub async fn survey(kube: &mut Kube, cluster: &Cluster, sight: &mut Sight) -> Outcome {
    let version: Version = kube.get("/version").await?;
    sight.version = brief(version.git_version.trim_start_matches('v'));
    for needed in ["kubeadm-config", "kubelet-config"] {
        kube.get::<IgnoredAny>(&format!("/api/v1/namespaces/kube-system/configmaps/{needed}")).await?;
    }
    if !cluster.is_attached() {
        // No pod is let in without the first, and the second is the last thing that its control plane makes.
        kube.get::<IgnoredAny>("/api/v1/namespaces/default/serviceaccounts/default").await?;
        return kube
            .get("/apis/discovery.k8s.io/v1/namespaces/kube-system/endpointslices/kube-dns")
            .await
            .map(|IgnoredAny| ());
    }
    // So that a missing right shows now, and not once there is a VM.
    let (path, secret) = token_secret("dryrun", "0000000000000000", "", 0);
    kube.apply(&format!("{path}?dryRun=All"), secret).await?;
    let sets: Vec<DaemonSet> = kube.list("/apis/apps/v1/daemonsets").await?;
    let mut volumes = sets.iter().flat_map(|set| &set.spec.template.spec.volumes);
    sight.has_network_add_on = volumes.any(|volume| volume.host_path.path.starts_with(CNI_CONFIGS));
    Ok(())
}
