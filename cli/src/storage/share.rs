use clap::Subcommand;
use gpucloud_api::v1::share::State;
use gpucloud_api::v1::share_service_client::ShareServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use gpucloud_common::units::{format_mib, parse_mib};

use super::{Destination, Store, await_deletion, doing, show_settled};
use crate::error::{Exit, Result};
use crate::output::{self, Fields, Show};
use crate::session::Session;
use crate::wait::Waiting;

#[derive(clap::Args)]
pub struct Subject {
    /// A name or an id
    share: String,
    #[command(flatten)]
    waiting: Waiting,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Writers {
    /// Its owner and the tenant's admins
    Owner,
    /// Every member of the tenant
    Tenant,
}

impl From<Writers> for i32 {
    fn from(writers: Writers) -> Self {
        match writers {
            Writers::Owner => share::Writers::Owner.into(),
            Writers::Tenant => share::Writers::Tenant.into(),
        }
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Create an empty share; `vm create --share NAME:PATH` mounts it
    Create {
        name: String,
        /// It can grow later but never shrink [default: 10G]
        #[arg(long, value_parser = parse_mib)]
        size: Option<u32>,
        /// The one host whose VMs can use it [default: that of the first VM that does]
        #[arg(long)]
        host: Option<String>,
        /// Put it on a network file system, where the VMs of many hosts can use it
        #[arg(long, value_name = "NAME", conflicts_with_all = ["size", "host"])]
        filesystem: Option<String>,
        /// Who may mount it writable; all members may mount it with :ro
        #[arg(long, default_value = "owner")]
        writers: Writers,

        #[command(flatten)]
        waiting: Waiting,
    },
    /// Give the tenant a directory that exists; deleting the share never removes its files
    Grant {
        name: String,
        /// On that host, or within that filesystem
        directory: String,
        #[arg(long, required_unless_present = "filesystem")]
        host: Option<String>,
        #[arg(long, value_name = "NAME", conflicts_with = "host")]
        filesystem: Option<String>,
        /// The user that guests act as there; not root
        #[arg(long)]
        uid: u32,
        /// [default: the same number]
        #[arg(long)]
        gid: Option<u32>,
        #[arg(long)]
        read_only: bool,
        /// Who may mount it writable; all members may mount it with :ro
        #[arg(long, default_value = "owner")]
        writers: Writers,

        #[command(flatten)]
        waiting: Waiting,
    },
    /// List the tenant's shares
    #[command(visible_alias = "ls")]
    List,
    /// Show one share
    Get { share: String },
    /// Change who may mount it writable
    Update {
        share: String,
        #[arg(long)]
        writers: Writers,
    },
    /// Make it larger, while none of its VMs runs
    #[command(visible_alias = "resize")]
    Grow {
        #[command(flatten)]
        subject: Subject,
        #[arg(long, value_parser = parse_mib)]
        size: u32,
    },
    /// Move it to another host, while none of its VMs runs; they follow when they start
    Move {
        #[command(flatten)]
        subject: Subject,
        #[command(flatten)]
        destination: Destination,
    },
    /// Delete it, with its files unless it was granted
    #[command(visible_alias = "rm")]
    Delete(Subject),
}

pub async fn run(command: Command, session @ Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::Create { size: Some(0), .. } => Err(Exit::Usage.because("--size must be at least 16M")),
        Command::Create { name, size, host, filesystem, writers, waiting } => {
            let [host, filesystem] = [host, filesystem].map(Option::unwrap_or_default);
            let request =
                CreateShareRequest { name, size_mib: size.unwrap_or(0), host, filesystem, writers: writers.into() };
            show_new(session, call!(client, ShareServiceClient.create_share, request).await?, waiting).await
        }
        Command::Grant { name, directory, host, filesystem, uid, gid, read_only, writers, waiting } => {
            let [host, filesystem] = [host, filesystem].map(Option::unwrap_or_default);
            let request = GrantShareRequest {
                name,
                host,
                filesystem,
                directory,
                uid,
                gid: gid.unwrap_or(uid),
                read_only,
                writers: writers.into(),
            };
            show_new(session, call!(client, ShareServiceClient.grant_share, request).await?, waiting).await
        }
        Command::List => {
            let shares = list!(client, ShareServiceClient.list_shares, ListSharesRequest, shares).await?;
            output.list(&shares, "There is no share. Create one: gcloudctl share create NAME --size 100G")
        }
        Command::Get { share } => output.one(&Share::get(session, &share).await?),
        Command::Update { share, writers } => {
            let request = UpdateShareRequest { share, writers: writers.into() };
            output.one(&call!(client, ShareServiceClient.update_share, request).await?)
        }
        Command::Grow { subject: Subject { share, waiting }, size } => {
            let share =
                call!(client, ShareServiceClient.grow_share, GrowShareRequest { share, size_mib: size }).await?;
            show_settled(session, share, waiting).await
        }
        Command::Move { subject: Subject { share, mut waiting }, destination } => {
            let request = MoveShareRequest { share, host: destination.host(), cancel: destination.cancel };
            waiting.no_wait |= destination.cancel;
            show_settled(session, call!(client, ShareServiceClient.move_share, request).await?, waiting).await
        }
        Command::Delete(Subject { share, waiting }) => {
            let Share { id, name, granted, .. } = Share::get(session, &share).await?;
            output.confirm(&format!(
                "delete the share {name}, {}",
                if granted { "but keep its files" } else { "with all files" }
            ))?;
            let deleted = delete(session, id).await?;
            await_deletion::<Share>(session, &deleted.id, waiting).await?;
            output.json_or(&deleted, || Ok(()))
        }
    }
}

async fn delete(session: &Session, share: String) -> Result<DeleteShareResponse> {
    Ok(call!(session.client, ShareServiceClient.delete_share, DeleteShareRequest { share }).await?)
}

/// One whose directory is of no use is deleted again, so that the corrected command can have its name.
async fn show_new(session: &Session, share: Share, waiting: Waiting) -> Result {
    let id = share.id.clone();
    let shown = show_settled(session, share, waiting).await;
    if shown.is_err() && Share::get(session, &id).await.is_ok_and(|now| now.state() == State::Failed) {
        delete(session, id).await?;
    }
    shown
}

impl Store for Share {
    async fn get(session: &Session, name: &str) -> Result<Self> {
        Ok(call!(session.client, ShareServiceClient.get_share, GetShareRequest { share: name.to_owned() }).await?)
    }

    fn names(&self) -> (&str, &str) {
        (&self.id, &self.name)
    }

    fn work(&self) -> Option<String> {
        (!matches!(self.state(), State::Ready | State::Failed)).then(|| doing(self.state().as_str_name(), &self.reason))
    }

    fn error(&self) -> &str {
        &self.error
    }
}

impl Show for Share {
    fn row(&self) -> Fields {
        vec![
            ("Name", self.name.clone()),
            ("State", self.state().as_str_name().to_owned()),
            ("Size", if self.size_mib == 0 { String::new() } else { format_mib(self.size_mib) }),
            ("Host", self.host.clone()),
            ("Filesystem", self.filesystem.clone()),
            ("VMs", self.vms.len().to_string()),
            ("Owner", self.owner.clone()),
            ("Age", output::age(self.create_time)),
        ]
    }

    fn details(&self) -> Fields {
        let yes = |is_so| if is_so { "yes" } else { "" }.to_owned();
        let more = vec![
            ("Id", self.id.clone()),
            ("Used by", self.vms.join(", ")),
            ("Granted", yes(self.granted)),
            ("Directory", self.directory.clone()),
            ("Read-only", yes(self.read_only)),
            ("Writers", self.writers().as_str_name().to_lowercase()),
            ("Reason", self.reason.clone()),
            ("Last error", self.error.clone()),
        ];
        [self.row(), more].concat()
    }
}
