use std::time::{Duration, Instant};

use clap::Subcommand;
use gpucloud_api::v1::filesystem_service_client::FilesystemServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};

use super::POLL;
use crate::error::{Exit, Result};
use crate::output::{Fields, Show};
use crate::session::Session;

/// Longer than a host waits for a server.
const PATIENCE: Duration = Duration::from_secs(30);
/// A host that had it before takes this long to drop what it saw then.
const FIRST_WAIT: Duration = Duration::from_millis(1500);

#[derive(Subcommand)]
pub enum Command {
    /// Register a directory that the hosts have mounted from one NFS or CephFS server, and check each host
    #[command(visible_alias = "create")]
    Add {
        name: String,
        /// The same on every host
        path: String,
        /// The user that the hosts act as there; not root [default: 65534]
        #[arg(long)]
        uid: Option<u32>,
        /// [default: the same number]
        #[arg(long)]
        gid: Option<u32>,
    },
    /// Set which tenants may create shares on it, and so may fill it; at first that is the tenant that it was added in
    #[command(group(clap::ArgGroup::new("who").required(true)))]
    Update {
        filesystem: String,
        #[arg(long, group = "who", value_delimiter = ',', value_name = "TENANT,...")]
        tenants: Vec<String>,
        #[arg(long, group = "who")]
        all_tenants: bool,
        /// Only operators create shares on it
        #[arg(long, group = "who")]
        no_tenants: bool,
    },
    /// List the filesystems, and what keeps a host from using one
    #[command(visible_alias = "ls")]
    List,
    /// Forget a filesystem; no file is touched
    #[command(visible_aliases = ["rm", "delete"])]
    Remove { filesystem: String },
}

pub async fn run(command: Command, Session { client, output, .. }: &Session) -> Result {
    let all = || list!(client, FilesystemServiceClient.list_filesystems, ListFilesystemsRequest, filesystems);
    match command {
        Command::Add { name, path, uid, gid } => {
            let request = AddFilesystemRequest { name, path, uid, gid };
            let (mut added, start) =
                (call!(client, FilesystemServiceClient.add_filesystem, request).await?, Instant::now());
            while start.elapsed() < if added.mounts.iter().any(|mount| mount.pending) { PATIENCE } else { FIRST_WAIT } {
                tokio::time::sleep(POLL).await;
                added = all().await?.into_iter().find(|now| now.id == added.id).unwrap_or(added);
            }
            if added.ready_hosts == 0 {
                let causes = Some(problems(&added).join("; ")).filter(|causes| !causes.is_empty());
                return Err(Exit::Failed.because(format!(
                    "it is registered, but no host can use it yet ({}). They keep looking",
                    causes.unwrap_or("none runs real VMs as root with virtiofsd".to_owned())
                )));
            }
            output.one(&added)
        }
        Command::Update { filesystem, tenants, all_tenants, no_tenants: _ } => {
            let request = UpdateFilesystemRequest { filesystem, tenants, all_tenants };
            output.one(&call!(client, FilesystemServiceClient.update_filesystem, request).await?)
        }
        Command::List => output.list(
            &all().await?,
            "There is no filesystem for this tenant. An operator can add one: gcloudctl filesystem add NAME PATH",
        ),
        Command::Remove { filesystem } => {
            let removed =
                call!(client, FilesystemServiceClient.remove_filesystem, RemoveFilesystemRequest { filesystem })
                    .await?;
            output.json_or(&removed, || Ok(()))
        }
    }
}

fn problems(filesystem: &Filesystem) -> Vec<String> {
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
            ("Problems", problems(self).join("; ")),
        ]
    }
}
