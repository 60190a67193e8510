//! One VM, with how to reach it and charts of its GPUs.

use gpucloud_api::v1::vm::State;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::call;
use gpucloud_common::text::printable;
use gpucloud_common::units::format_mib;
use maud::{Markup, html};

use super::{Page, vms};
use crate::visit::Visit;
use crate::{Result, cells, parts};

/// A chart spans at least so many.
const LEAST_SAMPLES: usize = 30;

/// One shape for each stretch of readings, in a box that is one unit wide for each sample and 100 high.
fn outline(percents: &[i32], width: usize) -> String {
    let points = Vec::from_iter((width - percents.len()..).zip(percents.iter().copied()));
    let shape = |stretch: &[(usize, i32)]| {
        let steps: String = stretch.iter().map(|(x, percent)| format!("V{}H{}", 100 - percent, x + 1)).collect();
        Some(format!("M{} 100{steps}V100", stretch.first()?.0))
    };
    points.split(|(_, percent)| *percent < 0).filter_map(shape).collect()
}

fn chart(trace: &gpu_use::Trace, interval_s: u32) -> Markup {
    let (percents, health) = (&trace.utilization_percent, trace.health.clone().unwrap_or_default());
    let (width, known) = (percents.len().max(LEAST_SAMPLES), Vec::from_iter(percents.iter().filter(|it| **it >= 0)));
    let (mean, span) =
        (known.iter().copied().sum::<i32>() / known.len().max(1) as i32, parts::duration(width as u32 * interval_s));
    let readings = [(health.utilization_percent, "%"), (health.temperature_c, " °C"), (health.power_watts, " W")];
    let now = Vec::from_iter(readings.into_iter().filter_map(|(value, unit)| Some(format!("{}{unit}", value?))));
    html! {
        figure.chart {
            figcaption { span { (trace.address) } b { (now.join(" · ")) } }
            svg viewBox={ "0 0 " (width) " 100" } preserveAspectRatio="none" role="img" aria-label={ (mean) "% on average" } {
                path.grid d={ "M0 50H" (width) } {}
                path.use d=(outline(percents, width)) {}
            }
            div.axis { span { (span) " ago" } span { (mean) "% on average" } span { "now" } }
        }
    }
}

fn connection(visit: &Visit, vm: &Vm) -> Markup {
    let published =
        vm.ports.iter().find(|it| it.port == 22 && it.protocol_name() == "tcp" && !vm.host_address.is_empty());
    html! {
        h2 { "Connect" }
        (parts::command(&visit.command(&format!("vm ssh {}", vm.name))))
        @if let Some(port) = published { (parts::command(&format!("ssh -p {} {}@{}", port.host_port, vm.ssh_user, vm.host_address))) }
        @if vm.simulated { p.note { "It is simulated, so nothing answers." } }
        @else if !matches!(vm.state(), State::Running | State::Preempting) { p.note { "That works once it is running." } }
    }
}

fn details(visit: &Visit, vm: &Vm) -> Markup {
    let list = |items: Vec<String>| items.join(", ");
    let ports = vm.ports.iter().map(|it| format!("{} at {}/{}", it.port, it.host_port, it.protocol_name()));
    let volumes = vm.volumes.iter().map(|it| format!("{} at {}", it.volume, it.path));
    let mounts = volumes.chain(vm.shares.iter().map(|it| format!("{} at {}", it.share, it.path)));
    let sizes = format!("{} vCPUs, {} memory, {} disk", vm.vcpus, format_mib(vm.memory_mib), format_mib(vm.disk_mib));
    let host = html! { @if !vm.host.is_empty() { a href=(visit.link(&format!("/hosts/{}", vm.host))) { (vm.host) } } };
    parts::facts(
        [
            "State", "GPUs", "Kind", "Size", "Image", "Host", "Pool", "Price", "Address", "Ports", "Storage",
            "Cluster", "Job", "Owner", "Created", "Stops",
        ],
        cells![
            vms::state(vm),
            vms::gpus(vm),
            if vm.spot { "spot" } else { "on demand" },
            if vm.vcpus > 0 { sizes.as_str() } else { "" },
            vm.image,
            host,
            vm.pool,
            vms::price(visit, vm),
            vm.ip_address,
            list(ports.collect()),
            list(mounts.collect()),
            vm.cluster,
            vm.job,
            vm.owner,
            parts::relative(vm.create_time),
            parts::relative(vm.end_time),
        ],
    )
}

pub async fn page(visit: &Visit<'_>, name: &str) -> Result<Page> {
    let vm = call!(visit.client, VmServiceClient.get_vm, GetVmRequest { vm: name.to_owned() }).await?;
    let used = call!(visit.client, VmServiceClient.get_gpu_use, GetGpuUseRequest { vm: vm.id.clone() }).await?;
    let has_readings = used.gpus.iter().flat_map(|it| &it.utilization_percent).any(|percent| *percent >= 0);
    let body = html! {
        div {
            @if let Some(time) = vm.preempt_time {
                p.warning { "Save your work: it will be shut down within " (parts::countdown(time)) "." }
            }
            @for warning in &vm.warnings { p.warning { (parts::sentence(warning)) } }
        }
        (details(visit, &vm))
        (connection(visit, &vm))
        @if !used.gpus.is_empty() {
            h2 { "GPU use" }
            @if has_readings { div.charts { @for trace in &used.gpus { (chart(trace, used.interval_s)) } } }
            @else { div.empty { "Charts appear here once the guest's GPU driver gives readings." } }
        }
        @if !vm.console_tail.is_empty() { h2 { "The end of its console log" } pre.log { (printable(&vm.console_tail)) } }
    };
    let actions = html! {
        a.button href=(visit.link(&format!("/vms/{}/log", vm.name))) { "Console log" }
        (vms::power_button(visit, &vm))
        @if visit.may_change(&vm.owner) {
            @if vm.state() == State::Running { (visit.risky_button("reboot-vm", &vm.id, "Reboot", &format!("Reboot {}?", vm.name))) }
            (visit.risky_button("delete-vm", &vm.id, "Delete", &format!("Delete {} and its disk?", vm.name)))
        }
    };
    Ok(Page::new(&vm.name, body).with(actions))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_chart_ends_at_the_right_and_leaves_silence_blank() {
        assert_eq!(super::outline(&[-1, 100, 25, -1, 0], 10), "M6 100V0H7V75H8V100M9 100V100H10V100");
    }
}
