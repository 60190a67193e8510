//! `gcloudctl queue`, which lists the VMs that are waiting for capacity or quota.

use clap::Subcommand;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::{ListQueueRequest, QueueEntry};
use gpucloud_client::list;

use crate::error::Result;
use crate::output::{self, Fields, Show};
use crate::session::Session;

#[derive(Subcommand)]
pub enum Command {
    /// List the waiting VMs in order; `vm update --priority` reorders them, and `vm stop` removes a VM from the queue
    #[command(visible_alias = "ls")]
    List,
}

pub async fn run(Command::List: Command, Session { client, output, .. }: &Session) -> Result {
    output.print_list(
        &list!(client, VmServiceClient.list_queue, ListQueueRequest, entries).await?,
        "Nothing waits in the queue.",
    )
}

impl Show for QueueEntry {
    fn row(&self) -> Fields {
        let more = if self.vms.len() > 1 { format!(" and {} more", self.vms.len() - 1) } else { String::new() };
        let waits_for = match &self.start_estimate {
            Some(estimate) if estimate.time.is_none() => {
                format!("{}. No estimate: {}", self.waiting_for, estimate.why_none)
            }
            _ => self.waiting_for.clone(),
        };
        let gpu_request = self.gpu_request.clone().unwrap_or_default();
        vec![
            ("Position", self.position.to_string()),
            ("Name", format!("{}{more}", self.name)),
            ("Tenant", self.tenant.clone()),
            ("Owner", self.owner.clone()),
            ("GPUs", format!("{gpu_request}{}", if self.spot { ", spot" } else { "" })),
            ("Priority", self.priority.to_string()),
            ("Waited", output::format_age(self.queue_time)),
            ("Starts by", output::format_time(self.start_estimate.as_ref().and_then(|estimate| estimate.time))),
            ("Waits for", waits_for),
        ]
    }
}
