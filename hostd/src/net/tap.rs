//! A guest's network interfaces. The daemon describes them in the VM's configuration, and the keeper creates them.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::tools::ip;

#[derive(Debug, Serialize, Deserialize)]
pub enum Nic {
    /// The VMM's own user-space network.
    User { egress: bool },
    /// The tap on the private network, and then any tap on a LAN. The keeper's name server answers from the file
    /// `names`.
    Taps { taps: Vec<Tap>, names: PathBuf },
}

/// A tap device that is yet to be created, on a bridge of the network namespace in which the keeper runs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Tap {
    pub name: String,
    pub mac: String,
    pub bridge: String,
}

/// Creates a tap in the caller's network namespace.
pub(crate) async fn create(Tap { name, bridge, .. }: &Tap, owner: Option<u32>) -> Result<()> {
    let owner = owner.map(|user| format!("user {user}")).unwrap_or_default();
    ip(None, &format!("tuntap add {name} mode tap {owner}\nlink set {name} master {bridge} up")).await.map(drop)
}

/// Moves a tap from the namespace of the process `pid` to the caller's, onto its bridge.
#[cfg(feature = "libvirt")]
pub(crate) async fn take_from_process(Tap { name, bridge, .. }: &Tap, pid: i32) -> Result<()> {
    ip(Some(&super::namespace::of_process(pid)?.into()), &format!("link set {name} netns {}", std::process::id()))
        .await?;
    ip(None, &format!("link set {name} master {bridge} up")).await.map(drop)
}
