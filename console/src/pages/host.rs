//! One host, and its GPUs.

use gpucloud_api::v1::gpu::State;
use gpucloud_api::v1::host_service_client::HostServiceClient;
use gpucloud_api::v1::pool_service_client::PoolServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::call;
use gpucloud_common::units::format_mib;
use maud::{Markup, html};

use super::{Page, fleet, health};
use crate::visit::Visit;
use crate::{Result, cells, parts};

pub fn link(visit: &Visit, name: &str) -> Markup {
    html! { a href=(visit.link(&format!("/hosts/{name}"))) { (name) } }
}

pub fn gpu_button(visit: &Visit, gpu: &Gpu) -> Markup {
    let target = format!("{}/{}", gpu.host, gpu.id);
    match gpu.state() {
        State::Quarantined | State::Reclaimed => visit.button("release-gpu", &target, "Release"),
        _ => visit.risky_button("quarantine-gpu", &target, "Quarantine", &format!("Keep new VMs off {}?", gpu.address)),
    }
}

pub fn readings(gpu: &Gpu) -> String {
    let health = gpu.health.clone().unwrap_or_default();
    let parts = [
        health.utilization_percent.map(|it| format!("{it}%")),
        health.temperature_c.map(|it| format!("{it} °C")),
        health.power_watts.map(|it| format!("{it} W")),
        health.link_width.map(|it| format!("x{it}")),
        health.corrected_errors.filter(|it| *it > 0).map(|it| format!("{it} corrected errors")),
    ];
    Vec::from_iter(parts.into_iter().flatten().chain(health.xids.iter().map(|it| format!("Xid {it}")))).join(" · ")
}

pub async fn page(visit: &Visit<'_>, name: &str) -> Result<Page> {
    let host = call!(visit.client, HostServiceClient.get_host, GetHostRequest { host: name.to_owned() }).await?;
    let pool = call!(visit.client, PoolServiceClient.get_pool, GetPoolRequest { pool: host.pool.clone() }).await;
    let manages =
        visit.is_operator() || (visit.is_admin() && pool.is_ok_and(|pool| pool.provider == visit.status.tenant));
    let (capacity, free) = (host.capacity.unwrap_or_default(), host.free.unwrap_or_default());
    let used = |part: fn(Sizes) -> u32, show| {
        parts::gauge(part(capacity).saturating_sub(part(free)), Some(part(capacity)), show)
    };
    let row = |gpu: &Gpu| {
        let (model, node) =
            (html! { (gpu.model) (parts::kind(gpu.kind())) }, gpu.numa_node.map(parts::count).unwrap_or_default());
        let holder = html! { (fleet::holder(gpu)) (parts::tag(gpu.spot, "spot")) };
        let button = html! { @if manages { (gpu_button(visit, gpu)) } };
        cells![
            html! { code { (gpu.address) } },
            model,
            node,
            parts::state(gpu.state().as_str_name(), &gpu.reason),
            holder,
            readings(gpu),
            button
        ]
    };
    let body = html! {
        div { @for warning in &host.warnings { p.warning { (parts::sentence(warning)) } } }
        (parts::facts(
            ["State", "Pool", "vCPUs", "Memory", "Power", "Runs VMs with", "Address", "Labels", "Version"],
            cells![
                parts::badge(host.state().as_str_name()),
                host.pool,
                used(|it| it.vcpus, parts::count),
                used(|it| it.memory_mib, format_mib),
                health::draw(&host),
                format!("{} {}", host.vmm, host.accel),
                host.address,
                host.labels.join(", "),
                host.version,
            ],
        ))
        h2 { "GPUs" }
        (parts::table(
            ["Address", "Model", "NUMA node", "State", "Holder", "Readings", ""],
            host.gpus.iter().map(row),
            parts::prose("It offers no GPU. `gpucloudd doctor` on it tells which cards `--gpus` can take."),
        ))
        @if !host.findings.is_empty() { h2 { "Doctor's findings" } (health::findings(visit, std::slice::from_ref(&host))) }
    };
    let actions = html! {
        @if manages && host.cordoned { (visit.button("uncordon-host", &host.id, "Uncordon")) }
        @else if manages { (visit.risky_button("cordon-host", &host.id, "Cordon", &format!("Keep new VMs off {}?", host.name))) }
    };
    Ok(Page::new(&host.name, body).with(actions))
}
