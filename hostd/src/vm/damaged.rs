//! Handles a VM whose record cannot be read. Only that VM fails, and it keeps its disk and its cards until it is
//! deleted.
//!
//! Only the record says which kernel and base image the disk was made from, so the VM must not start again without it.

use std::time::Duration;

use anyhow::{Result, anyhow};
use gpucloud_api::link::vm_order::Goal;
use gpucloud_api::link::vm_report::Phase;
use gpucloud_common::guest::STOP_GRACE_MS;
use rustix::process::Signal;
use tokio::time::timeout;

use super::monitor::PRESS_INTERVAL;
use super::{VmTask, volumes};
use crate::data_dir::{DISK, VmDir};
use crate::records::{NewerFormat, RECORD_FILE, VmRecord};

/// A VM's record, or why it is unusable.
pub type RecordOrDamage = Result<VmRecord, String>;

/// Returns an error only for a record from a newer release. Such a record is not damaged, so its VM must keep running.
pub fn load_record(dir: &VmDir) -> Result<RecordOrDamage> {
    let cause = match VmRecord::load(dir) {
        // The image is recorded before the disk is made.
        Ok(record) if record.image.is_none() && dir.file(DISK).exists() => {
            anyhow!("{} is empty or missing", dir.file(RECORD_FILE).display())
        }
        Ok(record) => return Ok(Ok(record)),
        Err(error) if error.is::<NewerFormat>() => return Err(error),
        Err(error) => error,
    };
    Ok(Err(format!("{cause:#}")))
}

impl VmTask {
    /// Shuts the guest down if it still runs. Returns whether it ran.
    pub(super) async fn stop_damaged(&mut self) -> bool {
        let process = self.adopted.take();
        if let Some(process) = &process {
            let press = async {
                loop {
                    process.signal(Signal::WINCH);
                    tokio::time::sleep(PRESS_INTERVAL).await;
                }
            };
            tokio::select! {
                _ = process.wait_for_exit() => {}
                _ = timeout(Duration::from_millis(STOP_GRACE_MS.unsigned_abs()), press) => {
                    process.signal(Signal::TERM);
                    process.wait_for_exit().await;
                }
            }
        }
        // Only the record said which VMM the VM had, so the host's present VMM is the best guess.
        self.clean_up_vmm(self.host.platform.vmm.kind).await;
        self.warn_if_failed("release the VM's volumes", volumes::unlink_all(&self.dir));
        process.is_some()
    }

    /// Answers every order but a delete with a failure.
    pub(super) async fn run_damaged(mut self, cause: String) {
        tracing::error!(vm = %self.id, "the VM's record is damaged, so the VM is shut down, and its disk is kept: {cause}");
        let kept = format!("it is kept for {}, whose record is damaged, until that VM is deleted", self.id);
        self.host.cards.keep_for(&self.id, &kept).await;
        self.stop_damaged().await;
        let reason = "its record on the host is damaged; its disk and its GPUs are kept until it is deleted, and the host's log says more";
        loop {
            let order = self.orders.borrow_and_update().clone();
            match order {
                Some(order) if order.goal() == Goal::Delete => {
                    self.host.cards.release(&self.id).await;
                    return self.delete(order.run).await;
                }
                Some(order) => self.host.reports.send_vm(self.report(order.run, Phase::Failed, reason)),
                None => {}
            }
            if self.orders.changed().await.is_err() {
                return;
            }
        }
    }
}
