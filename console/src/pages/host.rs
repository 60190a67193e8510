//! The page of one host, with its GPUs.

use gpucloud_api::v1::gpu::State;
use gpucloud_api::v1::host_service_client::HostServiceClient;
use gpucloud_api::v1::pool_service_client::PoolServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::call;
use gpucloud_common::units::format_mib;
use maud::{Markup, html};

use super::{Page, fleet, health};
use crate::context::PageContext;
use crate::{Result, cells, widgets};

pub fn link(context: &PageContext, name: &str) -> Markup {
    html! { a href=(context.link(&format!("/hosts/{name}"))) { (name) } }
}

pub fn gpu_button(context: &PageContext, gpu: &Gpu) -> Markup {
    let target = format!("{}/{}", gpu.host, gpu.id);
    match gpu.state() {
        State::Quarantined | State::Reclaimed => context.button("release-gpu", &target, "Release"),
        _ => context.confirm_button(
            "quarantine-gpu",
            &target,
            "Quarantine",
            &format!("Keep new VMs off {}?", gpu.address),
        ),
    }
}

pub fn format_readings(gpu: &Gpu) -> String {
    let health = gpu.health.clone().unwrap_or_default();
    let values = [
        health.utilization_percent.map(|percent| format!("{percent}%")),
        health.temperature_c.map(|celsius| format!("{celsius} °C")),
        health.power_watts.map(|watts| format!("{watts} W")),
        health.link_width.map(|lanes| format!("x{lanes}")),
        health.corrected_errors.filter(|count| *count > 0).map(|count| format!("{count} corrected errors")),
    ];
    let xids = health.xids.iter().map(|xid| format!("Xid {xid}"));
    values.into_iter().flatten().chain(xids).collect::<Vec<_>>().join(" · ")
}

pub async fn page(context: &PageContext<'_>, name: &str) -> Result<Page> {
    let host = call!(context.client, HostServiceClient.get_host, GetHostRequest { host: name.to_owned() }).await?;
    let pool = call!(context.client, PoolServiceClient.get_pool, GetPoolRequest { pool: host.pool.clone() }).await;
    let may_manage =
        context.is_operator() || (context.is_admin() && pool.is_ok_and(|pool| pool.provider == context.status.tenant));
    let capacity = host.capacity.unwrap_or_default();
    let free = host.free.unwrap_or_default();
    let usage_gauge = |part: fn(Sizes) -> u32, show| {
        widgets::gauge(part(capacity).saturating_sub(part(free)), Some(part(capacity)), show)
    };
    let row = |gpu: &Gpu| {
        let model = html! { (gpu.model) (widgets::gpu_kind_tag(gpu.kind())) };
        let node = gpu.numa_node.map(widgets::format_count).unwrap_or_default();
        let holder = html! { (fleet::holder_name(gpu)) (widgets::tag(gpu.spot, "spot")) };
        let button = html! { @if may_manage { (gpu_button(context, gpu)) } };
        cells![
            html! { code { (gpu.address) } },
            model,
            node,
            widgets::state_badge(gpu.state().as_str_name(), &gpu.reason),
            holder,
            format_readings(gpu),
            button
        ]
    };
    let body = html! {
        div { @for warning in &host.warnings { p.warning { (widgets::sentence(warning)) } } }
        (widgets::facts(
            ["State", "Pool", "vCPUs", "Memory", "Power", "Runs VMs with", "Address", "Labels", "Version"],
            cells![
                widgets::badge(host.state().as_str_name()),
                host.pool,
                usage_gauge(|sizes| sizes.vcpus, widgets::format_count),
                usage_gauge(|sizes| sizes.memory_mib, format_mib),
                health::power_gauge(&host),
                format!("{} {}", host.vmm, host.accel),
                host.address,
                host.labels.join(", "),
                host.version,
            ],
        ))
        h2 { "GPUs" }
        (widgets::table(
            ["Address", "Model", "NUMA node", "State", "Holder", "Readings", ""],
            host.gpus.iter().map(row),
            widgets::prose("This host offers no GPU. `gpucloudd doctor` on it shows which cards `--gpus` can take."),
        ))
        @if !host.findings.is_empty() {
            h2 { "Doctor's findings" }
            (health::findings_table(context, std::slice::from_ref(&host)))
        }
    };
    let actions = html! {
        @if may_manage && host.cordoned {
            (context.button("uncordon-host", &host.id, "Uncordon"))
        } @else if may_manage {
            (context.confirm_button("cordon-host", &host.id, "Cordon", &format!("Keep new VMs off {}?", host.name)))
        }
    };
    Ok(Page::new(&host.name, body).with_actions(actions))
}
