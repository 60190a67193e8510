//! The latest word on each VM and on each piece of storage work, waiting to go to the controller.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use gpucloud_api::link::host_message::Body;
use gpucloud_api::link::vm_report::Phase;
use gpucloud_api::link::{StorageReport, VmReport};
use tokio::sync::Notify;

#[derive(Default)]
pub struct Reports {
    book: Mutex<Book>,
    posted: Notify,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Vm(String),
    Storage(String),
}

#[derive(Default)]
struct Book {
    latest: BTreeMap<Subject, Body>,
    unsent: BTreeSet<Subject>,
}

impl Reports {
    pub(crate) fn post(&self, report: VmReport) {
        self.enter(Subject::Vm(report.id.clone()), Body::Report(report));
    }

    pub(crate) fn post_storage(&self, report: StorageReport) {
        self.enter(Subject::Storage(report.id.clone()), Body::Storage(report));
    }

    fn enter(&self, subject: Subject, report: Body) {
        let mut book = self.book.lock().unwrap();
        if book.latest.get(&subject) != Some(&report) {
            book.unsent.insert(subject.clone());
            book.latest.insert(subject, report);
            self.posted.notify_one();
        }
    }

    /// For a new link: the last one may have lost some.
    pub(crate) fn resend_all(&self) {
        let mut book = self.book.lock().unwrap();
        book.unsent = book.latest.keys().cloned().collect();
    }

    pub(crate) async fn next(&self) -> Body {
        loop {
            if let Some(report) = self.take() {
                return report;
            }
            self.posted.notified().await;
        }
    }

    fn take(&self) -> Option<Body> {
        let mut book = self.book.lock().unwrap();
        let subject = book.unsent.pop_first()?;
        // If word of a deletion or of finished work is lost, the controller orders it again.
        match book.latest.get(&subject)? {
            Body::Report(report) if report.phase() == Phase::Deleted => book.latest.remove(&subject),
            Body::Storage(report) if report.has_ended => book.latest.remove(&subject),
            report => Some(report.clone()),
        }
    }
}
