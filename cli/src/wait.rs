//! The --no-wait and --timeout flags, and the polling that all waiting commands share.

use std::time::{Duration, Instant};

use gpucloud_common::units::{format_duration, parse_duration};

use crate::error::{Exit, Result};

/// How long a wait keeps trying while no controller answers.
pub const RECONNECT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Default, clap::Args)]
pub struct WaitFlags {
    /// Return as soon as the request is accepted
    #[arg(long)]
    pub no_wait: bool,
    /// Stop waiting after this long, with exit code 6; the operation itself continues
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
}

/// Why a wait was given up.
pub struct Abandoned {
    pub exit: Exit,
    pub reason: String,
}

impl WaitFlags {
    /// Runs `wait` until it ends, --timeout passes, or the user presses Ctrl-C.
    pub async fn with_timeout<T>(self, wait: impl Future<Output = T>) -> std::result::Result<T, Abandoned> {
        let limit = self.timeout.unwrap_or(Duration::MAX);
        let timed_out =
            || Abandoned { exit: Exit::TimedOut, reason: format!("timed out after {}", format_duration(limit)) };
        let interrupted = || Abandoned { exit: Exit::Interrupted, reason: "stopped waiting".to_owned() };
        tokio::select! {
            outcome = tokio::time::timeout(limit, wait) => outcome.map_err(|_| timed_out()),
            _ = tokio::signal::ctrl_c() => Err(interrupted()),
        }
    }
}

/// Calls `get` after `pause`, and retries for as long as a controller may need to come back.
pub async fn poll<T>(pause: Duration, get: impl AsyncFn() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        tokio::time::sleep(pause).await;
        match get().await {
            Err(error) if error.exit == Exit::Unreachable && start.elapsed() < RECONNECT_TIMEOUT => {}
            outcome => return outcome,
        }
    }
}
