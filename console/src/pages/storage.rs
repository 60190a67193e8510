use gpucloud_api::v1::share_service_client::ShareServiceClient;
use gpucloud_api::v1::volume_service_client::VolumeServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::list;
use gpucloud_common::units::format_mib;
use maud::{Markup, html};

use super::{Page, vms};
use crate::visit::Visit;
use crate::{Result, cells, parts};

fn delete(visit: &Visit, action: &str, id: &str, name: &str) -> Markup {
    visit.risky_button(action, id, "Delete", &format!("Delete {name} and all of its files?"))
}

fn volumes(visit: &Visit, all: &[Volume]) -> Markup {
    let row = |it: &Volume| {
        let button = match it.vm.is_empty() {
            _ if !visit.may_change(&it.owner) => html! {},
            true => delete(visit, "delete-volume", &it.id, &it.name),
            false => {
                visit.risky_button("detach-volume", &it.id, "Detach", &format!("Take {} out of {}?", it.name, it.vm))
            }
        };
        let (state, used) = (
            parts::state(it.state().as_str_name(), &[&*it.reason, &it.error].concat()),
            html! { (vms::link(visit, &it.vm)) (parts::aside(&it.path)) },
        );
        cells![it.name, state, format_mib(it.size_mib), used, it.host, it.snapshots.len(), it.owner, button]
    };
    let free = Vec::from_iter(all.iter().filter(|it| it.vm.is_empty() && visit.may_change(&it.owner)));
    html! {
        (parts::table(
            ["Name", "State", "Size", "VM", "Host", "Snapshots", "Owner", ""],
            all.iter().map(row),
            "There is no volume. A volume is a disk that outlives VMs; a member creates one below.",
        ))
        @if visit.is_member() { (visit.form("create-volume", "Create a volume", name_and_size("checkpoints"))) }
        @if !free.is_empty() {
            (visit.form("attach-volume", "Attach", html! {
                label { "Volume" select name="target" { @for volume in free { option id={ "free-" (volume.id) } { (volume.name) } } } }
                (parts::input("To the VM", "vm", "train", true))
                (parts::input("At", "path", "/mnt/NAME", false))
            }))
        }
    }
}

fn name_and_size(example: &str) -> Markup {
    html! { (parts::input("Name", "name", example, true)) (parts::input("Size", "size", "100G", true)) }
}

fn shares(visit: &Visit, all: &[Share]) -> Markup {
    let row = |it: &Share| {
        let name = html! { (it.name) (parts::tag(it.granted, "granted")) (parts::tag(it.read_only, "read-only")) (parts::tag(!it.read_only && it.writers() == share::Writers::Tenant, "all members write")) };
        let size = if it.size_mib > 0 { format_mib(it.size_mib) } else { String::new() };
        let users = html! { @for vm in &it.vms { (vms::link(visit, vm)) " " } };
        let button = html! { @if it.vms.is_empty() && !it.granted && visit.may_change(&it.owner) { (delete(visit, "delete-share", &it.id, &it.name)) } };
        let state = parts::state(it.state().as_str_name(), &[&*it.reason, &it.error].concat());
        cells![name, state, size, users, [&*it.host, &it.filesystem].concat(), it.owner, button]
    };
    html! {
        (parts::table(
            ["Name", "State", "Size", "VMs", "On", "Owner", ""],
            all.iter().map(row),
            "There is no share. A share is one copy of a dataset that many VMs mount; a member creates one below.",
        ))
        @if visit.is_member() { (visit.form("create-share", "Create a share", name_and_size("datasets"))) }
    }
}

pub async fn page(visit: &Visit<'_>) -> Result<Page> {
    let disks = list!(visit.client, VolumeServiceClient.list_volumes, ListVolumesRequest, volumes).await?;
    let files = list!(visit.client, ShareServiceClient.list_shares, ListSharesRequest, shares).await?;
    Ok(Page::new(
        "Storage",
        html! { section { h2 { "Volumes" } (volumes(visit, &disks)) } section { h2 { "Shares" } (shares(visit, &files)) } },
    ))
}
