//! `EventService`: reads the audit trail, the newest event first. The trail is on disk, in Raft's history.

use gpucloud_api::v1::event_service_server::EventService;
use gpucloud_api::v1::*;
use gpucloud_state::{CLOUD, events_prefix};
use prost::Message;
use tonic::{Request, Response};

use crate::services::Api;
use crate::services::request::{Call, Reply, bad_page_token, page_size, page_token};

/// This position sorts after that of every event.
const END_OF_TRAIL: u8 = 0xff;

#[tonic::async_trait]
impl EventService for Api {
    async fn list_events(&self, request: Request<ListEventsRequest>) -> Reply<ListEventsResponse> {
        let call = Call::new(request)?;
        let scope = if call.caller.sees_whole_cloud() { CLOUD } else { call.tenant_id() };
        let prefix = events_prefix(scope);
        // A page's token is the key of its first event, without the prefix.
        let position = match page_token(&call.message.page) {
            "" => vec![END_OF_TRAIL],
            token => hex::decode(token).map_err(|_| bad_page_token())?,
        };
        let newest_key = [prefix.as_slice(), &position].concat();
        let size = page_size(&call.message.page);
        let history = &call.leader.replica.history;
        let rows = history.backwards(&prefix, &newest_key, size + 1).map_err(|cause| call.leader.unavailable(cause))?;
        let events = rows.iter().take(size).filter_map(|row| Event::decode(&*row.value).ok()).collect();
        let next_page_token = rows.get(size).map(|next| hex::encode(&next.key[prefix.len()..])).unwrap_or_default();
        Ok(Response::new(ListEventsResponse { events, next_page_token }))
    }
}
