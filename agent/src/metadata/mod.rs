//! Serves the instance metadata paths of EC2 and GCE, so that programs written for their spot notices work unchanged.

mod ec2;
mod gce;
mod http;

use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use http::{Request, Response};

use crate::{BootConfig, Notice};

pub struct Metadata {
    boot: BootConfig,
    notice: Mutex<Option<Notice>>,
    notice_given: Condvar,
}

impl Metadata {
    pub fn new(boot: BootConfig) -> Self {
        Self { boot, notice: Mutex::default(), notice_given: Condvar::new() }
    }

    pub fn spawn(self: Arc<Self>, listener: TcpListener) {
        thread::spawn(move || http::serve(&listener, |request| self.answer(request)));
    }

    /// Answers one request from a client that does not stay for a long poll.
    pub fn answer_once(&self, from: impl Read, to: impl Write) -> io::Result<()> {
        http::exchange(from, to, &|| true, |request| self.answer(request))
    }

    pub fn give_notice(&self, notice: Notice) {
        *self.notice.lock().unwrap() = Some(notice);
        self.notice_given.notify_all();
    }

    fn notice(&self) -> Option<Notice> {
        *self.notice.lock().unwrap()
    }

    fn wait_while(&self, limit: Duration, unchanged: impl Fn(Option<Notice>) -> bool) {
        drop(self.notice_given.wait_timeout_while(self.notice.lock().unwrap(), limit, |notice| unchanged(*notice)));
    }

    fn answer(&self, request: &Request) -> Response {
        if let Some(path) = request.path.strip_prefix("/computeMetadata/v1/") {
            gce::answer(self, request, path).header("Metadata-Flavor", "Google")
        } else if let Some(path) = request.path.strip_prefix("/latest/") {
            ec2::answer(self, request, path)
        } else {
            Response::status(404)
        }
    }
}

#[cfg(test)]
mod tests;
