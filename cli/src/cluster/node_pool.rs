//! `gcloudctl node-pool`. A node pool is a group of identical nodes in a Kubernetes cluster, which can grow and shrink.

use std::time::Duration;

use clap::Subcommand;
use gpucloud_api::v1::node_pool_service_client::NodePoolServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use gpucloud_common::units::parse_duration;

use super::{wait, whole_seconds};
use crate::error::{Exit, Result};
use crate::flags;
use crate::session::Session;
use crate::vm::flags::{KubernetesFlags, NewVmFlags};
use crate::vm::wait::Goal;
use crate::wait::WaitFlags;

#[derive(clap::Args)]
pub struct ScalingFlags {
    /// Keep exactly this many nodes [default: 1, without --min and --max]
    #[arg(long, value_name = "N", conflicts_with_all = ["min", "max"])]
    size: Option<u32>,
    /// The minimum number of nodes [default: 0]
    #[arg(long, value_name = "N")]
    min: Option<u32>,
    /// The maximum number of nodes [default: --min, and at least 1]
    #[arg(long, value_name = "N")]
    max: Option<u32>,
    /// Do not add nodes for pending pods or remove empty nodes
    #[arg(long)]
    no_autoscale: bool,
    /// Add nodes for pending pods and remove empty nodes again, after --no-autoscale
    #[arg(long, conflicts_with = "no_autoscale")]
    autoscale: bool,
    /// Remove a node once it has been empty this long [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    scale_down_delay: Option<Duration>,
}

impl ScalingFlags {
    fn to_api(&self) -> Scaling {
        Scaling {
            min: self.size.or(self.min),
            max: self.size.or(self.max),
            autoscale: flags::switch(self.autoscale, self.no_autoscale),
            scale_down_delay_s: self.scale_down_delay.map(whole_seconds),
        }
    }
}

#[derive(clap::Args)]
pub struct NodePoolArgs {
    /// The node pool's name or id
    node_pool: String,
    /// The node pool's cluster; needed only if several clusters have a node pool of that name
    #[arg(long, default_value = "", hide_default_value = true)]
    cluster: String,
}

#[derive(clap::Args)]
#[command(
    mut_arg("cluster", |flag| flag.required(true)),
    mut_arg("on_preempt", |flag| flag.hide(true)),
    mut_arg("volume", |flag| flag.hide(true)),
    mut_arg("ssh_key", |flag| flag.hide(true))
)]
pub struct CreateArgs {
    /// A name for the node pool
    name: String,
    #[command(flatten)]
    kubernetes: KubernetesFlags,
    #[command(flatten)]
    scaling_flags: ScalingFlags,
    #[command(flatten)]
    new_vm: NewVmFlags,
    #[command(flatten)]
    wait_flags: WaitFlags,
}

#[derive(Subcommand)]
pub enum Command {
    /// Create a group of identical nodes that grows and shrinks with the cluster's pods, and replaces lost nodes
    Create(Box<CreateArgs>),
    /// List the node pools of all of the tenant's clusters
    #[command(visible_alias = "ls")]
    List {
        /// List only this cluster's node pools
        #[arg(long)]
        cluster: Option<String>,
    },
    /// Show a node pool and its nodes
    Get(NodePoolArgs),
    /// Change a node pool's size or autoscaling
    Update {
        #[command(flatten)]
        target: NodePoolArgs,
        #[command(flatten)]
        scaling_flags: ScalingFlags,
        #[command(flatten)]
        wait_flags: WaitFlags,
    },
    /// Delete a node pool, after draining its nodes
    #[command(visible_alias = "rm")]
    Delete {
        #[command(flatten)]
        target: NodePoolArgs,
        #[command(flatten)]
        wait_flags: WaitFlags,
    },
}

pub async fn run(command: Command, session @ Session { client, output, .. }: &Session) -> Result {
    let get = |NodePoolArgs { node_pool, cluster }| {
        call!(client, NodePoolServiceClient.get_node_pool, GetNodePoolRequest { node_pool, cluster })
    };
    match command {
        Command::Create(args) => {
            let CreateArgs { name, kubernetes, scaling_flags, new_vm, wait_flags } = *args;
            let vm = kubernetes.add_to(new_vm.to_request(&None)?);
            let mut scaling = scaling_flags.to_api();
            if scaling.min.is_none() && scaling.max.is_none() {
                scaling.min = Some(1);
            }
            let request = CreateNodePoolRequest { name, vm: Some(vm), scaling: Some(scaling) };
            let pool = call!(client, NodePoolServiceClient.create_node_pool, request).await?;
            output.print_one(&wait::until_pool_ready(session, wait_flags, pool).await?)
        }
        Command::List { cluster } => {
            let cluster = match cluster {
                Some(name) => Some(super::get(session, &name).await?.name),
                None => None,
            };
            let fetch = async |client: &gpucloud_client::Client| {
                let mut pools =
                    list!(client, NodePoolServiceClient.list_node_pools, ListNodePoolsRequest, node_pools).await?;
                pools.retain(|pool| cluster.as_ref().is_none_or(|name| pool.cluster == *name));
                Ok(pools)
            };
            session.print_tenants_list("There is no node pool. Create one: gcloudctl node-pool create gpu --cluster NAME --gpu any --max 2", fetch).await
        }
        Command::Get(target) => output.print_one(&get(target).await?),
        Command::Update { target: NodePoolArgs { node_pool, cluster }, scaling_flags, wait_flags } => {
            if scaling_flags.to_api() == Scaling::default() {
                return Err(Exit::Usage.because("nothing to change; give --size, --min, --max or another flag"));
            }
            let request = UpdateNodePoolRequest { node_pool, cluster, scaling: Some(scaling_flags.to_api()) };
            let pool = call!(client, NodePoolServiceClient.update_node_pool, request).await?;
            output.print_one(&wait::until_pool_ready(session, wait_flags, pool).await?)
        }
        Command::Delete { target, wait_flags } => {
            let pool = get(target).await?;
            output.confirm(&format!("delete the node pool {} with its {} nodes", pool.name, pool.nodes.len()))?;
            let request = DeleteNodePoolRequest { node_pool: pool.id, cluster: String::new() };
            let reply = call!(client, NodePoolServiceClient.delete_node_pool, request).await?;
            for node in pool.nodes {
                wait_flags
                    .wait_for_vm(session, Vm { id: node.vm_id, name: node.name, ..Vm::default() }, Goal::Deleted)
                    .await?;
            }
            output.print_if_json(&reply)
        }
    }
}
