//! The context of one create, read, update or delete of one resource: its API client, its waits and its warnings.

use std::cell::RefCell;
use std::time::Duration;

use gpucloud_client::Client;
use gpucloud_common::units::format_duration;
use tokio::sync::watch;
use tokio::time::sleep;
use tonic::{Code, Status};

use crate::session::Session;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
pub const DEFAULT_TIMEOUT_S: u32 = 30 * 60;

pub type Result<T = (), E = Status> = std::result::Result<T, E>;

/// Turns a `NotFound` error into `None`.
pub fn ignore_not_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(failure) if failure.code() == Code::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub struct Operation<'a> {
    pub session: &'a Session,
    /// A client that acts in `tenant`.
    pub client: Client,
    pub tenant: String,
    pub warnings: &'a RefCell<Vec<String>>,
    /// What the current wait is for, to be appended to the message of a timeout.
    awaited: RefCell<String>,
}

impl<'a> Operation<'a> {
    pub fn new(session: &'a Session, (client, tenant): (Client, String), warnings: &'a RefCell<Vec<String>>) -> Self {
        Self { session, client, tenant, warnings, awaited: RefCell::default() }
    }

    pub fn warn(&self, warnings: impl IntoIterator<Item = String>) {
        self.warnings.borrow_mut().extend(warnings);
    }

    /// Polls `progress`, with growing pauses, until it returns `None`. Until then, it says what is still missing.
    pub async fn wait(&self, progress: impl AsyncFn() -> Result<Option<String>>) -> Result {
        let mut pause = FIRST_PAUSE;
        while let Some(awaited) = progress().await? {
            self.awaited.replace(format!("; {awaited}"));
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 3 / 2);
        }
        Ok(())
    }

    /// Polls `describe` until it fails with `NotFound`.
    pub async fn wait_until_not_found(&self, describe: impl AsyncFn() -> Result<String>) -> Result {
        self.wait(async || ignore_not_found(describe().await)).await
    }

    /// Runs `work`. Fails with `DeadlineExceeded` after `limit_s`, and with `Cancelled` if the user interrupts
    /// Terraform.
    pub async fn with_timeout(
        &self,
        limit_s: u32,
        stop: &watch::Sender<bool>,
        work: impl Future<Output = Result>,
    ) -> Result {
        let limit = Duration::from_secs(limit_s.into());
        let mut stop = stop.subscribe();
        let (code, reason) = tokio::select! {
            biased;
            outcome = work => return outcome,
            () = sleep(limit) => (Code::DeadlineExceeded, format!("timed out after {}", format_duration(limit))),
            _ = stop.wait_for(|is_stopped| *is_stopped) => (Code::Cancelled, "it was interrupted".to_owned()),
        };
        Err(Status::new(code, format!("{reason}{}", self.awaited.borrow())))
    }
}
