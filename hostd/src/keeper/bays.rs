//! Plugs volumes into the running machine and out of it, as the daemon asks: a line of JSON each way.

use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use super::ERRAND_PATIENCE;
use crate::storage::VmDir;
use crate::vmm::{Vmm, Volume};

/// In a VM's directory, and in its stage.
pub const VOLUMES: &str = "volumes";
pub const SOCKET: &str = "bays.sock";
/// Twice what a VM may have, since a restored cloud may have forgotten some.
const BAYS: usize = 16;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Wish {
    pub id: String,
    /// `None` to take it out.
    pub size_mib: Option<u32>,
}

/// The inner error is the keeper's answer. The same wish may be made again.
pub async fn ask(dir: &VmDir, wish: &Wish) -> Result<Result<(), String>> {
    let mut keeper = BufReader::new(dir.connect(SOCKET).await?);
    keeper.write_all(format!("{}\n", serde_json::to_string(wish)?).as_bytes()).await?;
    Ok(serde_json::from_str(&keeper.lines().next_line().await?.context("its keeper has gone")?)?)
}

/// The VMM may open what is there, and add nothing.
pub fn make_directory() -> io::Result<()> {
    fs::create_dir_all(VOLUMES)?;
    fs::set_permissions(VOLUMES, fs::Permissions::from_mode(0o755))
}

#[derive(Default)]
pub struct Bays([Option<Wish>; BAYS]);

impl Bays {
    pub async fn grant(&mut self, vmm: &dyn Vmm, wish: &Wish) -> Result<()> {
        let own = self.0.iter().position(|bay| bay.as_ref().is_some_and(|held| held.id == wish.id));
        let bay = own.or_else(|| self.0.iter().position(Option::is_none)).context("it has no slot left")?;
        let volume = Volume { id: wish.id.clone(), slot: bay as u8 + 1 };
        match (self.0[bay].as_ref().and_then(|held| held.size_mib), wish.size_mib) {
            (None, Some(_)) => vmm.plug(&volume).await?,
            (Some(old), Some(new)) if new > old => vmm.resize(&volume, u64::from(new) << 20).await?,
            (Some(_), None) => {
                timeout(ERRAND_PATIENCE, vmm.unplug(&volume)).await.context("the guest holds on to it")??
            }
            _ => return Ok(()),
        }
        self.0[bay] = wish.size_mib.map(|_| wish.clone());
        Ok(())
    }

    /// Never returns.
    pub async fn serve(mut self, listener: &UnixListener, vmm: &dyn Vmm) {
        loop {
            let Ok((daemon, _)) = listener.accept().await else { continue };
            // A daemon that has gone asks again.
            self.answer(daemon, vmm).await.ok();
        }
    }

    async fn answer(&mut self, mut daemon: UnixStream, vmm: &dyn Vmm) -> Result<()> {
        let wish = serde_json::from_str(&BufReader::new(&mut daemon).lines().next_line().await?.unwrap_or_default())?;
        let outcome = self.grant(vmm, &wish).await.map_err(|error| format!("{error:#}"));
        Ok(daemon.write_all(format!("{}\n", serde_json::to_string(&outcome)?).as_bytes()).await?)
    }
}
