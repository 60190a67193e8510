//! The VMs page, and the cells and buttons for a VM that other pages share.

use gpucloud_api::v1::vm::State;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::list;
use maud::{Markup, html};

use super::Page;
use crate::context::PageContext;
use crate::{Result, cells, widgets};

pub async fn list_all(context: &PageContext<'_>) -> Result<Vec<Vm>> {
    list!(context.client, VmServiceClient.list_vms, ListVmsRequest, vms).await
}

pub fn launch_link(context: &PageContext) -> Markup {
    html! { @if context.is_member() { a.button.primary href=(context.link("/launch")) { "Launch a VM" } } }
}

pub fn link(context: &PageContext, name: &str) -> Markup {
    html! { @if !name.is_empty() { a href=(context.link(&format!("/vms/{name}"))) { (name) } } }
}

/// Formats a GPU request as "2 × a6000". The text is empty if no GPU is requested.
pub fn format_gpu_request(request: &Option<GpuRequest>) -> String {
    match request {
        Some(request) if request.count > 0 => format!("{} × {}", request.count, request.alternatives()),
        _ => String::new(),
    }
}

/// Renders the GPUs that the VM has, or else the GPUs that it asks for.
pub fn gpus_cell(vm: &Vm) -> Markup {
    html! {
        @match vm.gpus.first() {
            Some(first) => { (vm.gpus.len()) " × " (first.model) (widgets::gpu_kind_tag(first.kind())) },
            None => { (format_gpu_request(&vm.gpu_request)) (widgets::tag(vm.simulated, "simulated")) },
        }
    }
}

pub fn state_cell(vm: &Vm) -> Markup {
    html! {
        (widgets::badge(vm.state().as_str_name()))
        @if let Some(time) = vm.preempt_time { " " (widgets::countdown(time)) }
        (widgets::small_note(&vm.reason))
    }
}

pub fn power_button(context: &PageContext, vm: &Vm) -> Markup {
    match vm.state() {
        _ if !context.may_change(&vm.owner) => html! {},
        State::Suspended => context.button("start-vm", &vm.id, "Resume"),
        State::Stopped | State::Failed => context.button("start-vm", &vm.id, "Start"),
        State::Queued | State::Starting | State::Running => context.confirm_button(
            "stop-vm",
            &vm.id,
            "Stop",
            &format!("Stop {}? It keeps its disk, and gives up its GPUs.", vm.name),
        ),
        _ => html! {},
    }
}

pub fn format_price(context: &PageContext, vm: &Vm) -> String {
    vm.terms.iter().map(|terms| format!("{} an hour", context.format_money_rounded(terms.hourly_micros))).collect()
}

pub fn table(context: &PageContext, vms: &[Vm]) -> Markup {
    let row = |vm: &Vm| {
        let name = html! { (link(context, &vm.name)) (widgets::tag(vm.spot, "spot")) };
        cells![
            name,
            state_cell(vm),
            gpus_cell(vm),
            vm.host,
            vm.owner,
            format_price(context, vm),
            widgets::relative_time(vm.create_time),
            power_button(context, vm)
        ]
    };
    let advice = html! {
        @if context.is_member() {
            p {
                "There is no VM yet. " a href=(context.link("/launch")) { "Launch one" } ", or run this in a terminal:"
            }
            (widgets::copyable_command(&context.cli_command("vm create --gpu any")))
        } @else {
            "There is no VM yet. As a viewer you cannot launch one; an admin can make you a member."
        }
    };
    widgets::table(["Name", "State", "GPUs", "Host", "Owner", "Price", "Created", ""], vms.iter().map(row), advice)
}

pub async fn page(context: &PageContext<'_>) -> Result<Page> {
    Ok(Page::new("VMs", table(context, &list_all(context).await?)).with_actions(launch_link(context)))
}
