//! The Overview page: the tenant's headline numbers, its first VMs, and the latest events.

use gpucloud_api::v1::billing_service_client::BillingServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::call;
use maud::html;

use super::{Page, activity, usage, vms};
use crate::context::PageContext;
use crate::{Result, widgets};

const MAX_VMS: usize = 10;
const MAX_EVENTS: u32 = 6;

pub async fn page(context: &PageContext<'_>) -> Result<Page> {
    let status = &context.status;
    let mut tenant_vms = vms::list_all(context).await?;
    let credit = call!(context.client, BillingServiceClient.get_credit, GetCreditRequest {}).await?;
    let events = activity::list_events(&context.client, MAX_EVENTS, "").await?.events;
    let gpus_in_use: usize = tenant_vms.iter().map(|vm| vm.gpus.len()).sum();
    let queued = tenant_vms.iter().filter(|vm| vm.state() == vm::State::Queued).count();
    let free_gpus_note = format!("of {}, on {}", status.gpus, widgets::plural(status.hosts, "host"));
    // The user's own VMs come first, and stopped VMs come after the others.
    tenant_vms
        .sort_by_key(|vm| (vm.owner != status.user, matches!(vm.state(), vm::State::Stopped | vm::State::Suspended)));
    let body = html! {
        @if status.hosts == 0 {
            div.empty {
                (widgets::advice(
                    "This cloud has no host yet. To add one, an operator first creates a join token:",
                    "gcloudctl join-token create --role host",
                ))
            }
        }
        div.figures {
            (widgets::figure("Free GPUs", status.free_gpus, free_gpus_note))
            (widgets::figure("GPUs in use", gpus_in_use, format!("in the tenant {}", status.tenant)))
            (widgets::figure("Running VMs", status.running_vms, format!("of {}, with {queued} queued", status.vms)))
            (usage::credit_figure(context, &credit))
        }
        h2 { "VMs" }
        (vms::table(context, &tenant_vms[..tenant_vms.len().min(MAX_VMS)]))
        @if tenant_vms.len() > MAX_VMS {
            p.note { a href=(context.link("/vms")) { "All " (tenant_vms.len()) " VMs" } }
        }
        h2 { "Latest activity" }
        (activity::table(&events))
    };
    Ok(Page::new("Overview", body).with_actions(vms::launch_link(context)))
}
