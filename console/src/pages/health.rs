//! Two pages for operators: Health, with whatever needs attention, and Power, with power draw against its budgets.

use gpucloud_api::v1::circuit_service_client::CircuitServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::list;
use gpucloud_common::units::parse_duration;
use maud::{Markup, html};

use super::host::{format_readings, gpu_button, link};
use super::{Page, fleet};
use crate::context::PageContext;
use crate::{Result, cells, widgets};

/// Renders what `gpucloudd doctor` found on the hosts.
pub fn findings_table(context: &PageContext, hosts: &[Host]) -> Markup {
    let all = hosts.iter().flat_map(|host| host.findings.iter().map(move |finding| (host, finding)));
    let row = |(host, finding): (&Host, &host::Finding)| {
        cells![
            link(context, &host.name),
            finding.gpu,
            widgets::badge(if finding.is_problem { "PROBLEM" } else { "WARNING" }),
            widgets::prose(&finding.message),
            widgets::prose(&finding.fix)
        ]
    };
    widgets::table(
        ["Host", "GPU", "Kind", "Finding", "Fix"],
        all.map(row),
        "No problem was found. A host's real GPUs are checked each time its daemon starts.",
    )
}

fn controllers_table(controllers: &[Controller]) -> Markup {
    let row = |controller: &Controller| {
        let state = match controller {
            Controller { leader: true, .. } => "LEADER",
            Controller { reachable: false, .. } => "UNREACHABLE",
            Controller { voter: false, .. } => "CATCHING_UP",
            _ => "FOLLOWER",
        };
        cells![controller.name, widgets::badge(state), controller.address, controller.version]
    };
    widgets::table(["Name", "State", "Address", "Version"], controllers.iter().map(row), "")
}

fn model_cell(gpu: &Gpu) -> Markup {
    html! { (gpu.model) (widgets::gpu_kind_tag(gpu.kind())) }
}

fn idle_gpus_table(context: &PageContext, hosts: &[Host], min_idle_s: u32) -> Markup {
    let gpus = hosts.iter().flat_map(|host| &host.gpus);
    let mut idle: Vec<_> = gpus.filter(|gpu| gpu.idle_s >= Some(min_idle_s)).collect();
    idle.sort_by_key(|gpu| std::cmp::Reverse(gpu.idle_s));
    let row = |gpu: &Gpu| {
        cells![
            link(context, &gpu.host),
            gpu.address,
            model_cell(gpu),
            fleet::holder_name(gpu),
            widgets::format_duration_s(gpu.idle_s())
        ]
    };
    let if_empty = format!(
        "No VM has left a GPU unused for {}. To stop such VMs automatically, set the tenant's --idle-timeout.",
        widgets::format_duration_s(min_idle_s)
    );
    widgets::table(["Host", "GPU", "Model", "Holder", "Idle for"], idle.into_iter().map(row), if_empty)
}

fn faulty_gpus_table(context: &PageContext, hosts: &[Host]) -> Markup {
    let is_faulty =
        |gpu: &&Gpu| gpu.state() == gpu::State::Quarantined || gpu.health.iter().any(|health| !health.xids.is_empty());
    let row = |gpu: &Gpu| {
        let state = widgets::state_badge(gpu.state().as_str_name(), &gpu.reason);
        cells![
            link(context, &gpu.host),
            gpu.address,
            model_cell(gpu),
            state,
            format_readings(gpu),
            gpu_button(context, gpu)
        ]
    };
    let rows = hosts.iter().flat_map(|host| &host.gpus).filter(is_faulty).map(row);
    widgets::table(["Host", "GPU", "Model", "State", "Readings", ""], rows, "No GPU is quarantined or faulty.")
}

fn unhealthy_hosts_table(context: &PageContext, hosts: &[Host]) -> Markup {
    let is_unhealthy =
        |host: &&Host| host.state() != host::State::Ready || !host.warnings.is_empty() || !host.orphans.is_empty();
    let row = |host: &Host| {
        let mut notes = host.warnings.clone();
        if !host.orphans.is_empty() {
            notes.push(format!("orphans: {}", host.orphans.len()));
        }
        cells![link(context, &host.name), widgets::badge(host.state().as_str_name()), host.active_vms, notes.join("; ")]
    };
    let rows = hosts.iter().filter(is_unhealthy).map(row);
    widgets::table(["Host", "State", "Running VMs", "Notes"], rows, "All hosts are ready.")
}

pub async fn page(context: &PageContext<'_>) -> Result<Page> {
    let hosts = fleet::list_hosts(context).await?;
    let min_idle_s = match context.request.query.non_empty("idle") {
        Some(text) => parse_duration(text)?.as_secs() as u32,
        None => fleet::IDLE_S,
    };
    let body = html! {
        h2 { "Allocated, but idle" }
        (idle_gpus_table(context, &hosts, min_idle_s))
        h2 { "Quarantined or faulty GPUs" }
        (faulty_gpus_table(context, &hosts))
        h2 { "Hosts that need attention" }
        (unhealthy_hosts_table(context, &hosts))
        h2 { "Doctor's findings" }
        (findings_table(context, &hosts))
        h2 { "Controllers" }
        (controllers_table(&context.status.controllers))
    };
    Ok(Page::new("Health", body))
}

fn format_watts(watts: u32) -> String {
    if watts < 10_000 { format!("{watts} W") } else { format!("{:.1} kW", f64::from(watts) / 1000.0) }
}

fn power_limit(host: &Host) -> Option<u32> {
    host.power.as_ref()?.limit_watts.filter(|watts| *watts > 0)
}

pub fn power_gauge(host: &Host) -> Markup {
    widgets::gauge(host.power_watts, power_limit(host), format_watts)
}

pub async fn power_page(context: &PageContext<'_>) -> Result<Page> {
    let circuits = list!(context.client, CircuitServiceClient.list_circuits, ListCircuitsRequest, circuits).await?;
    let mut hosts = fleet::list_hosts(context).await?;
    hosts.sort_by_key(|host| std::cmp::Reverse((power_limit(host).is_some(), host.power_watts)));
    let circuit_row = |circuit: &Circuit| {
        let gauge = widgets::gauge(circuit.power_watts, Some(circuit.limit_watts), format_watts);
        cells![circuit.name, gauge, circuit.hosts.len()]
    };
    let host_row = |host: &Host| {
        let circuit = host.power.as_ref().map_or("", PowerSettings::circuit);
        cells![link(context, &host.name), power_gauge(host), circuit, host.active_vms]
    };
    let total = hosts.iter().fold(0, |sum: u32, host| sum.saturating_add(host.power_watts));
    let advice = widgets::advice(
        "There is no circuit. To keep several hosts under one breaker's limit, run:",
        "gcloudctl circuit set garage --limit 1440W",
    );
    let body = html! {
        div.figures {
            (widgets::figure("The fleet", format_watts(total), "at most; estimated from ratings, not measured"))
        }
        h2 { "Circuits" }
        (widgets::table(["Name", "Could draw", "Hosts"], circuits.iter().map(circuit_row), advice))
        h2 { "Hosts" }
        (widgets::table(
            ["Name", "Could draw", "Circuit", "Running VMs"],
            hosts.iter().map(host_row),
            "There is no host yet.",
        ))
    };
    Ok(Page::new("Power", body))
}
