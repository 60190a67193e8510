use gpucloud_api::timestamp;
use gpucloud_api::v1::webhook::Topic;
use gpucloud_api::v1::webhook_service_server::WebhookService;
use gpucloud_api::v1::*;
use gpucloud_common::ids::{self, WebhookId};
use gpucloud_state::store::command::Action;
use gpucloud_state::{State, store};
use tonic::{Request, Response, Status};

use super::Api;
use super::call::{Call, Reply, paginate};
use crate::webhook::{self, Message, Url};

#[tonic::async_trait]
impl WebhookService for Api {
    async fn create_webhook(&self, request: Request<CreateWebhookRequest>) -> Reply<Webhook> {
        let call = self.call(request)?;
        let CreateWebhookRequest { name, url, topics, whole_cloud } = &call.message;
        ids::check_name("webhook", name)?;
        if *whole_cloud && !call.caller.is_operator() {
            return Err(Status::permission_denied("only an operator can give --whole-cloud"));
        }
        let all = Topic::ALL.map(i32::from);
        if topics.iter().any(|topic| !all.contains(topic)) {
            return Err(Status::invalid_argument(format!("the topics are {}", Topic::names(Topic::ALL))));
        }
        let new = store::Webhook {
            id: WebhookId::from_entropy(self.core.ambient.entropy()).to_string(),
            name: name.clone(),
            tenant_id: call.tenant().to_owned(),
            origin: Url::parse(url)?.origin(),
            sealed_url: call.seal(url.as_bytes())?,
            topics: all.into_iter().filter(|topic| topics.is_empty() || topics.contains(topic)).collect(),
            whole_cloud: *whole_cloud,
            ..store::Webhook::default()
        };
        let id = call.commit(|_| Ok(Action::CreateWebhook(new))).await?;
        call.reply(|state| {
            let made = call.own_webhook(state, &id)?;
            Ok(Webhook { secret: webhook::secret(&self.core, made), ..view(made) })
        })
    }

    async fn list_webhooks(&self, request: Request<ListWebhooksRequest>) -> Reply<ListWebhooksResponse> {
        let call = self.call(request)?;
        call.reply(|state| {
            let from = |first: &str| state.audit.webhooks.in_scope(call.tenant(), first).map(view);
            let (webhooks, next_page_token) = paginate(&call.message.page, from, |webhook| webhook.name.clone());
            Ok(ListWebhooksResponse { webhooks, next_page_token })
        })
    }

    async fn test_webhook(&self, request: Request<TestWebhookRequest>) -> Reply<TestWebhookResponse> {
        let call = self.call(request)?;
        let (found, tenant) = self
            .core
            .read(|state| (call.own_webhook(state, &call.message.webhook).cloned(), state.tenant_name(call.tenant())));
        let (found, time) = (found?, Some(timestamp(self.core.ambient.now_ms())));
        let (object, object_id) = (found.name.clone(), found.id.clone());
        let event = &Event { time, tenant, action: "webhook.test".into(), object, object_id, ..Event::default() };
        let message = Message { id: format!("msg_{}", hex::encode(self.core.ambient.entropy())), kind: "test", event };
        let sent = webhook::send(&call.leader, &found, &message, 0).await;
        sent.map_err(|failure| {
            Status::failed_precondition(format!("nothing arrived at {}: {}", found.origin, failure.cause))
        })?;
        Ok(Response::new(TestWebhookResponse {}))
    }

    async fn delete_webhook(&self, request: Request<DeleteWebhookRequest>) -> Reply<DeleteWebhookResponse> {
        let call = self.call(request)?;
        let id =
            call.commit(|state| Ok(Action::DeleteWebhook(call.own_webhook(state, &call.message.webhook)?.id.clone())));
        Ok(Response::new(DeleteWebhookResponse { id: id.await? }))
    }
}

impl<T> Call<T> {
    fn own_webhook<'a>(&self, state: &'a State, name: &str) -> Result<&'a store::Webhook, Status> {
        match state.audit.webhooks.find(self.tenant(), name)? {
            found if found.whole_cloud && !self.caller.is_operator() => {
                Err(Status::permission_denied("it is an operator's"))
            }
            found => Ok(found),
        }
    }
}

fn view(webhook: &store::Webhook) -> Webhook {
    Webhook {
        id: webhook.id.clone(),
        name: webhook.name.clone(),
        origin: webhook.origin.clone(),
        topics: webhook.topics.clone(),
        whole_cloud: webhook.whole_cloud,
        secret: String::new(),
        create_time: Some(timestamp(webhook.create_time_ms)),
        delivery_time: gpucloud_api::timestamp_if_set(webhook.delivery_time_ms),
        error: webhook.error.clone(),
    }
}
