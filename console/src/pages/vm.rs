//! The page of one VM: its settings, how to connect to it, and charts of its GPUs' use.

use gpucloud_api::v1::vm::State;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::call;
use gpucloud_common::text::printable;
use gpucloud_common::units::format_mib;
use maud::{Markup, html};

use super::{Page, vms};
use crate::context::PageContext;
use crate::{Result, cells, widgets};

/// A chart is at least this many samples wide.
const MIN_SAMPLES: usize = 30;

/// Returns an SVG path with one shape for each unbroken run of readings. A negative value is a missing reading. The
/// box is one unit wide for each sample, and 100 units high.
fn chart_path(percents: &[i32], width: usize) -> String {
    let points = Vec::from_iter((width - percents.len()..).zip(percents.iter().copied()));
    let shape = |stretch: &[(usize, i32)]| {
        let steps: String = stretch.iter().map(|(x, percent)| format!("V{}H{}", 100 - percent, x + 1)).collect();
        Some(format!("M{} 100{steps}V100", stretch.first()?.0))
    };
    points.split(|(_, percent)| *percent < 0).filter_map(shape).collect()
}

fn chart(trace: &gpu_use::Trace, interval_s: u32) -> Markup {
    let percents = &trace.utilization_percent;
    let health = trace.health.clone().unwrap_or_default();
    let width = percents.len().max(MIN_SAMPLES);
    let known: Vec<i32> = percents.iter().copied().filter(|percent| *percent >= 0).collect();
    let mean = known.iter().sum::<i32>() / known.len().max(1) as i32;
    let span = widgets::format_duration_s(width as u32 * interval_s);
    let readings = [(health.utilization_percent, "%"), (health.temperature_c, " °C"), (health.power_watts, " W")];
    let now = Vec::from_iter(readings.into_iter().filter_map(|(value, unit)| Some(format!("{}{unit}", value?))));
    html! {
        figure.chart {
            figcaption { span { (trace.address) } b { (now.join(" · ")) } }
            svg viewBox={ "0 0 " (width) " 100" } preserveAspectRatio="none" role="img"
                aria-label={ (mean) "% on average" } {
                path.grid d={ "M0 50H" (width) } {}
                path.use d=(chart_path(percents, width)) {}
            }
            div.axis { span { (span) " ago" } span { (mean) "% on average" } span { "now" } }
        }
    }
}

fn connect_section(context: &PageContext, vm: &Vm) -> Markup {
    let published =
        vm.ports.iter().find(|port| port.port == 22 && port.protocol_name() == "tcp" && !vm.host_address.is_empty());
    html! {
        h2 { "Connect" }
        (widgets::copyable_command(&context.cli_command(&format!("vm ssh {}", vm.name))))
        @if let Some(port) = published {
            (widgets::copyable_command(&format!("ssh -p {} {}@{}", port.host_port, vm.ssh_user, vm.host_address)))
        }
        @if vm.simulated {
            p.note { "This VM is simulated, so SSH does not answer." }
        } @else if !matches!(vm.state(), State::Running | State::Preempting) {
            p.note { "You can connect once the VM is running." }
        }
    }
}

fn vm_facts(context: &PageContext, vm: &Vm) -> Markup {
    let list = |items: Vec<String>| items.join(", ");
    let ports = vm.ports.iter().map(|port| format!("{} at {}/{}", port.port, port.host_port, port.protocol_name()));
    let volumes = vm.volumes.iter().map(|mount| format!("{} at {}", mount.volume, mount.path));
    let mounts = volumes.chain(vm.shares.iter().map(|mount| format!("{} at {}", mount.share, mount.path)));
    let sizes = format!("{} vCPUs, {} memory, {} disk", vm.vcpus, format_mib(vm.memory_mib), format_mib(vm.disk_mib));
    let host =
        html! { @if !vm.host.is_empty() { a href=(context.link(&format!("/hosts/{}", vm.host))) { (vm.host) } } };
    widgets::facts(
        [
            "State",
            "GPUs",
            "Kind",
            "Size",
            "Image",
            "Host",
            "Pool",
            "Price",
            "Address",
            "Ports",
            "Storage",
            "Cluster",
            "Job",
            "Owner",
            "Created",
            "Stops",
            "Can suspend",
            "Saved memory",
        ],
        cells![
            vms::state_cell(vm),
            vms::gpus_cell(vm),
            if vm.spot { "spot" } else { "on demand" },
            if vm.vcpus > 0 { sizes.as_str() } else { "" },
            vm.image,
            host,
            vm.pool,
            vms::format_price(context, vm),
            vm.ip_address,
            list(ports.collect()),
            list(mounts.collect()),
            vm.cluster,
            vm.job,
            vm.owner,
            widgets::relative_time(vm.create_time),
            widgets::relative_time(vm.end_time),
            vm.describe_can_suspend(),
            if vm.saved_memory_mib > 0 { format_mib(vm.saved_memory_mib) } else { String::new() },
        ],
    )
}

pub async fn page(context: &PageContext<'_>, name: &str) -> Result<Page> {
    let vm = call!(context.client, VmServiceClient.get_vm, GetVmRequest { vm: name.to_owned(), estimate_start: false })
        .await?;
    let gpu_use = call!(context.client, VmServiceClient.get_gpu_use, GetGpuUseRequest { vm: vm.id.clone() }).await?;
    let has_readings = gpu_use.gpus.iter().flat_map(|trace| &trace.utilization_percent).any(|percent| *percent >= 0);
    let body = html! {
        div {
            @if let Some(time) = vm.preempt_time {
                p.warning { "Save your work: this VM will be shut down within " (widgets::countdown(time)) "." }
            }
            @if !vm.suspend_error.is_empty() {
                p.warning { (widgets::sentence(&format!("it was not suspended: {}", vm.suspend_error))) }
            }
            @for warning in &vm.warnings { p.warning { (widgets::sentence(warning)) } }
        }
        (vm_facts(context, &vm))
        (connect_section(context, &vm))
        @if !gpu_use.gpus.is_empty() {
            h2 { "GPU use" }
            @if has_readings { div.charts { @for trace in &gpu_use.gpus { (chart(trace, gpu_use.interval_s)) } } }
            @else { div.empty { "Charts appear here once the guest's GPU driver gives readings." } }
        }
        @if !vm.console_tail.is_empty() {
            h2 { "The end of the console log" }
            pre.log { (printable(&vm.console_tail)) }
        }
    };
    let actions = html! {
        a.button href=(context.link(&format!("/vms/{}/log", vm.name))) { "Console log" }
        (vms::power_button(context, &vm))
        @if context.may_change(&vm.owner) {
            @if vm.state() == State::Running && vm.suspend_obstacle.is_empty() && vm.job.is_empty() {
                @let question = format!("Suspend {}? It gives up its GPUs, and goes on when you resume it.", vm.name);
                (context.confirm_button("suspend-vm", &vm.id, "Suspend", &question))
            }
            @if vm.saved_memory_mib > 0 && matches!(vm.state(), State::Suspended | State::Failed) {
                @let question = format!("Discard the saved memory of {}? It then boots from its disk.", vm.name);
                (context.confirm_button("discard-vm-memory", &vm.id, "Discard memory", &question))
            }
            @if vm.state() == State::Running {
                (context.confirm_button("reboot-vm", &vm.id, "Reboot", &format!("Reboot {}?", vm.name)))
            }
            (context.confirm_button("delete-vm", &vm.id, "Delete", &format!("Delete {} and its disk?", vm.name)))
        }
    };
    Ok(Page::new(&vm.name, body).with_actions(actions))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_chart_ends_at_the_right_and_leaves_silence_blank() {
        assert_eq!(super::chart_path(&[-1, 100, 25, -1, 0], 10), "M6 100V0H7V75H8V100M9 100V100H10V100");
    }
}
