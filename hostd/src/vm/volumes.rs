//! The volumes of a running VM. Its directory has a link to each disk, which its keeper plugs in and its agent mounts.
//! A detach goes the other way, and is reported only once that link has gone.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpucloud_api::blocks::STORE_DISK;
use gpucloud_api::link::{VmOrder, VolumeOrder, VolumeOutcome};
use gpucloud_common::files::if_present;
use tokio::sync::watch;

use super::agent::GuestStatus;
use crate::data_dir::{DataDir, VOLUMES_DIR, VmDir};
use crate::vmm::VolumeRequest;

const RETRY_PAUSE: Duration = Duration::from_millis(500);

#[derive(Default, Clone, PartialEq)]
pub struct VolumeStatus {
    pub for_guest: Vec<gpucloud_agent::Volume>,
    pub outcomes: Vec<VolumeOutcome>,
}

impl VolumeStatus {
    pub fn covers(&self, order: &VmOrder) -> bool {
        order
            .volumes
            .iter()
            .all(|volume| self.outcomes.iter().any(|it| (&it.id, it.serial) == (&volume.id, volume.serial)))
    }
}

fn link_of(dir: &VmDir, id: &str) -> PathBuf {
    dir.file(VOLUMES_DIR).join(id)
}

pub fn link(data_dir: &DataDir, dir: &VmDir, id: &str, user: Option<u32>) -> Result<()> {
    let disk = data_dir.dir_of(id).join(STORE_DISK);
    let link = link_of(dir, id);
    if !link.exists() {
        let links = disk.metadata().with_context(|| format!("its host does not have the volume {id}"))?.nlink();
        ensure!(links == 1, "another VM of its host still has the volume {id}");
        fs::create_dir_all(dir.file(VOLUMES_DIR))?;
        fs::hard_link(disk, &link)?;
    }
    Ok(chown(link, user, user)?)
}

pub fn has_any(dir: &VmDir) -> bool {
    fs::read_dir(dir.file(VOLUMES_DIR)).is_ok_and(|mut links| links.next().is_some())
}

pub fn unlink_all(dir: &VmDir) -> Result<()> {
    Ok(if_present(fs::remove_dir_all(dir.file(VOLUMES_DIR))).map(drop)?)
}

pub struct VolumeReconciler<'a> {
    pub data_dir: &'a DataDir,
    pub dir: &'a VmDir,
    pub user: Option<u32>,
    pub orders: watch::Receiver<Option<VmOrder>>,
    pub guest_status: watch::Receiver<GuestStatus>,
}

impl VolumeReconciler<'_> {
    /// Never returns.
    pub async fn run(mut self, progress: &watch::Sender<VolumeStatus>) {
        loop {
            let volumes =
                self.orders.borrow_and_update().as_ref().map(|order| order.volumes.clone()).unwrap_or_default();
            let said = self.guest_status.borrow_and_update().volumes.clone();
            let mut now = VolumeStatus::default();
            let mut must_retry = false;
            for volume in volumes {
                let VolumeOrder { id, path, size_mib, serial, detach } = volume.clone();
                let word = said.iter().find(|it| (&it.id, it.serial, it.detach) == (&id, serial, detach));
                let error = match self.advance(&volume, word.map(|word| word.error.clone())).await {
                    Ok(error) => error,
                    Err(error) => {
                        tracing::debug!("the volume {id} must wait: {error:#}");
                        must_retry = true;
                        None
                    }
                };
                if word.is_some() || error.is_none() {
                    now.for_guest.push(gpucloud_agent::Volume { id: id.clone(), path, size_mib, serial, detach });
                }
                now.outcomes.extend(error.map(|error| VolumeOutcome { id, serial, error }));
            }
            progress.send_if_modified(|before| std::mem::replace(before, now) != *before);
            tokio::select! {
                Ok(()) = self.orders.changed() => {}
                Ok(()) = self.guest_status.changed() => {}
                () = tokio::time::sleep(RETRY_PAUSE), if must_retry => {}
                else => std::future::pending().await,
            }
        }
    }

    /// `word` is the guest's, and empty for success. Returns the outcome in the same way, once there is one.
    async fn advance(&self, volume: &VolumeOrder, word: Option<String>) -> Result<Option<String>> {
        let id = volume.id.clone();
        let own = link_of(self.dir, &volume.id);
        if !volume.detach {
            if let Err(error) = link(self.data_dir, self.dir, &id, self.user) {
                return Ok(Some(format!("{error:#}")));
            }
            return Ok(crate::keeper::volumes::send_request(
                self.dir,
                &VolumeRequest { id, size_mib: Some(volume.size_mib) },
            )
            .await?
            .err()
            .or(word));
        }
        if own.exists() {
            if word.as_ref().is_none_or(|error| !error.is_empty()) {
                return Ok(word);
            }
            // The guest may act on the request at any later time, so this is never given up.
            crate::keeper::volumes::send_request(self.dir, &VolumeRequest { id, size_mib: None })
                .await?
                .map_err(anyhow::Error::msg)?;
            fs::remove_file(own)?;
        }
        Ok(Some(String::new()))
    }
}
