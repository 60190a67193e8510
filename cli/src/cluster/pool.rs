//! `gcloudctl node-pool`.

use std::time::Duration;

use clap::Subcommand;
use gpucloud_api::v1::node_pool_service_client::NodePoolServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use gpucloud_common::units::parse_duration;

use super::{seconds, wait};
use crate::error::{Exit, Result};
use crate::session::Session;
use crate::vm::spec::{Joining, Machine};
use crate::vm::wait::Goal;
use crate::wait::Waiting;

#[derive(clap::Args)]
pub struct Bounds {
    /// Keep exactly this many nodes [default: 1, without --min and --max]
    #[arg(long, value_name = "N", conflicts_with_all = ["min", "max"])]
    size: Option<u32>,
    /// The fewest nodes [default: 0]
    #[arg(long, value_name = "N")]
    min: Option<u32>,
    /// The most nodes [default: --min, and at least 1]
    #[arg(long, value_name = "N")]
    max: Option<u32>,
    /// Add no node for a pending pod, and remove no empty one
    #[arg(long)]
    no_autoscale: bool,
    /// Undo --no-autoscale
    #[arg(long, conflicts_with = "no_autoscale")]
    autoscale: bool,
    /// Remove a node once it has been empty this long [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    scale_down_delay: Option<Duration>,
}

impl Bounds {
    fn given(&self) -> Scaling {
        Scaling {
            min: self.size.or(self.min),
            max: self.size.or(self.max),
            autoscale: (self.autoscale || self.no_autoscale).then_some(self.autoscale),
            scale_down_delay_s: self.scale_down_delay.map(seconds),
        }
    }
}

#[derive(clap::Args)]
pub struct Subject {
    /// A name or an id
    node_pool: String,
    /// Its cluster, if several have a pool of that name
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
pub struct Create {
    name: String,
    #[command(flatten)]
    joining: Joining,
    #[command(flatten)]
    bounds: Bounds,
    #[command(flatten)]
    machine: Machine,
    #[command(flatten)]
    waiting: Waiting,
}

#[derive(Subcommand)]
pub enum Command {
    /// Keep like VMs in a cluster, as many as its pods need, and replace those that go
    Create(Box<Create>),
    /// List the pools of all of the tenant's clusters
    #[command(visible_alias = "ls")]
    List {
        /// Only those of the cluster with this name
        #[arg(long)]
        cluster: Option<String>,
    },
    /// Show a pool with its nodes
    Get(Subject),
    /// Change a pool's size or its scaling
    Update {
        #[command(flatten)]
        subject: Subject,
        #[command(flatten)]
        bounds: Bounds,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Drain and delete a pool's nodes
    #[command(visible_alias = "rm")]
    Delete {
        #[command(flatten)]
        subject: Subject,
        #[command(flatten)]
        waiting: Waiting,
    },
}

pub async fn run(command: Command, session @ Session { client, output, .. }: &Session) -> Result {
    let get = |Subject { node_pool, cluster }| {
        call!(client, NodePoolServiceClient.get_node_pool, GetNodePoolRequest { node_pool, cluster })
    };
    match command {
        Command::Create(args) => {
            let Create { name, joining, bounds, machine, waiting } = *args;
            let (vm, mut scaling) = (Some(joining.added_to(machine.request(&None)?)), bounds.given());
            scaling.min = scaling.min.or(scaling.max.is_none().then_some(1));
            let request = CreateNodePoolRequest { name, vm, scaling: Some(scaling) };
            let pool = call!(client, NodePoolServiceClient.create_node_pool, request).await?;
            output.one(&wait::until_whole(session, waiting, pool).await?)
        }
        Command::List { cluster } => {
            let mut pools =
                list!(client, NodePoolServiceClient.list_node_pools, ListNodePoolsRequest, node_pools).await?;
            if let Some(name) = cluster {
                let name = super::get(session, &name).await?.name;
                pools.retain(|pool| pool.cluster == name);
            }
            output.list(
                &pools,
                "There is no node pool. Create one: gcloudctl node-pool create gpu --cluster NAME --gpu any --max 2",
            )
        }
        Command::Get(subject) => output.one(&get(subject).await?),
        Command::Update { subject: Subject { node_pool, cluster }, bounds, waiting } => {
            if bounds.given() == Scaling::default() {
                return Err(Exit::Usage.because("nothing to change; give --size, --min, --max or another flag"));
            }
            let request = UpdateNodePoolRequest { node_pool, cluster, scaling: Some(bounds.given()) };
            let pool = call!(client, NodePoolServiceClient.update_node_pool, request).await?;
            output.one(&wait::until_whole(session, waiting, pool).await?)
        }
        Command::Delete { subject, waiting } => {
            let pool = get(subject).await?;
            output.confirm(&format!("delete the node pool {} with its {} nodes", pool.name, pool.nodes.len()))?;
            let request = DeleteNodePoolRequest { node_pool: pool.id, cluster: String::new() };
            let reply = call!(client, NodePoolServiceClient.delete_node_pool, request).await?;
            for node in pool.nodes {
                waiting.until(session, Vm { id: node.vm_id, name: node.name, ..Vm::default() }, Goal::Gone).await?;
            }
            output.json_or(&reply, || Ok(()))
        }
    }
}
