//! Unplugs the cards of a QEMU, and saves and loads its memory. The QEMU and the libvirt back end both use this.
//!
//! QEMU takes the keeper for the other end of a migration. libvirt's own commands are not used, because they would
//! write the memory to a file without encryption.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::sandbox::{OUTGOING_SOCKET, Sandbox, into_blocking};
use super::{INCOMING_SOCKET, UNPLUG_POLL, Vmm, Volume};
use crate::command::blocking;
use crate::saved_memory::{Reader, Writer};

/// Each card's id starts with this. libvirt demands the `ua-` of the ids that it has not chosen itself.
pub const CARD_ID_PREFIX: &str = "ua-card";
const MIGRATION_POLL: Duration = Duration::from_millis(10);

/// Returns the id of one PCI function of a card. `place` is the number of the card's bus, or of its slot.
pub fn card_id(place: usize, function: usize) -> String {
    format!("{CARD_ID_PREFIX}{place}-{function}")
}

/// A way to send commands to QEMU.
pub trait Monitor {
    async fn execute(&self, command: &str, arguments: Value) -> Result<Value>;
    fn sandbox(&self) -> &Sandbox;
    /// Returns the path by which QEMU knows the working directory of its sandbox.
    fn home(&self) -> &Path;
    fn user(&self) -> Option<u32>;
}

async fn card_ids(qemu: &impl Monitor) -> Result<Vec<String>> {
    let devices = qemu.execute("qom-list", json!({"path": "/machine/peripheral"})).await?;
    let names =
        devices.as_array().context("QEMU lists no devices")?.iter().filter_map(|device| device["name"].as_str());
    Ok(names.filter(|name| name.starts_with(CARD_ID_PREFIX)).map(String::from).collect())
}

pub async fn unplug_cards(qemu: &impl Monitor) -> Result<()> {
    // The guest ejects a whole slot, so a card's other functions go with its first.
    for id in card_ids(qemu).await?.iter().filter(|id| id.ends_with("-0")) {
        // This call fails if an earlier request is pending or done.
        qemu.execute("device_del", json!({"id": id})).await.ok();
    }
    while !card_ids(qemu).await?.is_empty() {
        sleep(UNPLUG_POLL).await;
    }
    Ok(())
}

/// Checks that QEMU may connect to the keeper, which a security module such as AppArmor can forbid.
pub async fn check_can_save(qemu: &impl Monitor) -> Result<()> {
    let _listener = qemu.sandbox().listen_for_memory(qemu.user())?;
    let address = json!({"type": "unix", "data": {"path": qemu.home().join(OUTGOING_SOCKET)}});
    let backend = json!({"type": "socket", "data": {"addr": address, "server": false}});
    qemu.execute("chardev-add", json!({"id": "trial", "backend": backend})).await?;
    qemu.execute("chardev-remove", json!({"id": "trial"})).await.map(drop)
}

pub async fn machine_type(qemu: &impl Monitor) -> Result<Option<String>> {
    let class = qemu.execute("qom-get", json!({"path": "/machine", "property": "type"})).await?;
    let name = class.as_str().and_then(|class| class.strip_suffix("-machine")).unwrap_or_default();
    // The name comes from a process that a guest may have taken over, and goes into the next QEMU's command line.
    let is_plain = name.chars().all(|letter| letter.is_ascii_alphanumeric() || ".-".contains(letter));
    ensure!(is_plain && name.starts_with("pc-q35-"), "QEMU names an unknown machine type");
    Ok(Some(name.to_owned()))
}

pub async fn save(qemu: &impl Monitor, mut file: Writer) -> Result<Writer> {
    let listener = qemu.sandbox().listen_for_memory(qemu.user())?;
    // A guest that is paused changes no page, so each page is sent once.
    qemu.execute("stop", json!({})).await?;
    // QEMU's default limit is 128 MiB a second.
    qemu.execute("migrate-set-parameters", json!({"max-bandwidth": 1_u64 << 40})).await?;
    qemu.execute("migrate", json!({"uri": format!("unix:{}", qemu.home().join(OUTGOING_SOCKET).display())})).await?;
    let copy = async {
        let stream = into_blocking(listener.accept().await?.0)?;
        blocking(move || Ok(file.append(stream).map(|_| file)?)).await
    };
    tokio::try_join!(copy, wait_for_migration(qemu)).map(|(file, ())| file)
}

pub async fn load(qemu: &(impl Monitor + Vmm), volumes: &[Volume], mut file: Reader) -> Result<()> {
    qemu.create().await?;
    for volume in volumes {
        qemu.plug(volume).await?;
    }
    let socket = qemu.home().join(Sandbox::socket(INCOMING_SOCKET));
    qemu.execute("migrate-incoming", json!({"uri": format!("unix:{}", socket.display())})).await?;
    qemu.sandbox().send_saved_memory(move |stream| Ok(file.copy_to(stream, u64::MAX).map(drop)?)).await?;
    wait_for_migration(qemu).await
}

async fn wait_for_migration(qemu: &impl Monitor) -> Result<()> {
    loop {
        let migration = qemu.execute("query-migrate", json!({})).await?;
        match migration["status"].as_str() {
            Some("completed") => return Ok(()),
            Some("failed" | "cancelled") => bail!("QEMU gave up: {}", migration["error-desc"]),
            _ => sleep(MIGRATION_POLL).await,
        }
    }
}
