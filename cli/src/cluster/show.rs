use std::time::Duration;

use gpucloud_api::v1::cluster_node::Step;
use gpucloud_api::v1::{Cluster, ClusterNode, NodePool};
use gpucloud_common::units::format_duration;

use crate::output::{self, Fields, Show};

pub fn with_reason(text: String, reason: &str) -> String {
    if reason.is_empty() { text } else { format!("{text}: {reason}") }
}

pub fn node(node: &ClusterNode) -> String {
    with_reason(format!("{} is {}", node.name, node.step().as_str_name()), &node.reason)
}

pub fn ready(nodes: &[ClusterNode]) -> usize {
    nodes.iter().filter(|node| node.step() == Step::Ready).count()
}

fn range(pool: &NodePool) -> String {
    let scaling = pool.scaling.unwrap_or_default();
    match scaling.autoscale() && scaling.min() < scaling.max() {
        true => format!("{} to {}", scaling.min(), scaling.max()),
        false => "off".to_owned(),
    }
}

impl Show for Cluster {
    fn row(&self) -> Fields {
        vec![
            ("Name", self.name.clone()),
            ("State", self.state().as_str_name().to_owned()),
            ("Version", self.version.clone()),
            ("Nodes ready", format!("{} of {}", ready(&self.nodes), self.nodes.len())),
            ("Attached", if self.attached { "yes" } else { "no" }.to_owned()),
            ("Owner", self.owner.clone()),
            ("Age", output::age(self.create_time)),
        ]
    }

    fn details(&self) -> Fields {
        let more = [("Id", self.id.clone()), ("Server", self.server.clone()), ("Reason", self.reason.clone())];
        let pool =
            |it: &NodePool| with_reason(format!("{}, size {}, scaling {}", it.name, it.size, range(it)), &it.reason);
        let pools = self.node_pools.iter().map(|it| ("Pool", pool(it)));
        self.row().into_iter().chain(more).chain(pools).chain(self.nodes.iter().map(|it| ("Node", node(it)))).collect()
    }
}

impl Show for NodePool {
    fn row(&self) -> Fields {
        vec![
            ("Name", self.name.clone()),
            ("Cluster", self.cluster.clone()),
            ("GPUs", self.gpu_request.clone().unwrap_or_default().to_string()),
            ("Spot", if self.spot { "yes" } else { "no" }.to_owned()),
            ("Nodes ready", format!("{} of {}", ready(&self.nodes), self.size)),
            ("Scaling", range(self)),
            ("Age", output::age(self.create_time)),
        ]
    }

    fn details(&self) -> Fields {
        let (settings, delay_s) =
            (self.settings.clone().unwrap_or_default(), self.scaling.unwrap_or_default().scale_down_delay_s());
        let more = [
            ("Id", self.id.clone()),
            ("Scales down after", format_duration(Duration::from_secs(delay_s.into()))),
            ("Labels", settings.labels.join(", ")),
            ("Taints", settings.taints.join(", ")),
            (
                "Pods for each GPU",
                Some(settings.gpu_replicas).filter(|it| *it > 1).map(|it| it.to_string()).unwrap_or_default(),
            ),
            ("Reason", self.reason.clone()),
        ];
        self.row().into_iter().chain(more).chain(self.nodes.iter().map(|it| ("Node", node(it)))).collect()
    }
}
