//! The host's end of the channel to a guest's agent. What comes from there is the tenant's, and is bounded.

use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use gpucloud_agent::{Outcome, Pulse, Reading, Settings, Status};
use gpucloud_api::token::sha256;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::keeper::AGENT_SOCKET;
use crate::storage::VmDir;

const MAX_LINE_BYTES: u64 = 8192;
/// After each line, so that a guest cannot keep the host busy.
const PACE: Duration = Duration::from_millis(5);
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);

pub type Readings = (Vec<Reading>, Option<Pulse>);

/// What the guest has confirmed.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Confirmed {
    pub ready: bool,
    pub ssh_keys: Option<Vec<String>>,
    pub lan_address: Option<Ipv4Addr>,
    pub volumes: Vec<Outcome>,
    pub share_error: String,
}

/// The revision follows from the content, so that it means the same after the daemon restarts.
pub fn revised(settings: Settings) -> Settings {
    let digest = sha256(format!("{settings:?}").as_bytes());
    let revision = u64::from_le_bytes(*digest.first_chunk().expect("a digest has 32 bytes")) | 1;
    Settings { revision, ..settings }
}

/// Keeps the guest's settings equal to `wanted`, once there are any. Never returns.
pub async fn converse(
    dir: &VmDir,
    mut wanted: watch::Receiver<Option<Settings>>,
    confirmed: &watch::Sender<Confirmed>,
    readings: &watch::Sender<Readings>,
) {
    loop {
        // It fails until the agent can be reached, and again when the VMM exits.
        session(dir, &mut wanted, confirmed, readings).await.ok();
        sleep(RECONNECT_PAUSE).await;
    }
}

async fn session(
    dir: &VmDir,
    wanted: &mut watch::Receiver<Option<Settings>>,
    confirmed: &watch::Sender<Confirmed>,
    readings: &watch::Sender<Readings>,
) -> io::Result<()> {
    let (reader, mut writer) = dir.connect(AGENT_SOCKET).await?.into_split();
    let mut reader = BufReader::new(reader).take(MAX_LINE_BYTES);
    let mut line = Vec::new();
    let mut must_send = true;
    loop {
        // They may have changed during the pause after a line.
        let settings = {
            let seen = wanted.borrow_and_update();
            must_send |= seen.has_changed();
            seen.clone()
        };
        if let Some(settings) = settings.as_ref().filter(|_| must_send) {
            // The first newline ends any half line that an earlier daemon left.
            writer.write_all(format!("\n{}\n", serde_json::to_string(settings)?).as_bytes()).await?;
        }
        must_send = tokio::select! {
            changed = wanted.changed() => changed.map(|()| true).map_err(io::Error::other)?,
            read = reader.read_until(b'\n', &mut line) => {
                if read? == 0 {
                    return Ok(());
                }
                let status = serde_json::from_slice::<Status>(&line).ok();
                line.clear();
                reader.set_limit(MAX_LINE_BYTES);
                sleep(PACE).await;
                let Some(status) = status else { must_send = false; continue };
                if let Some(settings) = settings.filter(|settings| settings.revision == status.revision) {
                    let Status { ready, lan_address, volumes, share_error, .. } = status.clone();
                    let now = Confirmed { ready, ssh_keys: Some(settings.ssh_keys), lan_address, volumes, share_error };
                    confirmed.send_if_modified(|before| std::mem::replace(before, now) != *before);
                }
                readings.send_replace((status.gpus, status.pulse));
                status.revision == 0
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::UnixListener;
    use tokio::time::timeout;

    use super::*;
    use crate::storage::Storage;

    #[tokio::test]
    async fn settings_that_change_while_the_guest_talks_reach_it() {
        let root = tempfile::tempdir().unwrap();
        let dir = Storage::open(root.path()).unwrap().vm_dir(&"vm".into());
        std::fs::create_dir(dir.path()).unwrap();
        let listener = UnixListener::bind(dir.file(AGENT_SOCKET)).unwrap();
        let (settings, wanted) = watch::channel(None);
        let (confirmed, readings) = (watch::Sender::default(), watch::Sender::<Readings>::default());
        let guest = async {
            let (reader, mut writer) = listener.accept().await.unwrap().0.into_split();
            let (mut lines, mut heard) = (BufReader::new(reader).lines(), readings.subscribe());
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
            () = converse(&dir, wanted, &confirmed, &readings) => unreachable!("it never returns"),
            ended = timeout(Duration::from_secs(60), guest) => ended.expect("the guest gets each revision"),
        }
    }
}
