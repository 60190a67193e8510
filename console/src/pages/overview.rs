use gpucloud_api::v1::billing_service_client::BillingServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::call;
use maud::html;

use super::{Page, activity, usage, vms};
use crate::visit::Visit;
use crate::{Result, parts};

const VMS: usize = 10;
const EVENTS: u32 = 6;

pub async fn page(visit: &Visit<'_>) -> Result<Page> {
    let (status, mut all) = (&visit.status, vms::all(visit).await?);
    let credit = call!(visit.client, BillingServiceClient.get_credit, GetCreditRequest {}).await?;
    let events = activity::fetch(&visit.client, EVENTS, "").await?.events;
    let (held, queued) = (
        all.iter().map(|vm| vm.gpus.len()).sum::<usize>(),
        all.iter().filter(|vm| vm.state() == vm::State::Queued).count(),
    );
    all.sort_by_key(|vm| (vm.owner != status.user, vm.state() == vm::State::Stopped));
    let body = html! {
        @if status.hosts == 0 {
            div.empty { (parts::advice("This cloud has no host yet. An operator adds one with a token from:", "gcloudctl join-token create --role host")) }
        }
        div.figures {
            (parts::figure("Free GPUs", status.free_gpus, format!("of {}, on {}", status.gpus, parts::plural(status.hosts, "host"))))
            (parts::figure("GPUs in use", held, format!("in the tenant {}", status.tenant)))
            (parts::figure("Running VMs", status.running_vms, format!("of {}, with {queued} queued", status.vms)))
            (usage::credit_figure(visit, &credit))
        }
        h2 { "VMs" }
        (vms::table(visit, &all[..all.len().min(VMS)]))
        @if all.len() > VMS { p.note { a href=(visit.link("/vms")) { "All " (all.len()) " VMs" } } }
        h2 { "Latest activity" }
        (activity::table(&events))
    };
    Ok(Page::new("Overview", body).with(vms::launch_link(visit)))
}
