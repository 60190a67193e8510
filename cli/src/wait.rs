//! What all commands that wait have in common.

use std::time::{Duration, Instant};

use gpucloud_common::units::{format_duration, parse_duration};

use crate::error::{Exit, Result};

/// How long a wait outlasts a controller that has gone away.
pub const RESTART_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Default, clap::Args)]
pub struct Waiting {
    /// Return as soon as the request is accepted
    #[arg(long)]
    pub no_wait: bool,
    /// Stop waiting after this long, with exit code 6; the work goes on
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
}

impl Waiting {
    /// Fails at the timeout and at Ctrl-C, and says which.
    pub async fn bound<T>(self, wait: impl Future<Output = T>) -> std::result::Result<T, (Exit, String)> {
        let limit = self.timeout.unwrap_or(Duration::MAX);
        tokio::select! {
            outcome = tokio::time::timeout(limit, wait) => {
                outcome.map_err(|_| (Exit::TimedOut, format!("timed out after {}", format_duration(limit))))
            }
            _ = tokio::signal::ctrl_c() => Err((Exit::Interrupted, "stopped waiting".to_owned())),
        }
    }
}

/// Asks after `pause`, and again for as long as a controller may take to come back.
pub async fn poll<T>(pause: Duration, get: impl AsyncFn() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        tokio::time::sleep(pause).await;
        match get().await {
            Err(error) if error.exit == Exit::Unreachable && start.elapsed() < RESTART_PATIENCE => {}
            outcome => return outcome,
        }
    }
}
