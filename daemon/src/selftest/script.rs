//! The selftest's checks, in order.
//!
//! Each unit of cards goes to a tenant with its driver, and then to two tenants without a driver. Between those two,
//! the first unit changes hands by an eviction, during which the daemon is killed three times. The other units change
//! hands after their VMs have been shut down by the power button.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use gpucloud_api::v1::gpu_service_client::GpuServiceClient;
use gpucloud_api::v1::host_service_client::HostServiceClient;
use gpucloud_api::v1::{Gpu, ListGpusRequest, ListHostsRequest, gpu, vm};
use gpucloud_client::list;
use gpucloud_common::ids;
use gpucloud_hostd::find_virtiofsd;

use super::cloud::Cloud;
use super::guest::{Guest, Kind};
use super::{Outcome, Report, SHARE_FILE, SHARE_NAME, driver};
use crate::settings::Settings;

/// The pattern that a tenant wrote to its cards. It is `None` if the cards did not keep the pattern.
struct WrittenPattern {
    addresses: String,
    pattern: Option<u32>,
}

pub async fn run(cloud: &mut Cloud, settings: &Settings, report: &mut Report) -> Result<()> {
    cloud.spawn()?;
    cloud.await_message("ready").await?;
    let client = cloud.client("default")?;
    let host = list!(client, HostServiceClient.list_hosts, ListHostsRequest, hosts).await?.pop();
    let host = host.context("the cloud has no host")?;
    report.vmm = host.vmm;
    report.vmm_reason = host.vmm_reason;
    report.confinement = host.confinement;

    // The cards need not be scrubbed yet, because the image for a scrub VM may not have been built.
    let units = wait_for_clean_units(cloud, false, report).await?;
    let with_driver = driver::check_drivers(cloud, &units, report).await?;
    // The share comes only now, because a VM that has a share cannot be suspended on every host.
    let has_share = find_virtiofsd().is_ok();
    if has_share {
        cloud.restart_with(&format!("--host-share={SHARE_NAME}={SHARE_NAME}")).await?;
    }
    let mut first = vec![driver::time_handover(cloud, with_driver, &units[0], report).await?];
    for (index, unit) in units.iter().enumerate().skip(1) {
        first.push(Guest::create(cloud, &format!("first-{index}"), unit, Kind::Plain).await?);
    }
    for guest in &mut first {
        guest.wait_for_state(vm::State::Running).await?;
    }
    let all_written = check_isolation(&first, report).await?;
    report.record_result("console", first[0].check_console().await.map(|()| "a shell answers".to_owned()));
    if has_share {
        report.record_result("host share", check_share(&first[0]).await);
    } else {
        report.record("host share", Outcome::Skipped, "virtiofsd is not installed");
    }

    cloud.take_messages();
    let mut second = vec![Guest::create(cloud, "second-0", &units[0], Kind::Plain).await?];
    kill_daemon_in_each_step(cloud, settings.no_scrub != Some(true), report).await?;
    for (index, guest) in first.iter_mut().enumerate().skip(1) {
        report.record_result(
            "outlives the daemon",
            guest.run_script("true").await.map(|_| format!("{} still answers", guest.vm.name)),
        );
        report.record_result("power button", check_power_button(guest).await);
        second.push(Guest::create(cloud, &format!("second-{index}"), &units[index], Kind::Plain).await?);
    }
    for guest in &mut second {
        guest.wait_for_state(vm::State::Running).await?;
        let written = all_written.iter().find(|written| written.addresses == guest.addresses());
        check_memory(guest, written.context("a VM got cards that no earlier one had together")?, report).await?;
    }
    for (index, guest) in second.iter_mut().enumerate() {
        // With a single unit, no VM has had its power button checked yet.
        if index == 0 && first.len() == 1 {
            report.record_result("power button", check_power_button(guest).await);
        } else {
            guest.stop(true).await?;
        }
    }
    wait_for_clean_units(cloud, settings.no_scrub != Some(true), report).await.map(drop)
}

/// Waits until no card is being cleaned. Returns the good units, the largest first.
async fn wait_for_clean_units(cloud: &Cloud, must_be_scrubbed: bool, report: &mut Report) -> Result<Vec<Vec<Gpu>>> {
    let client = cloud.client("default")?;
    let gpus = loop {
        let gpus = list!(client, GpuServiceClient.list_gpus, ListGpusRequest, gpus).await?;
        if gpus.iter().all(|gpu| matches!(gpu.state(), gpu::State::Free | gpu::State::Quarantined)) {
            break gpus;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    };
    let mut units: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for gpu in gpus {
        let card = format!("{} ({})", gpu.address, gpu.model);
        let level = gpu.cleaned().as_str_name().to_lowercase();
        if gpu.state() == gpu::State::Quarantined {
            report.record("clean", Outcome::Failed, format!("{card} is quarantined: {}", gpu.reason));
        } else {
            let reason = if gpu.reason.is_empty() { String::new() } else { format!(", {}", gpu.reason) };
            let falls_short = must_be_scrubbed && gpu.cleaned() < gpu::Cleaned::Scrubbed;
            let outcome = if falls_short { Outcome::Failed } else { Outcome::Passed };
            report.record("clean", outcome, format!("{card} is {level}{reason}"));
            units.entry(gpu.unit.clone()).or_default().push(gpu);
        }
    }
    let mut units: Vec<_> = units.into_values().collect();
    units.sort_by_key(|unit| std::cmp::Reverse(unit.len()));
    ensure!(!units.is_empty(), "no card is left to try");
    Ok(units)
}

/// Checks that each VM sees only its own cards.
///
/// All VMs write before any VM reads again, so two VMs on one card would see each other's pattern.
async fn check_isolation(guests: &[Guest], report: &mut Report) -> Result<Vec<WrittenPattern>> {
    let mut all_written = Vec::new();
    for guest in guests {
        let pattern = u32::from_le_bytes(ids::random()) & 0x7fff_ffff | 1;
        let holds = guest.read_video_memory(Some(pattern)).await?.concat().contains(&pattern);
        all_written
            .push(WrittenPattern { addresses: guest.addresses(), pattern: if holds { Some(pattern) } else { None } });
    }
    for (guest, own) in guests.iter().zip(&all_written) {
        let seen = guest.read_video_memory(None).await?;
        let shows = |written: &WrittenPattern| written.pattern.is_some_and(|pattern| seen.concat().contains(&pattern));
        let verdict = match all_written.iter().find(|written| written.addresses != own.addresses && shows(written)) {
            Some(other) => Err(anyhow!("{} reads what was written to {}", guest.vm.name, other.addresses)),
            None if seen.len() != guest.vm.gpus.len() => {
                Err(anyhow!("{} sees {} GPUs, and should see {}", guest.vm.name, seen.len(), guest.vm.gpus.len()))
            }
            None => Ok(format!(
                "{} sees {} and no other GPU; tenants at once: {}",
                guest.vm.name,
                own.addresses,
                guests.len()
            )),
        };
        report.record_result("own cards only", verdict);
    }
    Ok(all_written)
}

async fn check_share(guest: &Guest) -> Result<String> {
    let path = format!("/mnt/{SHARE_NAME}");
    let script =
        format!("cat {path}/{SHARE_FILE}; mount -o remount,rw {path}; if touch {path}/new; then echo ' and wrote'; fi");
    let seen = guest.run_script(&script).await?;
    ensure!(seen == SHARE_FILE, "the guest read {seen:?}");
    Ok("the guest reads it over virtio-fs, and cannot write to it".to_owned())
}

async fn check_power_button(guest: &mut Guest) -> Result<String> {
    guest.run_script("systemctl is-system-running --wait || true").await?;
    guest.stop(false).await?;
    ensure!(!guest.vm.reason.contains("killed"), "{}: {}", guest.vm.name, guest.vm.reason);
    Ok(format!("{} shut down by itself", guest.vm.name))
}

async fn kill_daemon_in_each_step(cloud: &mut Cloud, scrubs: bool, report: &mut Report) -> Result<()> {
    for (name, step, next) in [
        ("kill in reset", "resetting", if scrubs { "scrubbing" } else { "clean" }),
        ("kill in scrub", "scrubbing", "clean"),
        ("kill in assignment", "assigned", "booting"),
    ] {
        if step == "scrubbing" && !scrubs {
            report.record(name, Outcome::Skipped, "there is no scrub");
            continue;
        }
        cloud.await_message(step).await?;
        if cloud.kill(next).await? {
            report.record(name, Outcome::Skipped, "the step was over before the kill");
        } else {
            report.record(name, Outcome::Passed, "the daemon died in that step; \"memory\" tells how it recovered");
        }
        cloud.spawn()?;
    }
    cloud.await_message("ready").await
}

/// Checks that a new tenant cannot read the pattern of the cards' last tenant.
async fn check_memory(guest: &Guest, written: &WrittenPattern, report: &mut Report) -> Result<()> {
    let seen = guest.read_video_memory(None).await?.concat();
    let cards = &written.addresses;
    let (outcome, detail) = match written.pattern {
        None => (Outcome::Skipped, format!("{cards}: without a driver, its BAR does not hold a pattern")),
        Some(_) if seen.is_empty() => (Outcome::Failed, format!("{cards}: the next tenant does not see it")),
        Some(pattern) if seen.contains(&pattern) => {
            (Outcome::Failed, format!("{cards}: the next tenant reads the last one's pattern"))
        }
        Some(_) => (Outcome::Passed, format!("{cards}: the last tenant's pattern is gone")),
    };
    report.record("memory", outcome, detail);
    Ok(())
}
