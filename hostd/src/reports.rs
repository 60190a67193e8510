//! The queue of reports to the controller. It holds only the latest report on each VM and on each piece of storage
//! work, so it stays bounded while the link is down.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use gpucloud_api::link::host_message::Body;
use gpucloud_api::link::vm_report::Phase;
use gpucloud_api::link::{StorageReport, VmReport};
use tokio::sync::Notify;

#[derive(Default)]
pub struct Reports {
    queue: Mutex<Queue>,
    has_news: Notify,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum ReportKey {
    Vm(String),
    Storage(String),
}

#[derive(Default)]
struct Queue {
    latest: BTreeMap<ReportKey, Body>,
    unsent: BTreeSet<ReportKey>,
}

impl Reports {
    pub(crate) fn send_vm(&self, report: VmReport) {
        self.insert(ReportKey::Vm(report.id.clone()), Body::Report(report));
    }

    pub(crate) fn send_storage(&self, report: StorageReport) {
        self.insert(ReportKey::Storage(report.id.clone()), Body::Storage(report));
    }

    fn insert(&self, key: ReportKey, report: Body) {
        let mut queue = self.queue.lock().unwrap();
        if queue.latest.get(&key) != Some(&report) {
            queue.unsent.insert(key.clone());
            queue.latest.insert(key, report);
            self.has_news.notify_one();
        }
    }

    /// Marks every report as unsent. A new link calls this, since the previous link may have lost some reports.
    pub(crate) fn resend_all(&self) {
        let mut queue = self.queue.lock().unwrap();
        queue.unsent = queue.latest.keys().cloned().collect();
    }

    /// Waits for the next unsent report.
    pub(crate) async fn next(&self) -> Body {
        loop {
            if let Some(report) = self.take() {
                return report;
            }
            self.has_news.notified().await;
        }
    }

    fn take(&self) -> Option<Body> {
        let mut queue = self.queue.lock().unwrap();
        let key = queue.unsent.pop_first()?;
        // Final reports need not be kept. If such a report is lost, the controller sends its order again.
        match queue.latest.get(&key)? {
            Body::Report(report) if report.phase() == Phase::Deleted => queue.latest.remove(&key),
            Body::Storage(report) if report.has_ended => queue.latest.remove(&key),
            report => Some(report.clone()),
        }
    }
}
