//! What needs an operator's attention, and power against its budgets.

use gpucloud_api::v1::circuit_service_client::CircuitServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::list;
use gpucloud_common::units::parse_duration;
use maud::{Markup, html};

use super::host::{gpu_button, link, readings};
use super::{Page, fleet};
use crate::visit::Visit;
use crate::{Result, cells, parts};

pub fn findings(visit: &Visit, hosts: &[Host]) -> Markup {
    let all = hosts.iter().flat_map(|host| host.findings.iter().map(move |it| (host, it)));
    let row = |(host, it): (&Host, &host::Finding)| {
        cells![
            link(visit, &host.name),
            it.gpu,
            parts::badge(if it.is_problem { "PROBLEM" } else { "WARNING" }),
            parts::prose(&it.message),
            parts::prose(&it.fix)
        ]
    };
    parts::table(
        ["Host", "GPU", "Kind", "Finding", "Fix"],
        all.map(row),
        "Doctor has nothing to say. It looks at a host's real cards when its daemon starts.",
    )
}

fn controllers(all: &[Controller]) -> Markup {
    let row = |it: &Controller| {
        let state = match it {
            Controller { leader: true, .. } => "LEADER",
            Controller { reachable: false, .. } => "UNREACHABLE",
            Controller { voter: false, .. } => "CATCHING_UP",
            _ => "FOLLOWER",
        };
        cells![it.name, parts::badge(state), it.address, it.version]
    };
    parts::table(["Name", "State", "Address", "Version"], all.iter().map(row), "")
}

pub async fn page(visit: &Visit<'_>) -> Result<Page> {
    let hosts = fleet::hosts(visit).await?;
    let least_s = visit
        .request
        .query
        .given("idle")
        .map(parse_duration)
        .transpose()?
        .map_or(fleet::IDLE_S, |it| it.as_secs() as u32);
    let gpus = || hosts.iter().flat_map(|host| &host.gpus);
    let mut idle = Vec::from_iter(gpus().filter(|gpu| gpu.idle_s >= Some(least_s)));
    idle.sort_by_key(|gpu| std::cmp::Reverse(gpu.idle_s));
    let is_ailing =
        |gpu: &&Gpu| gpu.state() == gpu::State::Quarantined || gpu.health.iter().any(|it| !it.xids.is_empty());
    let is_troubled =
        |host: &&Host| host.state() != host::State::Ready || !host.warnings.is_empty() || !host.orphans.is_empty();
    let model = |gpu: &Gpu| html! { (gpu.model) (parts::kind(gpu.kind())) };
    let idle_row = |it: &&Gpu| {
        cells![link(visit, &it.host), it.address, model(it), fleet::holder(it), parts::duration(it.idle_s())]
    };
    let ailing_row = |it: &Gpu| {
        cells![
            link(visit, &it.host),
            it.address,
            model(it),
            parts::state(it.state().as_str_name(), &it.reason),
            readings(it),
            gpu_button(visit, it)
        ]
    };
    let host_row = |it: &Host| {
        let orphans = (!it.orphans.is_empty()).then(|| format!("orphans: {}", it.orphans.len()));
        let notes = Vec::from_iter(it.warnings.iter().cloned().chain(orphans)).join("; ");
        cells![link(visit, &it.name), parts::badge(it.state().as_str_name()), it.active_vms, notes]
    };
    let body = html! {
        h2 { "Allocated, but idle" }
        (parts::table(
            ["Host", "GPU", "Model", "Holder", "Idle for"],
            idle.iter().map(idle_row),
            format!("No guest has left a GPU unused for {}. A tenant's --idle-timeout stops VMs that do.", parts::duration(least_s)),
        ))
        h2 { "Quarantined or faulty GPUs" }
        (parts::table(["Host", "GPU", "Model", "State", "Readings", ""], gpus().filter(is_ailing).map(ailing_row), "There is none."))
        h2 { "Hosts that need a look" }
        (parts::table(["Host", "State", "Running VMs", "Notes"], hosts.iter().filter(is_troubled).map(host_row), "All hosts are ready."))
        h2 { "Doctor's findings" }
        (findings(visit, &hosts))
        h2 { "Controllers" }
        (controllers(&visit.status.controllers))
    };
    Ok(Page::new("Health", body))
}

fn watts(watts: u32) -> String {
    if watts < 10_000 { format!("{watts} W") } else { format!("{:.1} kW", f64::from(watts) / 1000.0) }
}

fn limit(host: &Host) -> Option<u32> {
    host.power.as_ref()?.limit_watts.filter(|watts| *watts > 0)
}

pub fn draw(host: &Host) -> Markup {
    parts::gauge(host.power_watts, limit(host), watts)
}

pub async fn power(visit: &Visit<'_>) -> Result<Page> {
    let circuits = list!(visit.client, CircuitServiceClient.list_circuits, ListCircuitsRequest, circuits).await?;
    let mut hosts = fleet::hosts(visit).await?;
    hosts.sort_by_key(|host| std::cmp::Reverse((limit(host).is_some(), host.power_watts)));
    let circuit =
        |it: &Circuit| cells![it.name, parts::gauge(it.power_watts, Some(it.limit_watts), watts), it.hosts.len()];
    let host = |it: &Host| {
        cells![link(visit, &it.name), draw(it), it.power.as_ref().map_or("", PowerSettings::circuit), it.active_vms]
    };
    let total = hosts.iter().fold(0, |sum: u32, host| sum.saturating_add(host.power_watts));
    let advice = parts::advice(
        "There is no circuit. To keep several hosts under one breaker's limit:",
        "gcloudctl circuit set garage --limit 1440W",
    );
    let body = html! {
        div.figures { (parts::figure("The fleet", watts(total), "at most, by ratings and not by a meter")) }
        h2 { "Circuits" }
        (parts::table(["Name", "Could draw", "Hosts"], circuits.iter().map(circuit), advice))
        h2 { "Hosts" }
        (parts::table(["Name", "Could draw", "Circuit", "Running VMs"], hosts.iter().map(host), "There is no host yet."))
    };
    Ok(Page::new("Power", body))
}
