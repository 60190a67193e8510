//! The Storage page: the tenant's volumes and shares, with forms to create and attach them.

use gpucloud_api::v1::share_service_client::ShareServiceClient;
use gpucloud_api::v1::volume_service_client::VolumeServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::list;
use gpucloud_common::units::format_mib;
use maud::{Markup, html};

use super::{Page, vms};
use crate::context::PageContext;
use crate::{Result, cells, widgets};

fn delete_button(context: &PageContext, action: &str, id: &str, name: &str) -> Markup {
    context.confirm_button(action, id, "Delete", &format!("Delete {name} and all of its files?"))
}

fn name_and_size_fields(example: &str) -> Markup {
    html! { (widgets::text_input("Name", "name", example, true)) (widgets::text_input("Size", "size", "100G", true)) }
}

fn volume_row(context: &PageContext, volume: &Volume) -> [Markup; 8] {
    let button = if !context.may_change(&volume.owner) {
        html! {}
    } else if volume.vm.is_empty() {
        delete_button(context, "delete-volume", &volume.id, &volume.name)
    } else {
        let question = format!("Detach the volume {} from the VM {}?", volume.name, volume.vm);
        context.confirm_button("detach-volume", &volume.id, "Detach", &question)
    };
    let state = widgets::state_badge(volume.state().as_str_name(), &[&*volume.reason, &volume.error].concat());
    let vm = html! { (vms::link(context, &volume.vm)) (widgets::small_note(&volume.path)) };
    let size = format_mib(volume.size_mib);
    cells![volume.name, state, size, vm, volume.host, volume.snapshots.len(), volume.owner, button]
}

fn volumes_section(context: &PageContext, volumes: &[Volume]) -> Markup {
    let attachable: Vec<_> =
        volumes.iter().filter(|volume| volume.vm.is_empty() && context.may_change(&volume.owner)).collect();
    html! {
        (widgets::table(
            ["Name", "State", "Size", "VM", "Host", "Snapshots", "Owner", ""],
            volumes.iter().map(|volume| volume_row(context, volume)),
            "There is no volume. A volume is an extra disk that outlives VMs. A member can create one below.",
        ))
        @if context.is_member() {
            (context.form("create-volume", "Create a volume", name_and_size_fields("checkpoints")))
        }
        @if !attachable.is_empty() {
            (context.form("attach-volume", "Attach", html! {
                label { "Volume" select name="target" {
                    @for volume in attachable { option id={ "free-" (volume.id) } { (volume.name) } }
                } }
                (widgets::text_input("To the VM", "vm", "train", true))
                (widgets::text_input("Mount point", "path", "/mnt/NAME", false))
            }))
        }
    }
}

fn share_row(context: &PageContext, share: &Share) -> [Markup; 7] {
    let name = html! {
        (share.name)
        (widgets::tag(share.granted, "granted"))
        (widgets::tag(share.read_only, "read-only"))
        (widgets::tag(!share.read_only && share.writers() == share::Writers::Tenant, "all members write"))
    };
    let state = widgets::state_badge(share.state().as_str_name(), &[&*share.reason, &share.error].concat());
    let size = if share.size_mib > 0 { format_mib(share.size_mib) } else { String::new() };
    let vms = html! { @for vm in &share.vms { (vms::link(context, vm)) " " } };
    let location = [&*share.host, &share.filesystem].concat();
    let may_delete = share.vms.is_empty() && !share.granted && context.may_change(&share.owner);
    let button = html! { @if may_delete { (delete_button(context, "delete-share", &share.id, &share.name)) } };
    cells![name, state, size, vms, location, share.owner, button]
}

fn shares_section(context: &PageContext, shares: &[Share]) -> Markup {
    html! {
        (widgets::table(
            ["Name", "State", "Size", "VMs", "Stored on", "Owner", ""],
            shares.iter().map(|share| share_row(context, share)),
            "There is no share. A share is a directory that many VMs can mount at once. A member can create one below.",
        ))
        @if context.is_member() { (context.form("create-share", "Create a share", name_and_size_fields("datasets"))) }
    }
}

pub async fn page(context: &PageContext<'_>) -> Result<Page> {
    let volumes = list!(context.client, VolumeServiceClient.list_volumes, ListVolumesRequest, volumes).await?;
    let shares = list!(context.client, ShareServiceClient.list_shares, ListSharesRequest, shares).await?;
    let body = html! {
        section { h2 { "Volumes" } (volumes_section(context, &volumes)) }
        section { h2 { "Shares" } (shares_section(context, &shares)) }
    };
    Ok(Page::new("Storage", body))
}
