use clap::Subcommand;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::{ListQueueRequest, QueueEntry};
use gpucloud_client::list;

use crate::error::Result;
use crate::output::{self, Fields, Show};
use crate::session::Session;

#[derive(Subcommand)]
pub enum Command {
    /// List the VMs that wait, in their order; `vm update --priority` changes that, and `vm stop` takes one out
    #[command(visible_alias = "ls")]
    List,
}

pub async fn run(Command::List: Command, Session { client, output, .. }: &Session) -> Result {
    output.list(
        &list!(client, VmServiceClient.list_queue, ListQueueRequest, entries).await?,
        "Nothing waits in the queue.",
    )
}

impl Show for QueueEntry {
    fn row(&self) -> Fields {
        let more = if self.vms.len() > 1 { format!(" and {} more", self.vms.len() - 1) } else { String::new() };
        vec![
            ("Position", self.position.to_string()),
            ("Name", format!("{}{more}", self.name)),
            ("Tenant", self.tenant.clone()),
            ("Owner", self.owner.clone()),
            (
                "GPUs",
                format!("{}{}", self.gpu_request.clone().unwrap_or_default(), if self.spot { ", spot" } else { "" }),
            ),
            ("Priority", self.priority.to_string()),
            ("Waited", output::age(self.queue_time)),
            ("Waits for", self.waiting_for.clone()),
        ]
    }
}
