//! `gcloudctl cluster`.

mod kubeconfig;
pub mod pool;
mod show;
pub mod wait;

use std::path::PathBuf;
use std::time::Duration;

use clap::Subcommand;
use gpucloud_api::v1::cluster_service_client::ClusterServiceClient;
use gpucloud_api::v1::volume_service_client::VolumeServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use gpucloud_common::text;
use gpucloud_common::units::{parse_duration, parse_mib};

use crate::error::Result;
use crate::session::Session;
use crate::wait::Waiting;

#[derive(Subcommand)]
pub enum Command {
    /// Start a Kubernetes control plane in a VM, and wait until it answers
    Create {
        name: String,
        /// Of the control plane [default: 2]
        #[arg(long, value_name = "N")]
        vcpus: Option<u32>,
        /// Of the control plane [default: 2G]
        #[arg(long, value_name = "SIZE", value_parser = parse_mib)]
        memory: Option<u32>,
        /// Of the control plane, which decides the version [default: kubernetes]
        #[arg(long)]
        image: Option<String>,
        /// For all claims of the default StorageClass together [default: 10G]
        #[arg(long, value_name = "SIZE", value_parser = parse_mib)]
        storage: Option<u32>,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Let VMs join a cluster that you have made with kubeadm; run it again to renew the credential
    Attach {
        name: String,
        /// With its certificates and its token or key inside it, or - for stdin
        #[arg(long, value_name = "FILE")]
        kubeconfig: PathBuf,
        /// [default: its current one]
        #[arg(long)]
        context: Option<String>,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Print a kubeconfig of your own, which works wherever gcloudctl does
    Kubeconfig {
        cluster: String,
        /// From 10m to 7d [default: 12h]
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        ttl: Option<Duration>,
    },
    /// List the tenant's Kubernetes clusters
    #[command(visible_alias = "ls")]
    List,
    /// Show a cluster with its pools, and each node's step and why it is stuck
    Get { cluster: String },
    /// Delete a cluster's VMs, the nodes first, and its volumes; claims that are marked Retain stay, and so does an attached cluster
    #[command(visible_alias = "rm")]
    Delete {
        cluster: String,
        #[command(flatten)]
        waiting: Waiting,
    },
}

pub async fn run(command: Command, session @ Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::Create { name, vcpus, memory: memory_mib, image, storage: storage_mib, waiting } => {
            let request =
                CreateClusterRequest { name, vcpus, memory_mib, image: image.unwrap_or_default(), storage_mib };
            let cluster = call!(client, ClusterServiceClient.create_cluster, request).await?;
            output.one(&wait::until_ready(session, waiting, cluster).await?)
        }
        Command::Attach { name, kubeconfig, context, waiting } => {
            let kubeconfig = text::read_file_or_stdin(&kubeconfig)?;
            let request = AttachClusterRequest { name, kubeconfig, context: context.unwrap_or_default() };
            let cluster = call!(client, ClusterServiceClient.attach_cluster, request).await?;
            output.one(&wait::until_ready(session, waiting, cluster).await?)
        }
        Command::Kubeconfig { cluster, ttl } => kubeconfig::run(session, cluster, ttl.map(seconds)).await,
        Command::List => output.list(
            &list!(client, ClusterServiceClient.list_clusters, ListClustersRequest, clusters).await?,
            "There is no cluster. Create one: gcloudctl cluster create ml",
        ),
        Command::Get { cluster } => output.one(&get(session, &cluster).await?),
        Command::Delete { cluster, waiting } => {
            let cluster = get(session, &cluster).await?;
            let rest = if cluster.attached {
                ""
            } else {
                ", its control plane and the data of all its claims, unless one is marked Retain"
            };
            output.confirm(&format!(
                "delete the cluster {} with its {} nodes{rest}",
                cluster.name,
                cluster.nodes.len()
            ))?;
            let reply = call!(
                client,
                ClusterServiceClient.delete_cluster,
                DeleteClusterRequest { cluster: cluster.id.clone() }
            )
            .await?;
            let claims = GetVolumeRequest { volume: format!("{}-claims", cluster.name) };
            let may_keep_claims = !cluster.attached && !waiting.no_wait;
            wait::until_gone(session, waiting, cluster).await?;
            let kept = call!(client, VolumeServiceClient.get_volume, claims).await.ok();
            if let Some(Volume { name, .. }) =
                kept.filter(|volume| may_keep_claims && volume.state() != volume::State::Deleting)
            {
                eprintln!(
                    "The volume {name} is kept, because a claim is marked Retain or the cluster could not be asked. `gcloudctl volume delete {name}` deletes it."
                );
            }
            output.json_or(&reply, || Ok(()))
        }
    }
}

fn seconds(duration: Duration) -> u32 {
    duration.as_secs().try_into().unwrap_or(u32::MAX)
}

async fn get(session: &Session, cluster: &str) -> Result<Cluster> {
    Ok(call!(session.client, ClusterServiceClient.get_cluster, GetClusterRequest { cluster: cluster.to_owned() })
        .await?)
}
