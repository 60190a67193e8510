//! One step of one resource: the client that it calls with, its waits, and its warnings.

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

pub fn if_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(failure) if failure.code() == Code::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub struct Job<'a> {
    pub session: &'a Session,
    /// It acts in `tenant`.
    pub client: Client,
    pub tenant: String,
    pub warnings: &'a RefCell<Vec<String>>,
    awaited: RefCell<String>,
}

impl<'a> Job<'a> {
    pub fn new(session: &'a Session, (client, tenant): (Client, String), warnings: &'a RefCell<Vec<String>>) -> Self {
        Self { session, client, tenant, warnings, awaited: RefCell::default() }
    }

    pub fn warn(&self, warnings: impl IntoIterator<Item = String>) {
        self.warnings.borrow_mut().extend(warnings);
    }

    /// Asks again for as long as `look` says what there is to wait for.
    pub async fn wait(&self, look: impl AsyncFn() -> Result<Option<String>>) -> Result {
        let mut pause = FIRST_PAUSE;
        while let Some(awaited) = look().await? {
            self.awaited.replace(format!("; {awaited}"));
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 3 / 2);
        }
        Ok(())
    }

    /// For as long as `describe` finds it.
    pub async fn wait_until_gone(&self, describe: impl AsyncFn() -> Result<String>) -> Result {
        self.wait(async || if_found(describe().await)).await
    }

    /// Fails with `DeadlineExceeded` after the limit, and with `Cancelled` once the user interrupts.
    pub async fn bound(&self, limit_s: u32, stop: &watch::Sender<bool>, work: impl Future<Output = Result>) -> Result {
        let (limit, mut stop) = (Duration::from_secs(limit_s.into()), stop.subscribe());
        let (code, what) = tokio::select! {
            biased;
            outcome = work => return outcome,
            () = sleep(limit) => (Code::DeadlineExceeded, format!("timed out after {}", format_duration(limit))),
            _ = stop.wait_for(|is_stopped| *is_stopped) => (Code::Cancelled, "it was interrupted".to_owned()),
        };
        Err(Status::new(code, format!("{what}{}", self.awaited.borrow())))
    }
}
