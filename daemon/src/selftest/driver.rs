//! Loads the cards' real driver, runs a kernel on each card, and times each step of passing a unit to the next tenant.

use std::time::Instant;

use anyhow::{Result, ensure};
use gpucloud_api::v1::{Gpu, vm};
use gpucloud_common::guest::DEFAULT_IMAGE;

use super::cloud::Cloud;
use super::guest::{Guest, Kind};
use super::{Outcome, Report, suspend};

/// The agent's own program checks the cards, and measures how fast they scrub themselves.
const PROGRAM: &str = "/run/gpucloud/scrub $(test -e /dev/kfd && echo hip || echo cuda)";

/// The steps of a handover. Each step ends with the daemon's last log message that begins with the given word.
const STEPS: [(&str, &str); 7] = [
    ("exited", "the VMM exits"),
    ("scrubbing", "reset"),
    ("zeroed", "firmware and scrub through the BAR"),
    ("starting", "firmware and scrub VM's disk"),
    ("ending", "scrub VM"),
    ("clean", "last checks"),
    ("running", "the next guest boots"),
];

/// Checks the driver on every unit, and suspends and resumes the first unit's VM. Returns that VM.
pub async fn check_drivers(cloud: &Cloud, units: &[Vec<Gpu>], report: &mut Report) -> Result<Guest> {
    let mut guests = Vec::new();
    for (index, unit) in units.iter().enumerate() {
        guests.push(Guest::create(cloud, &format!("driver-{index}"), unit, Kind::WithDriver).await?);
    }
    for guest in &mut guests {
        check_driver(guest, report).await;
    }
    suspend::check(&mut guests[0], report).await;
    for guest in guests.iter_mut().skip(1) {
        stop_unless_ended(guest).await?;
    }

    Ok(guests.swap_remove(0))
}

/// Hands a unit from the VM with its driver to a spot VM without a driver, and returns that spot VM.
pub async fn time_handover(cloud: &mut Cloud, mut last: Guest, unit: &[Gpu], report: &mut Report) -> Result<Guest> {
    let is_handover = last.vm.state() == vm::State::Running;
    cloud.take_messages();
    let started = Instant::now();
    stop_unless_ended(&mut last).await?;
    let mut next = Guest::create(cloud, "first-0", unit, Kind::PlainSpot).await?;
    next.wait_for_state(vm::State::Running).await?;
    next.run_script("true").await?;
    let cards = next.addresses();
    if is_handover {
        let steps = describe_steps(started, &cloud.take_messages(), Instant::now());
        report.record("handover", Outcome::Passed, format!("{cards}: {steps}"));
    } else {
        report.record("handover", Outcome::Skipped, format!("{cards}: the VM with their driver did not come up"));
    }
    Ok(next)
}

async fn check_driver(guest: &mut Guest, report: &mut Report) {
    let cards = guest.addresses();
    let came_up = guest.wait_for_state(vm::State::Running).await;
    if came_up.is_ok() && guest.vm.image == DEFAULT_IMAGE {
        return report.record("driver", Outcome::Skipped, format!("{cards}: no image has their driver"));
    }
    let result = async {
        came_up?;
        let checked = guest.run_script(&format!("{PROGRAM} check")).await?;
        let passed = checked.lines().filter(|line| line.ends_with(" ok")).count();
        ensure!(passed == guest.vm.gpus.len(), "{cards}: a kernel ran on only {passed} of them: {checked}");
        let speeds = guest.run_script(&format!("{PROGRAM} bench")).await?.replace('\n', "; ");
        Ok(format!("{cards}: a kernel ran on each, with the image {}. In the guest: {speeds}", guest.vm.image))
    };
    report.record_result("driver", result.await);
}

/// A VM whose image could not be built has ended already.
async fn stop_unless_ended(guest: &mut Guest) -> Result<()> {
    if matches!(guest.vm.state(), vm::State::Failed | vm::State::Stopped) { Ok(()) } else { guest.stop(true).await }
}

fn describe_steps(started: Instant, messages: &[(String, Instant)], ended: Instant) -> String {
    let end_of = |word: &str| messages.iter().rfind(|(found, _)| found == word).map(|(_, time)| *time);
    let ends = STEPS.iter().filter_map(|(word, step)| Some((*step, end_of(word)?))).chain([("SSH", ended)]);
    let mut previous = started;
    let mut steps = Vec::new();
    for (step, end) in ends {
        steps.push(format!("{step} {:.1} s", (end - previous).as_secs_f64()));
        previous = previous.max(end);
    }
    format!("{:.1} s from the stop to the next tenant's SSH: {}", (ended - started).as_secs_f64(), steps.join(", "))
}
