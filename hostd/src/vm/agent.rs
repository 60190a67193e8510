//! The host's end of the channel to a guest's agent. What comes from there is the tenant's, and is bounded.

use std::io;
use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use gpucloud_agent::job::{Piece, Pull};
use gpucloud_agent::{Outcome, Pulse, Reading, Scrub, Settings, Status};
use gpucloud_common::hash::sha256;
use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::watch;
use tokio::time::sleep;

use super::job_log::{self, JOB_LOG};
use crate::data_dir::{AGENT_SOCKET, VmDir};

const MAX_LINE_BYTES: u64 = 64 << 10;
/// After each line, so that a guest cannot keep the host busy.
const PACE: Duration = Duration::from_millis(5);
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);

pub type Readings = (Vec<Reading>, Option<Pulse>);

/// What the guest has confirmed.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GuestStatus {
    pub has_spoken: bool,
    pub ready: bool,
    pub ssh_keys: Option<Vec<String>>,
    pub lan_address: Option<Ipv4Addr>,
    pub volumes: Vec<Outcome>,
    pub share_error: String,
    pub driver_error: String,
    pub user_data_error: String,
    pub cluster_error: String,
    pub scrub: Option<Scrub>,
    pub exit_code: Option<i32>,
    pub is_flushed: bool,
}

/// The revision follows from the content, so that it means the same after the daemon restarts.
pub fn with_revision(settings: Settings) -> Settings {
    let digest = sha256(format!("{settings:?}").as_bytes());
    let revision = u64::from_le_bytes(*digest.first_chunk().expect("a digest has 32 bytes")) | 1;
    Settings { revision, ..settings }
}

/// Keeps the guest's settings equal to `wanted`, once there are any, and pulls its job's log once it `may_pull`.
/// Never returns.
pub async fn keep_in_sync(
    dir: &VmDir,
    mut wanted: watch::Receiver<Option<Settings>>,
    mut may_pull: watch::Receiver<bool>,
    guest_status: &watch::Sender<GuestStatus>,
    readings: &watch::Sender<Readings>,
) {
    loop {
        // It fails until the agent can be reached, and again when the VMM exits.
        if let Ok(mut stream) = dir.connect(AGENT_SOCKET).await {
            session(stream.split(), &dir.file(JOB_LOG), &mut wanted, &mut may_pull, guest_status, readings).await.ok();
        }
        sleep(RECONNECT_PAUSE).await;
    }
}

async fn send(writer: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    // The first newline ends any half line that an earlier daemon left.
    writer.write_all(format!("\n{}\n", serde_json::to_string(message)?).as_bytes()).await
}

pub async fn session(
    (reader, mut writer): (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
    log: &Path,
    wanted: &mut watch::Receiver<Option<Settings>>,
    may_pull: &mut watch::Receiver<bool>,
    guest_status: &watch::Sender<GuestStatus>,
    readings: &watch::Sender<Readings>,
) -> io::Result<()> {
    let mut reader = BufReader::new(reader).take(MAX_LINE_BYTES);
    let mut line = Vec::new();
    let mut must_send = true;
    let mut must_pull = true;
    let confirm = |change: &dyn Fn(GuestStatus) -> GuestStatus| {
        guest_status.send_if_modified(|known| std::mem::replace(known, change(known.clone())) != *known);
    };
    loop {
        // They may have changed during the pause after a line.
        let settings = {
            let seen = wanted.borrow_and_update();
            must_send |= seen.has_changed();
            seen.clone()
        };
        if let Some(settings) = settings.as_ref().filter(|_| std::mem::take(&mut must_send)) {
            send(&mut writer, settings).await?;
        }
        let is_pulling = *may_pull.borrow_and_update() && guest_status.borrow().exit_code.is_none();
        if is_pulling && std::mem::take(&mut must_pull) {
            send(&mut writer, &Pull { log_from: job_log::length(log) }).await?;
        }
        let read = tokio::select! {
            changed = wanted.changed() => {
                must_send = changed.map(|()| true).map_err(io::Error::other)?;
                continue;
            }
            Ok(()) = may_pull.changed() => continue,
            read = reader.read_until(b'\n', &mut line) => read?,
        };
        if read == 0 {
            return Ok(());
        }
        let line = std::mem::take(&mut line);
        reader.set_limit(MAX_LINE_BYTES);
        sleep(PACE).await;
        // First, since anything would pass for a status.
        if let Ok(Piece { log_from, text, exit_code }) = serde_json::from_slice(&line) {
            // Another is the answer to a pull that was sent twice.
            if is_pulling && log_from == job_log::length(log) {
                let log = log.to_owned();
                tokio::task::spawn_blocking(move || job_log::append(&log, &text, exit_code.is_some())).await??;
                confirm(&|known| GuestStatus { exit_code, ..known });
                must_pull = true;
            }
        } else if let Ok(status) = serde_json::from_slice::<Status>(&line) {
            confirm(&|known| match settings.clone().filter(|settings| settings.revision == status.revision) {
                Some(settings) => {
                    let Status {
                        ready,
                        lan_address,
                        volumes,
                        share_error,
                        driver_error,
                        user_data_error,
                        cluster_error,
                        scrub,
                        is_flushed,
                        ..
                    } = status.clone();
                    let ssh_keys = Some(settings.ssh_keys);
                    let exit_code = known.exit_code;
                    GuestStatus {
                        has_spoken: true,
                        ready,
                        ssh_keys,
                        lan_address,
                        volumes,
                        share_error,
                        driver_error,
                        user_data_error,
                        cluster_error,
                        scrub,
                        exit_code,
                        is_flushed,
                    }
                }
                None => GuestStatus { has_spoken: true, ..known },
            });
            readings.send_replace((status.gpus, status.pulse));
            must_send = status.revision == 0;
            must_pull |= must_send;
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::UnixListener;
    use tokio::time::timeout;

    use super::*;
    use crate::data_dir::DataDir;

    #[tokio::test]
    async fn settings_that_change_while_the_guest_talks_reach_it() {
        let root = tempfile::tempdir().unwrap();
        let dir = DataDir::open(root.path()).unwrap().vm_dir(&"vm".into());
        std::fs::create_dir(dir.path()).unwrap();
        let listener = UnixListener::bind(dir.file(AGENT_SOCKET)).unwrap();
        let (settings, wanted) = watch::channel(None);
        let guest_status = watch::Sender::default();
        let readings = watch::Sender::<Readings>::default();
        let never = watch::Sender::new(false);
        let guest = async {
            let (reader, mut writer) = listener.accept().await.unwrap().0.into_split();
            let mut lines = BufReader::new(reader).lines();
            let mut heard = readings.subscribe();
            let status = serde_json::to_string(&Status { revision: 99, ..Status::default() }).unwrap() + "\n";
            for revision in 1..=20 {
                // Once the first line has been heard, the host pauses after the second.
                writer.write_all(status.repeat(2).as_bytes()).await.unwrap();
                heard.changed().await.unwrap();
                let new = Settings { revision, ..Settings::default() };
                settings.send_replace(Some(new.clone()));
                while serde_json::from_str(&lines.next_line().await.unwrap().unwrap()).ok().as_ref() != Some(&new) {}
            }
        };
        tokio::select! {
            () = keep_in_sync(&dir, wanted, never.subscribe(), &guest_status, &readings) => unreachable!("it never returns"),
            ended = timeout(Duration::from_secs(60), guest) => ended.expect("the guest gets each revision"),
        }
    }
}
