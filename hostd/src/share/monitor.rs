//! Checks each of the cloud's filesystems every few seconds, so that the inventory can say which of them this host has
//! mounted.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use gpucloud_api::link::{Filesystem, Sighting};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::ShareCommand;

const INTERVAL: Duration = Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(10);

struct Watched {
    filesystem: Filesystem,
    /// The result of the latest check. It is `None` until the first check has ended.
    seen: Arc<Mutex<Option<Sighting>>>,
    task: AbortHandle,
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.task.abort();
    }
}

#[derive(Default)]
pub struct FilesystemMonitor(Mutex<BTreeMap<String, Watched>>);

impl FilesystemMonitor {
    /// Sets the filesystems to check. The checks of a filesystem that has not changed go on undisturbed.
    pub fn watch(&self, filesystems: Vec<Filesystem>) {
        let mut watched = self.0.lock().unwrap();
        let mut before = std::mem::take(&mut *watched);
        for filesystem in filesystems {
            let renewed = match before.remove(&filesystem.id) {
                Some(same) if same.filesystem == filesystem => same,
                old => {
                    // The last result holds until the next check. An empty fingerprint means that the operator has just
                    // asked for a new one, and then the last result is void.
                    let seen = match old {
                        Some(old) if !filesystem.fingerprint.is_empty() => old.seen.clone(),
                        _ => Arc::default(),
                    };
                    let task = tokio::spawn(monitor_filesystem(filesystem.clone(), seen.clone())).abort_handle();
                    Watched { filesystem, seen, task }
                }
            };
            watched.insert(renewed.filesystem.id.clone(), renewed);
        }
    }

    pub fn sightings(&self) -> Vec<Sighting> {
        self.0.lock().unwrap().values().filter_map(|watched| watched.seen.lock().unwrap().clone()).collect()
    }
}

async fn monitor_filesystem(filesystem: Filesystem, seen: Arc<Mutex<Option<Sighting>>>) {
    let record = |found: Result<String>| {
        let (fingerprint, problem) = match found {
            Ok(fingerprint) => (fingerprint, String::new()),
            Err(error) => (String::new(), error.to_string()),
        };
        *seen.lock().unwrap() = Some(Sighting { filesystem_id: filesystem.id.clone(), fingerprint, problem });
    };
    loop {
        record(read_fingerprint(&filesystem, &record).await);
        sleep(INTERVAL).await;
    }
}

/// Runs the share helper to read the filesystem's fingerprint.
///
/// It returns only once the helper has exited, so that helpers that are stuck in the kernel cannot pile up. A timeout
/// is therefore also passed to `record` at once.
async fn read_fingerprint(filesystem: &Filesystem, record: &(impl Fn(Result<String>) + Sync)) -> Result<String> {
    let mut command = tokio::process::Command::from(ShareCommand::Fingerprint.command(filesystem));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut helper = command.spawn()?;
    if timeout(TIMEOUT, helper.wait()).await.is_err() {
        let problem = format!("its server does not answer at {}", filesystem.path);
        record(Err(anyhow::anyhow!(problem.clone())));
        helper.kill().await?;
        bail!(problem);
    }
    let output = helper.wait_with_output().await?;
    ensure!(output.status.success(), String::from_utf8_lossy(&output.stderr).trim().to_owned());
    Ok(String::from_utf8(output.stdout)?)
}
