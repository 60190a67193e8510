//! Takes each webhook through the audit trail, in order. A message may arrive twice, as after a failover.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use gpucloud_api::unix_ms;
use gpucloud_api::v1::Event;
use gpucloud_api::v1::webhook::Topic;
use gpucloud_common::hash::sha256;
use gpucloud_common::ids::WebhookId;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::{NoteDelivery, Webhook};
use gpucloud_state::{CLOUD, Object, events_prefix};
use prost::Message as _;
use tokio::time::sleep;

use crate::leader::Leader;
use crate::webhook::{self, Message};

const POLL: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// A message that has not arrived by this age is dropped.
const GIVE_UP_MS: i64 = 24 * 3_600_000;
/// However long a server asks to be left alone, it is tried this often.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// A webhook with this error gets no more messages, from later leaders either.
const GONE: &str = "it answered 410 Gone, so it gets no more messages; delete the webhook, and create it again";
const READ_RETRY_PAUSE: Duration = Duration::from_secs(10);
const PAGE_ROWS: usize = 500;

fn topic_of(event: &Event) -> Option<Topic> {
    match event.action.as_str() {
        "vm.notice" | "vm.interrupt" => Some(Topic::Preemption),
        "host.gpu-quarantined" | "vm.gpu-quarantined" => Some(Topic::Quarantine),
        "host.unreachable" | "vm.unreachable" => Some(Topic::HostLost),
        "tenant.run-low" | "tenant.run-out" => Some(Topic::LowCredit),
        action if action.ends_with(".deletion-due") => Some(Topic::Deletion),
        _ => None,
    }
}

pub async fn run(leader: &Leader) {
    let (mut changes, mut begun, mut followers) =
        (leader.replica.subscribe(gpucloud_state::Topic::Webhooks), BTreeSet::new(), FuturesUnordered::new());
    loop {
        let new =
            leader.read(|state| Vec::from_iter(state.audit.webhooks.all().filter(|it| begun.insert(it.id())).cloned()));
        followers.extend(new.into_iter().map(|webhook| Follower { leader, webhook }.run()));
        tokio::select! {
            () = changes.changed() => {}
            Some(ended) = followers.next() => drop(begun.take(&ended)),
        }
    }
}

struct Follower<'a> {
    leader: &'a Leader,
    /// Its position runs ahead of the stored one, over events that are not its concern.
    webhook: Webhook,
}

impl Follower<'_> {
    fn exists(&self) -> bool {
        self.leader.read(|state| state.audit.webhooks.get(&self.webhook.id()).is_some())
    }

    async fn run(mut self) -> WebhookId {
        let prefix = events_prefix(if self.webhook.whole_cloud { CLOUD } else { &self.webhook.tenant_id });
        while self.exists() {
            if self.webhook.error == GONE {
                sleep(POLL).await;
                continue;
            }
            let (first, last) = ([&prefix[..], &self.webhook.position, &[0]].concat(), [&prefix[..], &[0xff]].concat());
            let rows = match self.leader.replica.history.forwards(&first, &last, PAGE_ROWS) {
                Ok(rows) => rows,
                Err(cause) => {
                    tracing::error!(webhook = self.webhook.id, "cannot read the audit trail: {cause}");
                    self.note_error("the controller cannot read the audit trail; its log says why".to_owned()).await;
                    sleep(READ_RETRY_PAUSE).await;
                    continue;
                }
            };
            for row in &rows {
                let (event, position) = (Event::decode(&*row.value).unwrap_or_default(), &row.key[prefix.len()..]);
                if let Some(topic) = topic_of(&event).filter(|topic| self.webhook.topics().any(|own| own == *topic)) {
                    self.deliver(topic, &event, position).await;
                }
                self.webhook.position = position.to_vec();
            }
            if rows.len() == PAGE_ROWS { tokio::task::yield_now().await } else { sleep(POLL).await }
        }
        self.webhook.id()
    }

    async fn deliver(&mut self, topic: Topic, event: &Event, position: &[u8]) {
        let id = format!("msg_{}", hex::encode(&sha256(&[self.webhook.id.as_bytes(), position].concat())[..16]));
        let (message, mut pause) = (Message { id, kind: &topic.name(), event }, POLL);
        for attempt in 0.. {
            let is_too_old = self.leader.ambient.now_ms() - event.time.map_or(0, unix_ms) > GIVE_UP_MS;
            if !self.exists() || self.webhook.error == GONE || is_too_old {
                return;
            }
            let Err(failure) = webhook::send(self.leader, &self.webhook, &message, attempt).await else {
                return self.note(position.to_vec(), true, String::new()).await;
            };
            self.note_error(if failure.is_gone { GONE.to_owned() } else { failure.cause }).await;
            sleep(pause.max(failure.retry_after.unwrap_or_default().min(LONGEST_RETRY_AFTER))).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    async fn note_error(&mut self, error: String) {
        if error != self.webhook.error {
            self.note(self.webhook.position.clone(), false, error).await;
        }
    }

    async fn note(&mut self, position: Vec<u8>, has_arrived: bool, error: String) {
        self.webhook.error.clone_from(&error);
        let note = NoteDelivery { webhook_id: self.webhook.id.clone(), position, has_arrived, error };
        // Without it, the next leader sends the message again.
        self.leader.commit(None, Action::NoteDelivery(note)).await.ok();
    }
}
