//! The card worker: a child process that does everything that changes a card.
//!
//! The kernel can block such a call for ever, and an access to a mapped BAR can fault. Each request therefore runs in a
//! process of its own, with a deadline.

mod access;
mod bind;
mod inspect;
mod nvidia;
mod reset;
mod scrub;
pub mod vfio;

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::access::is_kernel_locked_down;
pub use self::bind::Binding;
pub use self::inspect::{Inspection, InspectionResult};
pub use self::reset::Devices;
pub use self::scrub::{BarScrub, BarScrubbed};
use crate::helpers;

/// A function reset alone may take 65 s to give up.
const DEADLINE: Duration = Duration::from_secs(150);
/// Reads through a BAR are not cached, and can be as slow as 20 MiB/s.
const SCRUB_TIME_PER_GIB: Duration = Duration::from_secs(60);

/// What the worker is to do. It gets the request as JSON in its argument, and prints the result as JSON.
#[derive(Debug, Serialize, Deserialize)]
enum WorkerRequest {
    Bind(Vec<Binding>),
    Return(Vec<Binding>),
    Reset(Devices),
    AwaitClosingReset(Devices),
    Inspection(Inspection),
}

pub async fn bind(bindings: Vec<Binding>) -> Result<()> {
    WorkerRequest::Bind(bindings).run(DEADLINE).await
}

pub async fn give_back(bindings: Vec<Binding>) -> Result<()> {
    WorkerRequest::Return(bindings).run(DEADLINE).await
}

/// Resets a unit. Returns whether bus resets work for the whole unit.
pub async fn reset(devices: Devices) -> Result<bool> {
    WorkerRequest::Reset(devices).run(DEADLINE).await.context("the reset failed")
}

/// Waits for the reset that VFIO performs when a VMM closes the unit.
pub async fn wait_for_closing_reset(devices: Devices) -> Result<()> {
    WorkerRequest::AwaitClosingReset(devices).run(DEADLINE).await.context("the reset failed")
}

pub async fn inspect(inspection: Inspection) -> Result<InspectionResult> {
    let vram_gib = inspection.scrub.as_ref().map_or(0, |scrub| scrub.vram_mib.div_ceil(1024));
    WorkerRequest::Inspection(inspection).run(DEADLINE + SCRUB_TIME_PER_GIB * vram_gib).await
}

impl WorkerRequest {
    async fn run<Answer: DeserializeOwned>(self, deadline: Duration) -> Result<Answer> {
        let mut command = tokio::process::Command::from(helpers::command(helpers::CARD_WORKER));
        command.arg(serde_json::to_string(&self)?).stdin(Stdio::null()).kill_on_drop(true);
        let Ok(output) = tokio::time::timeout(deadline, command.output()).await else {
            bail!("the kernel did not finish within {} s; `dmesg` may say why", deadline.as_secs());
        };
        let output = output.context("cannot start the card's worker")?;
        let answer: Result<_, String> = serde_json::from_slice(&output.stdout).map_err(|_| {
            anyhow!(
                "the card's worker ended with {}. {}",
                output.status,
                String::from_utf8_lossy(&output.stderr).trim()
            )
        })?;
        answer.map_err(anyhow::Error::msg)
    }

    fn perform(self) -> Result<Value> {
        Ok(match self {
            Self::Bind(bindings) => json!(bind::bind(&bindings)?),
            Self::Return(bindings) => json!(bind::give_back(&bindings)?),
            Self::Reset(devices) => json!(devices.reset()?),
            Self::AwaitClosingReset(devices) => json!(devices.wait_for_closing_reset()?),
            Self::Inspection(inspection) => json!(inspection.perform()?),
        })
    }
}

/// The worker's entry point.
pub fn main(request: &str) -> Result<()> {
    // The worker dies with the daemon, since the next daemon starts this step again.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let answer = serde_json::from_str::<WorkerRequest>(request)?.perform().map_err(|error| format!("{error:#}"));
    Ok(serde_json::to_writer(std::io::stdout(), &answer)?)
}

/// Returns a device's address, given its directory in sysfs.
fn name_of(device: &Path) -> String {
    device.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
