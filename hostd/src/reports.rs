//! The latest word on each VM and on each piece of storage work, waiting to go to the controller.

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

    /// For a new link: the last one may have lost some.
    pub(crate) fn resend_all(&self) {
        let mut queue = self.queue.lock().unwrap();
        queue.unsent = queue.latest.keys().cloned().collect();
    }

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
        // If word of a deletion or of finished work is lost, the controller orders it again.
        match queue.latest.get(&key)? {
            Body::Report(report) if report.phase() == Phase::Deleted => queue.latest.remove(&key),
            Body::Storage(report) if report.has_ended => queue.latest.remove(&key),
            report => Some(report.clone()),
        }
    }
}
