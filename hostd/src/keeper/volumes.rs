//! Attaches, resizes and detaches the volumes of a running VM, at the daemon's request.
//!
//! The daemon sends a [`VolumeRequest`] as one line of JSON, and the keeper replies with one line.

use anyhow::{Context, Result};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use super::VMM_CALL_TIMEOUT;
use crate::data_dir::VmDir;
use crate::vmm::{Vmm, Volume, VolumeRequest};

/// The socket in the VM's directory. Keepers of earlier releases listen on this name, so it cannot change.
pub const SOCKET: &str = "bays.sock";
/// This is twice the number of volumes that a VM may have, since a cloud that was restored may have forgotten some.
const MAX_SLOTS: usize = 16;

/// The daemon's side: sends one request to the VM's keeper. It is safe to repeat a request.
///
/// The inner error is the keeper's answer, and the outer error means that the keeper did not answer.
pub async fn send_request(dir: &VmDir, request: &VolumeRequest) -> Result<Result<(), String>> {
    let mut keeper = BufReader::new(dir.connect(SOCKET).await?);
    keeper.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes()).await?;
    Ok(serde_json::from_str(&keeper.lines().next_line().await?.context("the VM's keeper has exited")?)?)
}

/// The keeper's side: which volume is in each PCI slot.
#[derive(Default)]
pub struct VolumeSlots([Option<VolumeRequest>; MAX_SLOTS]);

impl VolumeSlots {
    /// Brings one volume into the requested state.
    pub async fn apply(&mut self, vmm: &dyn Vmm, request: &VolumeRequest) -> Result<()> {
        let current = self.0.iter().position(|slot| slot.as_ref().is_some_and(|attached| attached.id == request.id));
        let first_free = self.0.iter().position(Option::is_none);
        let index =
            current.or(first_free).context("the VM has no slot left for a volume; run `gcloudctl vm reboot`")?;
        let volume = Volume { id: request.id.clone(), slot: index as u8 + 1 };
        let attached_mib = self.0[index].as_ref().and_then(|attached| attached.size_mib);
        match (attached_mib, request.size_mib) {
            (None, Some(_)) => vmm.plug(&volume).await?,
            (Some(old), Some(new)) if new > old => vmm.resize(&volume, u64::from(new) << 20).await?,
            (Some(_), None) => timeout(VMM_CALL_TIMEOUT, vmm.unplug(&volume))
                .await
                .context("the guest does not release the volume")??,
            _ => return Ok(()),
        }
        self.0[index] = if request.size_mib.is_some() { Some(request.clone()) } else { None };
        Ok(())
    }

    /// Handles the daemon's requests, one at a time. Never returns.
    pub async fn serve(mut self, listener: &UnixListener, vmm: &dyn Vmm) {
        loop {
            let Ok((daemon, _)) = listener.accept().await else { continue };
            // If the daemon has gone before the reply, the next daemon repeats the request.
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
