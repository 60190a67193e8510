use gpucloud_api::v1::vm::State;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::list;
use maud::{Markup, html};

use super::Page;
use crate::visit::Visit;
use crate::{Result, cells, parts};

pub async fn all(visit: &Visit<'_>) -> Result<Vec<Vm>> {
    list!(visit.client, VmServiceClient.list_vms, ListVmsRequest, vms).await
}

pub fn launch_link(visit: &Visit) -> Markup {
    html! { @if visit.is_member() { a.button.primary href=(visit.link("/launch")) { "Launch a VM" } } }
}

pub fn link(visit: &Visit, name: &str) -> Markup {
    html! { @if !name.is_empty() { a href=(visit.link(&format!("/vms/{name}"))) { (name) } } }
}

pub fn wish(request: &Option<GpuRequest>) -> String {
    request.iter().filter(|it| it.count > 0).map(|it| format!("{} × {}", it.count, it.alternatives())).collect()
}

/// Those that it holds, or else those that it asks for.
pub fn gpus(vm: &Vm) -> Markup {
    html! {
        @match vm.gpus.first() {
            Some(first) => { (vm.gpus.len()) " × " (first.model) (parts::kind(first.kind())) },
            None => { (wish(&vm.gpu_request)) (parts::tag(vm.simulated, "simulated")) },
        }
    }
}

pub fn state(vm: &Vm) -> Markup {
    html! {
        (parts::badge(vm.state().as_str_name()))
        @if let Some(time) = vm.preempt_time { " " (parts::countdown(time)) }
        (parts::aside(&vm.reason))
    }
}

pub fn power_button(visit: &Visit, vm: &Vm) -> Markup {
    match vm.state() {
        _ if !visit.may_change(&vm.owner) => html! {},
        State::Stopped | State::Failed => visit.button("start-vm", &vm.id, "Start"),
        State::Queued | State::Starting | State::Running => visit.risky_button(
            "stop-vm",
            &vm.id,
            "Stop",
            &format!("Stop {}? It keeps its disk, and gives up its GPUs.", vm.name),
        ),
        _ => html! {},
    }
}

pub fn price(visit: &Visit, vm: &Vm) -> String {
    vm.terms.iter().map(|terms| format!("{} an hour", visit.rounded(terms.hourly_micros))).collect()
}

pub fn table(visit: &Visit, vms: &[Vm]) -> Markup {
    let row = |vm: &Vm| {
        let name = html! { (link(visit, &vm.name)) (parts::tag(vm.spot, "spot")) };
        cells![
            name,
            state(vm),
            gpus(vm),
            vm.host,
            vm.owner,
            price(visit, vm),
            parts::relative(vm.create_time),
            power_button(visit, vm)
        ]
    };
    let advice = html! {
        @if visit.is_member() { p { "There is no VM yet. " a href=(visit.link("/launch")) { "Launch one" } ", or in a terminal:" } (parts::command(&visit.command("vm create --gpu any"))) }
        @else { "There is no VM yet. As a viewer you cannot launch one; an admin can make you a member." }
    };
    parts::table(["Name", "State", "GPUs", "Host", "Owner", "Price", "Created", ""], vms.iter().map(row), advice)
}

pub async fn page(visit: &Visit<'_>) -> Result<Page> {
    Ok(Page::new("VMs", table(visit, &all(visit).await?)).with(launch_link(visit)))
}
