//! The checks, in order. Each unit of cards goes to a tenant with its driver, and then to two tenants without. Between
//! those two, the first unit changes hands by an eviction during which the daemon is killed three times, and the others
//! by the power button.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use gpucloud_api::v1::gpu_service_client::GpuServiceClient;
use gpucloud_api::v1::host_service_client::HostServiceClient;
use gpucloud_api::v1::{Gpu, ListGpusRequest, ListHostsRequest, gpu, vm};
use gpucloud_client::list;
use gpucloud_common::ids;

use super::cloud::Cloud;
use super::guest::{Guest, Kind};
use super::{Outcome, Report, SHARE, driver};
use crate::settings::Settings;

/// What a tenant left on its cards, if they kept it.
struct Trace {
    addresses: String,
    pattern: Option<u32>,
}

pub async fn run(cloud: &mut Cloud, settings: &Settings, report: &mut Report) -> Result<()> {
    cloud.spawn()?;
    cloud.await_message("ready").await?;
    let client = cloud.client("default")?;
    let host = list!(client, HostServiceClient.list_hosts, ListHostsRequest, hosts).await?.pop();
    let host = host.context("the cloud has no host")?;
    (report.vmm, report.vmm_reason, report.confinement) = (host.vmm, host.vmm_reason, host.confinement);

    // The image for a scrub VM may be yet to be built.
    let units = clean_units(cloud, false, report).await?;
    let mut first = vec![driver::try_driver_and_time_handover(cloud, &units, report).await?];
    for (index, unit) in units.iter().enumerate().skip(1) {
        first.push(Guest::create(cloud, &format!("first-{index}"), unit, Kind::Plain).await?);
    }
    for guest in &mut first {
        guest.until(vm::State::Running).await?;
    }
    let traces = check_isolation(&first, report).await?;
    report.judge("console", first[0].try_console().await.map(|()| "a shell answers".to_owned()));
    match settings.host_share {
        Some(_) => report.judge("host share", check_share(&first[0]).await),
        None => report.note("host share", Outcome::Skipped, "virtiofsd is not installed"),
    }

    cloud.take_messages();
    let mut second = vec![Guest::create(cloud, "second-0", &units[0], Kind::Plain).await?];
    crash_three_times(cloud, settings.no_scrub != Some(true), report).await?;
    for (index, guest) in first.iter_mut().enumerate().skip(1) {
        report.judge("outlives the daemon", guest.sh("true").await.map(|_| format!("{} still answers", guest.vm.name)));
        report.judge("power button", check_power_button(guest).await);
        second.push(Guest::create(cloud, &format!("second-{index}"), &units[index], Kind::Plain).await?);
    }
    for guest in &mut second {
        guest.until(vm::State::Running).await?;
        let trace = traces.iter().find(|trace| trace.addresses == guest.addresses());
        check_memory(guest, trace.context("a VM got cards that no earlier one had together")?, report).await?;
    }
    for (index, guest) in second.iter_mut().enumerate() {
        match (index, first.len()) {
            (0, 1) => report.judge("power button", check_power_button(guest).await),
            _ => guest.stop(true).await?,
        }
    }
    clean_units(cloud, settings.no_scrub != Some(true), report).await.map(drop)
}

/// Waits until no card is being cleaned. Returns the good units, the largest first.
async fn clean_units(cloud: &Cloud, must_be_scrubbed: bool, report: &mut Report) -> Result<Vec<Vec<Gpu>>> {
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
        let (card, level) = (format!("{} ({})", gpu.address, gpu.model), gpu.cleaned().as_str_name().to_lowercase());
        if gpu.state() == gpu::State::Quarantined {
            report.note("clean", Outcome::Failed, format!("{card} is quarantined: {}", gpu.reason));
        } else {
            let note = if gpu.reason.is_empty() { String::new() } else { format!(", {}", gpu.reason) };
            let falls_short = must_be_scrubbed && gpu.cleaned() < gpu::Cleaned::Scrubbed;
            let outcome = if falls_short { Outcome::Failed } else { Outcome::Passed };
            report.note("clean", outcome, format!("{card} is {level}{note}"));
            units.entry(gpu.unit.clone()).or_default().push(gpu);
        }
    }
    let mut units: Vec<_> = units.into_values().collect();
    units.sort_by_key(|unit| std::cmp::Reverse(unit.len()));
    ensure!(!units.is_empty(), "no card is left to try");
    Ok(units)
}

/// All write before any reads again, so two VMs on one card would see each other's pattern.
async fn check_isolation(guests: &[Guest], report: &mut Report) -> Result<Vec<Trace>> {
    let mut traces = Vec::new();
    for guest in guests {
        let pattern = u32::from_le_bytes(ids::random()) & 0x7fff_ffff | 1;
        let holds = guest.video_memory(Some(pattern)).await?.concat().contains(&pattern);
        traces.push(Trace { addresses: guest.addresses(), pattern: holds.then_some(pattern) });
    }
    for (guest, own) in guests.iter().zip(&traces) {
        let seen = guest.video_memory(None).await?;
        let shows = |trace: &Trace| trace.pattern.is_some_and(|pattern| seen.concat().contains(&pattern));
        let verdict = match traces.iter().find(|trace| trace.addresses != own.addresses && shows(trace)) {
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
        report.judge("own cards only", verdict);
    }
    Ok(traces)
}

async fn check_share(guest: &Guest) -> Result<String> {
    let (place, file) = (format!("/mnt/{}", SHARE.0), SHARE.1);
    let script =
        format!("cat {place}/{file}; mount -o remount,rw {place}; if touch {place}/new; then echo ' and wrote'; fi");
    let seen = guest.sh(&script).await?;
    ensure!(seen == file, "the guest read {seen:?}");
    Ok("the guest reads it over virtio-fs, and cannot write to it".to_owned())
}

async fn check_power_button(guest: &mut Guest) -> Result<String> {
    guest.sh("systemctl is-system-running --wait || true").await?;
    guest.stop(false).await?;
    ensure!(!guest.vm.reason.contains("killed"), "{}: {}", guest.vm.name, guest.vm.reason);
    Ok(format!("{} shut down by itself", guest.vm.name))
}

async fn crash_three_times(cloud: &mut Cloud, scrubs: bool, report: &mut Report) -> Result<()> {
    for (name, step, next) in [
        ("kill in reset", "resetting", if scrubs { "scrubbing" } else { "clean" }),
        ("kill in scrub", "scrubbing", "clean"),
        ("kill in assignment", "assigned", "booting"),
    ] {
        if step == "scrubbing" && !scrubs {
            report.note(name, Outcome::Skipped, "there is no scrub");
            continue;
        }
        cloud.await_message(step).await?;
        match cloud.kill(next).await? {
            true => report.note(name, Outcome::Skipped, "the step was over before the kill"),
            false => {
                report.note(name, Outcome::Passed, "the daemon died in that step; \"memory\" tells how it recovered")
            }
        }
        cloud.spawn()?;
    }
    cloud.await_message("ready").await
}

async fn check_memory(guest: &Guest, trace: &Trace, report: &mut Report) -> Result<()> {
    let (seen, cards) = (guest.video_memory(None).await?.concat(), &trace.addresses);
    let (outcome, detail) = match trace.pattern {
        None => (Outcome::Skipped, format!("{cards}: without a driver, its BAR does not hold a pattern")),
        Some(_) if seen.is_empty() => (Outcome::Failed, format!("{cards}: the next tenant does not see it")),
        Some(pattern) if seen.contains(&pattern) => {
            (Outcome::Failed, format!("{cards}: the next tenant reads the last one's pattern"))
        }
        Some(_) => (Outcome::Passed, format!("{cards}: the last tenant's pattern is gone")),
    };
    report.note("memory", outcome, detail);
    Ok(())
}
