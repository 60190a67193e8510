//! Plugs volumes into the running machine and out of it, as the daemon asks: a line of JSON each way.

use anyhow::{Context, Result};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use super::VMM_CALL_TIMEOUT;
use crate::data_dir::VmDir;
use crate::vmm::{Vmm, Volume, VolumeRequest};

pub const SOCKET: &str = "bays.sock";
/// Twice what a VM may have, since a restored cloud may have forgotten some.
const MAX_SLOTS: usize = 16;

/// The inner error is the keeper's answer. The same wish may be made again.
pub async fn send_request(dir: &VmDir, request: &VolumeRequest) -> Result<Result<(), String>> {
    let mut keeper = BufReader::new(dir.connect(SOCKET).await?);
    keeper.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes()).await?;
    Ok(serde_json::from_str(&keeper.lines().next_line().await?.context("its keeper has gone")?)?)
}

#[derive(Default)]
pub struct VolumeSlots([Option<VolumeRequest>; MAX_SLOTS]);

impl VolumeSlots {
    pub async fn apply(&mut self, vmm: &dyn Vmm, request: &VolumeRequest) -> Result<()> {
        let own = self.0.iter().position(|bay| bay.as_ref().is_some_and(|held| held.id == request.id));
        let bay = own.or_else(|| self.0.iter().position(Option::is_none)).context("it has no slot left")?;
        let volume = Volume { id: request.id.clone(), slot: bay as u8 + 1 };
        match (self.0[bay].as_ref().and_then(|held| held.size_mib), request.size_mib) {
            (None, Some(_)) => vmm.plug(&volume).await?,
            (Some(old), Some(new)) if new > old => vmm.resize(&volume, u64::from(new) << 20).await?,
            (Some(_), None) => {
                timeout(VMM_CALL_TIMEOUT, vmm.unplug(&volume)).await.context("the guest holds on to it")??
            }
            _ => return Ok(()),
        }
        self.0[bay] = request.size_mib.map(|_| request.clone());
        Ok(())
    }

    /// Never returns.
    pub async fn serve(mut self, listener: &UnixListener, vmm: &dyn Vmm) {
        loop {
            let Ok((daemon, _)) = listener.accept().await else { continue };
            // A daemon that has gone asks again.
            self.handle_request(daemon, vmm).await.ok();
        }
    }

    async fn handle_request(&mut self, mut daemon: UnixStream, vmm: &dyn Vmm) -> Result<()> {
        let request =
            serde_json::from_str(&BufReader::new(&mut daemon).lines().next_line().await?.unwrap_or_default())?;
        let outcome = self.apply(vmm, &request).await.map_err(|error| format!("{error:#}"));
        Ok(daemon.write_all(format!("{}\n", serde_json::to_string(&outcome)?).as_bytes()).await?)
    }
}
