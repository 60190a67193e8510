//! Suspends and resumes a VM in which a CUDA process keeps memory on the real cards.

use std::time::Instant;

use anyhow::{Result, ensure};
use gpucloud_api::v1::vm;
use gpucloud_common::guest::DEFAULT_IMAGE;
use gpucloud_common::units::format_mib;

use super::guest::Guest;
use super::{Outcome, Report};

/// The agent's probe marks memory on each card, prints a line, and checks that memory once its input has ended.
const START_PROBE: &str = r#"
cd /run
systemd-run -q --unit probe --working-directory /run bash -c \
    'until [ -e resumed ]; do sleep 1; done | /run/gpucloud/scrub cuda probe >probe.out 2>&1; echo $? >probe.end'
until [ -s probe.out ] || [ -s probe.end ]; do sleep 1; done"#;
const END_PROBE: &str = "cd /run; touch resumed; until [ -s probe.end ]; do sleep 1; done; cat probe.end probe.out";

pub async fn check(guest: &mut Guest, report: &mut Report) {
    let cards = guest.addresses();
    if guest.vm.state() != vm::State::Running || guest.vm.image == DEFAULT_IMAGE {
        return report.record("suspend", Outcome::Skipped, format!("{cards}: no VM with their driver runs"));
    }
    match guest.suspend_obstacle().await {
        Ok(obstacle) if !obstacle.is_empty() => {
            report.record("suspend", Outcome::Skipped, format!("{cards}: {obstacle}"))
        }
        _ => report.record_result("suspend", suspend_and_resume(guest).await),
    }
}

async fn suspend_and_resume(guest: &mut Guest) -> Result<String> {
    guest.run_script(START_PROBE).await?;
    let start = Instant::now();
    guest.suspend().await?;
    let suspend_s = start.elapsed().as_secs_f64();
    let saved = format_mib(guest.vm.saved_memory_mib);
    let start = Instant::now();
    guest.start().await?;
    let resume_s = start.elapsed().as_secs_f64();
    let result = guest.run_script(END_PROBE).await?;
    ensure!(result.starts_with("0\n"), "the CUDA process has failed after the resume: {}", result.replace('\n', "; "));
    Ok(format!(
        "{}: a CUDA process kept its GPU memory; suspended in {suspend_s:.1} s into {saved}, resumed in {resume_s:.1} s",
        guest.addresses()
    ))
}
