//! Looks at each of the cloud's filesystems now and then, for the inventory.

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
    /// `None` until the first look has ended.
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
    pub fn watch(&self, filesystems: Vec<Filesystem>) {
        let mut watched = self.0.lock().unwrap();
        let mut before = std::mem::take(&mut *watched);
        for filesystem in filesystems {
            let renewed = match before.remove(&filesystem.id) {
                Some(same) if same.filesystem == filesystem => same,
                old => {
                    // What was seen holds until the next look, unless the operator has just asked for a new one.
                    let seen = old
                        .filter(|_| !filesystem.fingerprint.is_empty())
                        .map(|old| old.seen.clone())
                        .unwrap_or_default();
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
    let note = |found: Result<String>| {
        let (fingerprint, problem) =
            found.map_or_else(|error| (String::new(), error.to_string()), |it| (it, String::new()));
        *seen.lock().unwrap() = Some(Sighting { filesystem_id: filesystem.id.clone(), fingerprint, problem });
    };
    loop {
        note(look(&filesystem, &note).await);
        sleep(INTERVAL).await;
    }
}

/// It returns only once its helper has gone, so that those that are stuck in the kernel cannot pile up.
async fn look(filesystem: &Filesystem, note: &(impl Fn(Result<String>) + Sync)) -> Result<String> {
    let mut command = tokio::process::Command::from(ShareCommand::Fingerprint.command(filesystem));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut helper = command.spawn()?;
    if timeout(TIMEOUT, helper.wait()).await.is_err() {
        let problem = format!("its server does not answer at {}", filesystem.path);
        note(Err(anyhow::anyhow!(problem.clone())));
        helper.kill().await?;
        bail!(problem);
    }
    let output = helper.wait_with_output().await?;
    ensure!(output.status.success(), String::from_utf8_lossy(&output.stderr).trim().to_owned());
    Ok(String::from_utf8(output.stdout)?)
}
