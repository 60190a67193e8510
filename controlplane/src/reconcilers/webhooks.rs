//! Takes each webhook through the audit trail, and delivers the events that it has subscribed to, in order.
//!
//! A webhook's position is committed after each delivery. A message can therefore arrive twice, such as after a
//! failover. `gpucloud_planner::webhooks` chooses the events and the pauses between attempts.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use gpucloud_api::v1::Event;
use gpucloud_api::v1::webhook::Topic;
use gpucloud_common::hash::sha256;
use gpucloud_common::ids::WebhookId;
use gpucloud_planner::webhooks::{GONE_ERROR, is_disabled, retry_pause, should_attempt_delivery, subscribed_topic};
use gpucloud_state::proto::RecordDelivery;
use gpucloud_state::proto::command::Action;
use gpucloud_state::{CLOUD, Webhook, events_prefix};
use prost::Message as _;
use tokio::time::sleep;

use crate::leader::Leader;
use crate::webhook::{self, Message};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const READ_RETRY_PAUSE: Duration = Duration::from_secs(10);
const EVENTS_PER_READ: usize = 500;

/// Runs one sender for each webhook, so that a slow server delays no other webhook.
pub async fn run(leader: &Leader) {
    let mut changes = leader.replica.subscribe(gpucloud_state::Topic::Webhooks);
    let mut ids_with_sender = BTreeSet::new();
    let mut senders = FuturesUnordered::new();
    loop {
        leader.read(|state| {
            for webhook in state.audit.webhooks.all() {
                if ids_with_sender.insert(webhook.id.clone()) {
                    senders.push(WebhookSender { leader, webhook: webhook.clone() }.run());
                }
            }
        });
        tokio::select! {
            () = changes.changed() => {}
            Some(deleted_id) = senders.next() => {
                ids_with_sender.remove(&deleted_id);
            }
        }
    }
}

struct WebhookSender<'a> {
    leader: &'a Leader,
    /// The position in this copy runs ahead of the stored position, over the events that the webhook does not get.
    webhook: Webhook,
}

impl WebhookSender<'_> {
    /// Returns the webhook's id once the webhook has been deleted.
    async fn run(mut self) -> WebhookId {
        while self.webhook_exists() {
            if is_disabled(&self.webhook) {
                sleep(POLL_INTERVAL).await;
            } else {
                self.deliver_next_events_and_pause().await;
            }
        }
        self.webhook.id
    }

    fn webhook_exists(&self) -> bool {
        self.leader.read(|state| state.audit.webhooks.get(&self.webhook.id).is_some())
    }

    async fn deliver_next_events_and_pause(&mut self) {
        // An event's key is this prefix followed by its position. A zero byte after a key gives the next possible key.
        let prefix = events_prefix(if self.webhook.whole_cloud { CLOUD } else { &self.webhook.tenant_id });
        let first_key = [&prefix[..], &self.webhook.position, &[0]].concat();
        let last_key = [&prefix[..], &[0xff]].concat();
        let rows = match self.leader.replica.history.forwards(&first_key, &last_key, EVENTS_PER_READ) {
            Ok(rows) => rows,
            Err(cause) => {
                tracing::error!(webhook = self.webhook.id.as_str(), "cannot read the audit trail: {cause}");
                self.record_error("the controller cannot read the audit trail; its log says why".to_owned()).await;
                sleep(READ_RETRY_PAUSE).await;
                return;
            }
        };
        for row in &rows {
            let event = Event::decode(&*row.value).unwrap_or_default();
            let position = &row.key[prefix.len()..];
            if let Some(topic) = subscribed_topic(&self.webhook, &event) {
                self.deliver_with_retries(topic, &event, position).await;
            }
            self.webhook.position = position.to_vec();
        }
        if rows.len() == EVENTS_PER_READ {
            tokio::task::yield_now().await;
        } else {
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Returns once the message has arrived or has been given up.
    async fn deliver_with_retries(&mut self, topic: Topic, event: &Event, position: &[u8]) {
        // Every leader derives the same id for a message, so the receiver can recognise a repeat.
        let digest = sha256(&[self.webhook.id.as_bytes(), position].concat());
        let message = Message { id: format!("msg_{}", hex::encode(&digest[..16])), kind: &topic.name(), event };
        for attempt in 0.. {
            if !self.webhook_exists() || !should_attempt_delivery(&self.webhook, event, self.leader.now_ms()) {
                return;
            }
            let Err(failure) = webhook::send(self.leader, &self.webhook, &message, attempt).await else {
                self.record_delivery(position).await;
                return;
            };
            self.record_error(if failure.is_gone { GONE_ERROR.to_owned() } else { failure.cause }).await;
            sleep(retry_pause(attempt, failure.retry_after)).await;
        }
    }

    async fn record_delivery(&mut self, position: &[u8]) {
        self.webhook.error = None;
        self.commit_progress(position.to_vec(), true).await;
    }

    /// An error that only repeats the last one is not committed.
    async fn record_error(&mut self, error: String) {
        if self.webhook.error.as_ref() != Some(&error) {
            self.webhook.error = Some(error);
            self.commit_progress(self.webhook.position.clone(), false).await;
        }
    }

    async fn commit_progress(&self, position: Vec<u8>, has_arrived: bool) {
        let error = self.webhook.error.clone().unwrap_or_default();
        let progress = RecordDelivery { webhook_id: self.webhook.id.to_string(), position, has_arrived, error };
        // If this commit fails, the next leader merely sends the message again.
        self.leader.commit(None, Action::RecordDelivery(progress)).await.ok();
    }
}
