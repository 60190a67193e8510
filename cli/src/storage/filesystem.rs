//! `gcloudctl filesystem`. A filesystem is an NFS or CephFS mount that holds shares for VMs on many hosts.

use std::time::{Duration, Instant};

use clap::Subcommand;
use gpucloud_api::v1::filesystem_service_client::FilesystemServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};

use super::POLL_INTERVAL;
use crate::error::{Exit, Result};
use crate::output::{Fields, Show};
use crate::session::Session;

/// How long `add` waits for the hosts' checks. It is longer than a host waits for a file server.
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);
/// `add` always waits this long, because a host that had the same filesystem before needs time to drop its old result.
const MIN_CHECK_TIME: Duration = Duration::from_millis(1500);

#[derive(Subcommand)]
pub enum Command {
    /// Register a directory that the hosts have mounted from one NFS or CephFS server, and check it on each host
    #[command(visible_alias = "create")]
    Add {
        /// A name for the filesystem
        name: String,
        /// The mount point, which must be the same on every host
        path: String,
        /// The user id with which the hosts access the files; not root [default: 65534]
        #[arg(long)]
        uid: Option<u32>,
        /// The group id with which the hosts access the files [default: the same as --uid]
        #[arg(long)]
        gid: Option<u32>,
    },
    /// Set which tenants may create shares on a filesystem, and so fill it; at first, only the tenant that added it may
    #[command(group(clap::ArgGroup::new("who").required(true)))]
    Update {
        /// The filesystem's name or id
        filesystem: String,
        /// Allow these tenants
        #[arg(long, group = "who", value_delimiter = ',', value_name = "TENANT,...")]
        tenants: Vec<String>,
        /// Allow every tenant
        #[arg(long, group = "who")]
        all_tenants: bool,
        /// Allow only operators
        #[arg(long, group = "who")]
        no_tenants: bool,
    },
    /// List the filesystems, and any problem that keeps a host from using them
    #[command(visible_alias = "ls")]
    List,
    /// Unregister a filesystem; no file is deleted
    #[command(visible_aliases = ["rm", "delete"])]
    Remove {
        /// The filesystem's name or id
        filesystem: String,
    },
}

async fn list_all(session: &Session) -> Result<Vec<Filesystem>> {
    Ok(list!(session.client, FilesystemServiceClient.list_filesystems, ListFilesystemsRequest, filesystems).await?)
}

/// Waits for the hosts to check a new filesystem, and fails if no host can use it.
async fn wait_for_checks(session: &Session, mut filesystem: Filesystem) -> Result<Filesystem> {
    let start = Instant::now();
    loop {
        let is_pending = filesystem.mounts.iter().any(|mount| mount.pending);
        let limit = if is_pending { CHECK_TIMEOUT } else { MIN_CHECK_TIME };
        if start.elapsed() >= limit {
            break;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        filesystem =
            list_all(session).await?.into_iter().find(|latest| latest.id == filesystem.id).unwrap_or(filesystem);
    }
    if filesystem.ready_hosts > 0 {
        return Ok(filesystem);
    }
    let mut causes = list_problems(&filesystem).join("; ");
    if causes.is_empty() {
        causes = "no host runs real VMs as root with virtiofsd".to_owned();
    }
    Err(Exit::Failed.because(format!(
        "the filesystem is registered, but no host can use it yet ({causes}). The \
         hosts keep checking; see `gcloudctl filesystem list`"
    )))
}

pub async fn run(command: Command, session @ Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::Add { name, path, uid, gid } => {
            let request = AddFilesystemRequest { name, path, uid, gid };
            let added = call!(client, FilesystemServiceClient.add_filesystem, request).await?;
            output.print_one(&wait_for_checks(session, added).await?)
        }
        Command::Update { filesystem, tenants, all_tenants, no_tenants: _ } => {
            let request = UpdateFilesystemRequest { filesystem, tenants, all_tenants };
            output.print_one(&call!(client, FilesystemServiceClient.update_filesystem, request).await?)
        }
        Command::List => output.print_list(
            &list_all(session).await?,
            "There is no filesystem for this tenant. An operator can add one: gcloudctl filesystem add NAME PATH",
        ),
        Command::Remove { filesystem } => {
            let removed =
                call!(client, FilesystemServiceClient.remove_filesystem, RemoveFilesystemRequest { filesystem })
                    .await?;
            output.print_if_json(&removed)
        }
    }
}

fn list_problems(filesystem: &Filesystem) -> Vec<String> {
    let failing = filesystem.mounts.iter().filter(|mount| !mount.problem.is_empty());
    failing.map(|mount| format!("{}: {}", mount.host, mount.problem)).collect()
}

impl Show for Filesystem {
    fn row(&self) -> Fields {
        vec![
            ("Name", self.name.clone()),
            ("Path", self.path.clone()),
            ("Tenants", if self.all_tenants { "all".to_owned() } else { self.tenants.join(", ") }),
            ("Ready hosts", self.ready_hosts.to_string()),
            ("Problems", list_problems(self).join("; ")),
        ]
    }
}
