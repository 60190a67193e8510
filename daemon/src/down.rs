//! `gpucloudd down`: stops the daemon and its VMs.
//!
//! This command shuts the VMs down itself, so it also works when the daemon has died.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use gpucloud_common::paths::SERVICE_DATA_DIR;
use gpucloud_hostd::LocalHost;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};

use crate::data_dir::{DataDir, Lock};

const EXIT_TIMEOUT: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(50);

pub async fn run(path: Option<PathBuf>) -> Result<()> {
    let dir = DataDir::at(path)?;
    if !dir.has_been_used()? {
        eprintln!("No cloud has run in {}, so there is nothing to stop.", dir.path().display());
        if dir.path() != Path::new(SERVICE_DATA_DIR) && Path::new(SERVICE_DATA_DIR).exists() {
            eprintln!("To stop the systemd service's cloud, run: sudo gpucloudd down --data-dir {SERVICE_DATA_DIR}");
        }
        return Ok(());
    }
    let stopped = stop(&dir).await?;
    eprintln!("This machine is down. VMs shut down: {stopped}. Their disks stay in {}.", dir.path().display());
    Ok(())
}

/// Stops the daemon and shuts down its VMs. Returns how many VMs were running.
pub async fn stop(dir: &DataDir) -> Result<usize> {
    let _lock = stop_daemon(dir).await?;
    if dir.host().exists() { LocalHost::shut_down(&dir.host()).await } else { Ok(0) }
}

/// Sends SIGTERM to whichever process holds the data directory's lock, and takes the lock once that process has exited.
async fn stop_daemon(dir: &DataDir) -> Result<Lock> {
    let deadline = Instant::now() + EXIT_TIMEOUT;
    let mut signalled = None;
    loop {
        let holder = match dir.try_lock()? {
            Ok(lock) => return Ok(lock),
            Err(holder) => holder,
        };
        if let Some(pid) = holder.and_then(Pid::from_raw).filter(|pid| signalled != Some(*pid)) {
            match kill_process(pid, Signal::TERM) {
                Ok(()) | Err(Errno::SRCH) => signalled = Some(pid),
                Err(error) => {
                    return Err(error).context("cannot signal the daemon; run this as the user that it runs as");
                }
            }
        }
        if Instant::now() > deadline {
            bail!("the daemon (process {}) does not exit; end it with kill -9 and run this again", holder.unwrap_or(0));
        }
        tokio::time::sleep(POLL).await;
    }
}
