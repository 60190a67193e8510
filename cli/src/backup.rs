//! `gcloudctl backup` and `confirm-restore`. Restoring itself is done by `gpucloudd restore`.

use std::path::PathBuf;

use gpucloud_api::v1::cloud_service_client::CloudServiceClient;
use gpucloud_api::v1::{BackupRequest, ConfirmRestoreRequest};
use gpucloud_client::call;
use gpucloud_common::backup::{self, Writer};
use gpucloud_common::files;

use crate::error::{Exit, Result};
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// The file to write; an existing file is replaced only once the backup is complete
    file: PathBuf,
    /// Read the passphrase (at least 8 characters) from this file [default: $GPUCLOUD_BACKUP_PASSPHRASE, or ask]
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
}

pub async fn run(Args { file, passphrase_file }: Args, Session { client, output, .. }: &Session) -> Result {
    if let Ok(existing) = file.metadata() {
        if !existing.is_file() {
            return Err(
                Exit::Usage.because(format!("{} is not a plain file; give the path of a regular file", file.display()))
            );
        }
        if existing.len() > 0 && !backup::is_backup(&file) {
            output.confirm(&format!("replace {}, which is not a backup", file.display()))?;
        }
    }
    let passphrase = backup::passphrase(passphrase_file.as_deref(), true)?;
    let mut writer = Writer::new(&passphrase)?;
    let mut encrypted = Vec::new();
    let mut chunks = call!(client, CloudServiceClient.backup, BackupRequest {}).await?;
    while let Some(chunk) = chunks.message().await? {
        writer.write(&mut encrypted, chunk.data)?;
    }
    // An empty chunk marks the end of the backup.
    writer.write(&mut encrypted, Vec::new())?;
    files::write_private(&file, &encrypted)?;
    output.print_json_or(&serde_json::json!({"file": file.to_string_lossy(), "bytes": encrypted.len()}), || {
        eprintln!("Wrote {}. The backup holds the cloud's state and keys, but no VM's disk.", file.display());
        Ok(())
    })
}

pub async fn confirm_restore(Session { client, output, .. }: &Session) -> Result {
    output.confirm(
        "give the restored SSH keys to running VMs, resume scheduled \
         deletions, and stop rented VMs that have no credit",
    )?;
    output.print_if_json(&call!(client, CloudServiceClient.confirm_restore, ConfirmRestoreRequest {}).await?)
}
