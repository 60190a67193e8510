use gpucloud_api::v1::cluster_service_client::ClusterServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::list;
use maud::{Markup, html};

use super::{Page, vms};
use crate::visit::Visit;
use crate::{Result, cells, parts};

fn section(visit: &Visit, cluster: &Cluster) -> Markup {
    let pool = |it: &NodePool| {
        let (scaling, name) = (it.scaling.unwrap_or_default(), html! { (it.name) (parts::tag(it.spot, "spot")) });
        cells![name, vms::wish(&it.gpu_request), it.size, format!("{} to {}", scaling.min(), scaling.max()), it.reason]
    };
    let node = |it: &ClusterNode| {
        cells![vms::link(visit, &it.name), parts::state(it.step().as_str_name(), &it.reason), it.node_pool]
    };
    let (name, state) = (&cluster.name, parts::state(cluster.state().as_str_name(), &cluster.reason));
    let add_pool = visit.command(&format!("node-pool create gpu --cluster {name} --gpu any --max 4"));
    html! {
        section id=(cluster.id) {
            h2 { (name) (parts::tag(cluster.attached, "attached")) (parts::tag(cluster.simulated, "simulated")) }
            (parts::facts(["State", "Version", "Server", "Owner"], cells![state, cluster.version, cluster.server, cluster.owner]))
            @if !cluster.attached { (parts::command(&visit.command(&format!("cluster kubeconfig {name}")))) }
            (parts::table(
                ["Node pool", "GPUs of each", "Nodes", "Range", "Note"],
                cluster.node_pools.iter().map(pool),
                parts::advice("It has no node pool. To add nodes as pods need them:", &add_pool),
            ))
            @if !cluster.nodes.is_empty() { (parts::table(["Node", "State", "Pool"], cluster.nodes.iter().map(node), "")) }
        }
    }
}

pub async fn page(visit: &Visit<'_>) -> Result<Page> {
    let clusters = list!(visit.client, ClusterServiceClient.list_clusters, ListClustersRequest, clusters).await?;
    let body = html! {
        @if clusters.is_empty() {
            div.empty { (parts::advice("There is no Kubernetes cluster. To make one:", &visit.command("cluster create ml"))) }
        }
        @for cluster in &clusters { (section(visit, cluster)) }
    };
    Ok(Page::new("Clusters", body))
}
