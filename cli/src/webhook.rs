use clap::Subcommand;
use gpucloud_api::v1::webhook::Topic;
use gpucloud_api::v1::webhook_service_client::WebhookServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};

use crate::error::Result;
use crate::output::{self, Fields, Show};
use crate::session::Session;

#[derive(Subcommand)]
pub enum Command {
    /// Add one, and print the secret that signs its messages
    Create {
        name: String,
        /// Where to POST to
        #[arg(long)]
        url: String,
        /// Some of preemption, quarantine, host-lost and low-credit [default: all]
        #[arg(long, value_name = "TOPIC", value_delimiter = ',')]
        on: Vec<Topic>,
        /// For an operator: the events of all tenants, and the cloud's own
        #[arg(long)]
        whole_cloud: bool,
    },
    /// List them, with how their last messages fared
    #[command(visible_alias = "ls")]
    List,
    /// Send a message now
    Test { webhook: String },
    /// Remove one
    #[command(visible_alias = "rm")]
    Delete { webhook: String },
}

pub async fn run(command: Command, Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::Create { name, url, on, whole_cloud } => {
            let request =
                CreateWebhookRequest { name, url, topics: on.into_iter().map(Into::into).collect(), whole_cloud };
            let made = call!(client, WebhookServiceClient.create_webhook, request).await?;
            output.json_or(&made, || output::write(format!("{}\n", made.secret).as_bytes()))
        }
        Command::List => {
            let webhooks = list!(client, WebhookServiceClient.list_webhooks, ListWebhooksRequest, webhooks).await?;
            output.list(&webhooks, "There is no webhook. Add one: gcloudctl webhook create NAME --url URL")
        }
        Command::Test { webhook } => {
            let reply = call!(client, WebhookServiceClient.test_webhook, TestWebhookRequest { webhook }).await?;
            output.json_or(&reply, || output::write(b"It has arrived.\n"))
        }
        Command::Delete { webhook } => {
            output.confirm(&format!("delete the webhook {webhook}"))?;
            let deleted = call!(client, WebhookServiceClient.delete_webhook, DeleteWebhookRequest { webhook }).await?;
            output.json_or(&deleted, || Ok(()))
        }
    }
}

impl Show for Webhook {
    fn row(&self) -> Fields {
        vec![
            ("Name", self.name.clone()),
            ("To", self.origin.clone()),
            ("On", Topic::names(self.topics()) + if self.whole_cloud { " (whole cloud)" } else { "" }),
            ("Last arrived", output::time(self.delivery_time)),
            ("Error", self.error.clone()),
        ]
    }
}
