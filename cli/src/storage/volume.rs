use std::path::PathBuf;

use clap::Subcommand;
use gpucloud_api::v1::volume::State;
use gpucloud_api::v1::volume_service_client::VolumeServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use gpucloud_common::units::{format_mib, parse_mib};

use super::{Destination, Store, await_deletion, doing, show_settled};
use crate::error::Result;
use crate::output::{self, Fields, Show};
use crate::session::Session;
use crate::wait::Waiting;

#[derive(clap::Args)]
pub struct Subject {
    /// A name or an id
    volume: String,
    #[command(flatten)]
    waiting: Waiting,
}

#[derive(Subcommand)]
pub enum Command {
    /// Create an empty volume
    Create {
        name: String,
        /// Such as 100G; it can grow later but never shrink
        #[arg(long, value_parser = parse_mib)]
        size: u32,
        /// [default: that of the first VM that uses it]
        #[arg(long)]
        host: Option<String>,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// List the tenant's volumes
    #[command(visible_alias = "ls")]
    List,
    /// Show one volume, with its snapshots
    Get { volume: String },
    /// Attach it to a VM, running or not, which formats it if it is blank and mounts it
    Attach {
        #[command(flatten)]
        subject: Subject,
        vm: String,
        /// Where to mount it, or none to leave it alone [default: /mnt/NAME]
        #[arg(long)]
        path: Option<String>,
    },
    /// Unmount it and take it off its VM
    Detach(Subject),
    /// Make it larger, with its file system, in a running VM too
    #[command(visible_alias = "resize")]
    Grow {
        #[command(flatten)]
        subject: Subject,
        #[arg(long, value_parser = parse_mib)]
        size: u32,
    },
    /// Keep a copy of it as it is now, on its host
    Snapshot {
        #[command(flatten)]
        subject: Subject,
        /// [default: made up]
        name: Option<String>,
    },
    /// Replace its content with that of a snapshot
    Restore {
        #[command(flatten)]
        subject: Subject,
        snapshot: String,
    },
    /// Delete one of its snapshots
    DeleteSnapshot {
        #[command(flatten)]
        subject: Subject,
        snapshot: String,
    },
    /// Download it as a raw disk image, and verify that
    Export {
        volume: String,
        /// - for stdout
        file: PathBuf,
        /// Export a snapshot, which works while a VM uses the volume
        #[arg(long)]
        snapshot: Option<String>,
    },
    /// Move it to another host
    Move {
        #[command(flatten)]
        subject: Subject,
        #[command(flatten)]
        destination: Destination,
    },
    /// Delete it, with its files and its snapshots
    #[command(visible_alias = "rm")]
    Delete(Subject),
}

pub async fn run(command: Command, session @ Session { client, output, .. }: &Session) -> Result {
    let (changed, waiting) = match command {
        Command::Create { name, size, host, waiting } => {
            let request = CreateVolumeRequest { name, size_mib: size, host: host.unwrap_or_default() };
            (call!(client, VolumeServiceClient.create_volume, request).await?, waiting)
        }
        Command::List => {
            let volumes = list!(client, VolumeServiceClient.list_volumes, ListVolumesRequest, volumes).await?;
            return output.list(&volumes, "There is no volume. Create one: gcloudctl volume create NAME --size 100G");
        }
        Command::Get { volume } => return output.one(&Volume::get(session, &volume).await?),
        Command::Attach { subject: Subject { volume, waiting }, vm, path } => {
            let request = AttachVolumeRequest { volume, vm, path: path.unwrap_or_default() };
            (call!(client, VolumeServiceClient.attach_volume, request).await?, waiting)
        }
        Command::Detach(Subject { volume, waiting }) => {
            match call!(client, VolumeServiceClient.detach_volume, DetachVolumeRequest { volume }).await? {
                lost if lost.state() == State::Failed => return output.one(&lost),
                volume => (volume, waiting),
            }
        }
        Command::Grow { subject: Subject { volume, waiting }, size } => (
            call!(client, VolumeServiceClient.grow_volume, GrowVolumeRequest { volume, size_mib: size }).await?,
            waiting,
        ),
        Command::Snapshot { subject: Subject { volume, waiting }, name } => {
            let request = CreateSnapshotRequest { volume, name: name.unwrap_or_default() };
            (call!(client, VolumeServiceClient.create_snapshot, request).await?, waiting)
        }
        Command::Restore { subject: Subject { volume, waiting }, snapshot } => {
            output.confirm(&format!("replace all files of the volume {volume} with those of {snapshot}"))?;
            (
                call!(client, VolumeServiceClient.restore_snapshot, RestoreSnapshotRequest { volume, snapshot })
                    .await?,
                waiting,
            )
        }
        Command::DeleteSnapshot { subject: Subject { volume, waiting }, snapshot } => {
            output.confirm(&format!("delete the snapshot {snapshot} of the volume {volume}"))?;
            (
                call!(client, VolumeServiceClient.delete_snapshot, DeleteSnapshotRequest { volume, snapshot }).await?,
                waiting,
            )
        }
        Command::Export { volume, file, snapshot } => {
            return super::export::run(
                session,
                ExportVolumeRequest { volume, snapshot: snapshot.unwrap_or_default() },
                &file,
            )
            .await;
        }
        Command::Move { subject: Subject { volume, mut waiting }, destination } => {
            let request = MoveVolumeRequest { volume, host: destination.host(), cancel: destination.cancel };
            waiting.no_wait |= destination.cancel;
            (call!(client, VolumeServiceClient.move_volume, request).await?, waiting)
        }
        Command::Delete(Subject { volume, waiting }) => {
            let Volume { id, name, .. } = Volume::get(session, &volume).await?;
            output.confirm(&format!("delete the volume {name}, with all files and snapshots"))?;
            let deleted = call!(client, VolumeServiceClient.delete_volume, DeleteVolumeRequest { volume: id }).await?;
            await_deletion::<Volume>(session, &deleted.id, waiting).await?;
            return output.json_or(&deleted, || Ok(()));
        }
    };
    show_settled(session, changed, waiting).await
}

impl Store for Volume {
    async fn get(session: &Session, name: &str) -> Result<Self> {
        Ok(call!(session.client, VolumeServiceClient.get_volume, GetVolumeRequest { volume: name.to_owned() }).await?)
    }

    fn names(&self) -> (&str, &str) {
        (&self.id, &self.name)
    }

    fn work(&self) -> Option<String> {
        let is_settled = matches!(self.state(), State::Available | State::Attached | State::Failed);
        (!is_settled).then(|| doing(self.state().as_str_name(), &self.reason))
    }

    fn error(&self) -> &str {
        &self.error
    }
}

impl Show for Volume {
    fn row(&self) -> Fields {
        vec![
            ("Name", self.name.clone()),
            ("State", self.state().as_str_name().to_owned()),
            ("Size", format_mib(self.size_mib)),
            ("VM", self.vm.clone()),
            ("Path", self.path.clone()),
            ("Host", self.host.clone()),
            ("Snapshots", self.snapshots.len().to_string()),
            ("Owner", self.owner.clone()),
            ("Age", output::age(self.create_time)),
        ]
    }

    fn details(&self) -> Fields {
        let more = vec![("Id", self.id.clone()), ("Reason", self.reason.clone()), ("Last error", self.error.clone())];
        let snapshot = |it: &volume::Snapshot| {
            ("Snapshot", format!("{} ({}) {}", it.name, format_mib(it.size_mib), output::time(it.create_time)))
        };
        [self.row(), more, self.snapshots.iter().map(snapshot).collect()].concat()
    }
}
