//! The Clusters page: each Kubernetes cluster with its node pools and nodes.

use gpucloud_api::v1::cluster_service_client::ClusterServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::list;
use maud::{Markup, html};

use super::{Page, vms};
use crate::context::PageContext;
use crate::{Result, cells, widgets};

fn cluster_section(context: &PageContext, cluster: &Cluster) -> Markup {
    let pool_row = |pool: &NodePool| {
        let name = html! { (pool.name) (widgets::tag(pool.spot, "spot")) };
        let scaling = pool.scaling.unwrap_or_default();
        let range = format!("{} to {}", scaling.min(), scaling.max());
        cells![name, vms::format_gpu_request(&pool.gpu_request), pool.size, range, pool.reason]
    };
    let node_row = |node: &ClusterNode| {
        cells![
            vms::link(context, &node.name),
            widgets::state_badge(node.step().as_str_name(), &node.reason),
            node.node_pool
        ]
    };
    let name = &cluster.name;
    let state = widgets::state_badge(cluster.state().as_str_name(), &cluster.reason);
    let facts = cells![state, cluster.version, cluster.server, cluster.owner];
    let add_pool = context.cli_command(&format!("node-pool create gpu --cluster {name} --gpu any --max 4"));
    html! {
        section id=(cluster.id) {
            h2 { (name) (widgets::tag(cluster.attached, "attached")) (widgets::tag(cluster.simulated, "simulated")) }
            (widgets::facts(["State", "Version", "Server", "Owner"], facts))
            @if !cluster.attached {
                (widgets::copyable_command(&context.cli_command(&format!("cluster kubeconfig {name}"))))
            }
            (widgets::table(
                ["Node pool", "GPUs per node", "Nodes", "Range", "Note"],
                cluster.node_pools.iter().map(pool_row),
                widgets::advice("This cluster has no node pool. To add nodes as pods need them, run:", &add_pool),
            ))
            @if !cluster.nodes.is_empty() {
                (widgets::table(["Node", "State", "Pool"], cluster.nodes.iter().map(node_row), ""))
            }
        }
    }
}

pub async fn page(context: &PageContext<'_>) -> Result<Page> {
    let clusters = list!(context.client, ClusterServiceClient.list_clusters, ListClustersRequest, clusters).await?;
    let advice = widgets::advice(
        "There is no Kubernetes cluster. To create one, run:",
        &context.cli_command("cluster create ml"),
    );
    let body = html! {
        @if clusters.is_empty() { div.empty { (advice) } }
        @for cluster in &clusters { (cluster_section(context, cluster)) }
    };
    Ok(Page::new("Clusters", body))
}
