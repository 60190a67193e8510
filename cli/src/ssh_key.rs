use std::path::{Path, PathBuf};

use clap::Subcommand;
use gpucloud_api::v1::ssh_key_service_client::SshKeyServiceClient;
use gpucloud_api::v1::{AddSshKeyRequest, DeleteSshKeyRequest, ListSshKeysRequest, SshKey};
use gpucloud_client::{call, list};
use gpucloud_common::openssh::parse_public_keys;
use gpucloud_common::{invalid, text};

use crate::error::Result;
use crate::output::{self, Fields, Show};
use crate::session::Session;

#[derive(Subcommand)]
pub enum Command {
    /// Add a public key; running VMs get it too
    #[command(visible_alias = "create", allow_missing_positional = true)]
    Add {
        /// A name for the key [default: made up]
        name: Option<String>,
        /// Such as ~/.ssh/id_ed25519.pub, or - for stdin
        file: PathBuf,
        /// The same as NAME
        #[arg(long = "name", conflicts_with = "name", value_name = "NAME")]
        name_flag: Option<String>,
    },
    /// List your keys
    #[command(visible_alias = "ls")]
    List,
    /// Remove a key; running VMs lose it too
    #[command(visible_alias = "rm")]
    Delete { ssh_key: String },
}

pub async fn run(command: Command, session @ Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::Add { name, file, name_flag } => {
            output.one(&add(session, name.or(name_flag).unwrap_or_default(), read(&file)?.join("\n")).await?)
        }
        Command::List => output.list(&all(session).await?, "You have no keys, and `gcloudctl vm ssh` needs none."),
        Command::Delete { ssh_key } => {
            output.confirm(&format!("remove the key {ssh_key} from all of your VMs"))?;
            let deleted = call!(client, SshKeyServiceClient.delete_ssh_key, DeleteSshKeyRequest { ssh_key }).await?;
            output.json_or(&deleted, || Ok(()))
        }
    }
}

pub async fn add(session: &Session, name: String, public_key: String) -> Result<SshKey> {
    Ok(call!(session.client, SshKeyServiceClient.add_ssh_key, AddSshKeyRequest { name, public_key }).await?)
}

pub async fn all(session: &Session) -> Result<Vec<SshKey>> {
    Ok(list!(session.client, SshKeyServiceClient.list_ssh_keys, ListSshKeysRequest, ssh_keys).await?)
}

/// Parsed here, so that a private key given by mistake never leaves this machine.
pub fn read(file: &Path) -> Result<Vec<String>> {
    let content = text::read_file_or_stdin(file)?;
    let keys = parse_public_keys(&content).map_err(|cause| invalid!("{}: {cause}", file.display()))?;
    Ok(keys.into_iter().map(|key| key.line).collect())
}

impl Show for SshKey {
    fn row(&self) -> Fields {
        vec![
            ("Name", self.name.clone()),
            ("Fingerprint", self.fingerprint.clone()),
            ("Age", output::age(self.create_time)),
        ]
    }
}
