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
    /// Where to write it; a file that is there is replaced only by a whole backup
    file: PathBuf,
    /// A file with the passphrase, of at least 8 characters [default: $GPUCLOUD_BACKUP_PASSPHRASE, or ask]
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
}

pub async fn run(Args { file, passphrase_file }: Args, Session { client, output, .. }: &Session) -> Result {
    if let Ok(existing) = file.metadata() {
        if !existing.is_file() {
            return Err(Exit::Usage.because(format!("{} is not a plain file; name one", file.display())));
        }
        if existing.len() > 0 && !backup::is_backup(&file) {
            output.confirm(&format!("replace {}, which is not a backup", file.display()))?;
        }
    }
    let (mut writer, mut sealed) = (Writer::new(&backup::passphrase(passphrase_file.as_deref(), true)?)?, Vec::new());
    let mut pieces = call!(client, CloudServiceClient.backup, BackupRequest {}).await?;
    while let Some(piece) = pieces.message().await? {
        writer.write(&mut sealed, piece.data)?;
    }
    writer.write(&mut sealed, Vec::new())?;
    files::write_private(&file, &sealed)?;
    output.json_or(&serde_json::json!({"file": file.to_string_lossy(), "bytes": sealed.len()}), || {
        eprintln!("Wrote {}. It holds the cloud's state and keys, and no VM's disk.", file.display());
        Ok(())
    })
}

pub async fn confirm_restore(Session { client, output, .. }: &Session) -> Result {
    output.confirm("give the restored SSH keys to running VMs, and let credit stops and timed deletions go on")?;
    output.json_or(&call!(client, CloudServiceClient.confirm_restore, ConfirmRestoreRequest {}).await?, || Ok(()))
}
