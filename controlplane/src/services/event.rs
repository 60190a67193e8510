use gpucloud_api::v1::event_service_server::EventService;
use gpucloud_api::v1::{Event, ListEventsRequest, ListEventsResponse};
use gpucloud_state::{CLOUD, events_prefix};
use prost::Message;
use tonic::{Request, Response, Status};

use super::Api;
use super::call::{Reply, page_size};

#[tonic::async_trait]
impl EventService for Api {
    async fn list_events(&self, request: Request<ListEventsRequest>) -> Reply<ListEventsResponse> {
        let call = self.call(request)?;
        let sees_all = call.caller.sees_whole_cloud();
        let (prefix, size) =
            (events_prefix(if sees_all { CLOUD } else { call.tenant() }), page_size(&call.message.page));
        let position = match call.message.page.as_ref().map_or("", |page| &page.token) {
            "" => vec![0xff],
            token => {
                hex::decode(token).map_err(|_| Status::invalid_argument("that is not a page token of this list"))?
            }
        };
        let rows = self.core.replica.history.backwards(&prefix, &[&prefix[..], &position].concat(), size + 1);
        let rows = rows.map_err(|cause| self.core.unavailable(cause))?;
        let events = rows.iter().take(size).filter_map(|row| Event::decode(&*row.value).ok()).collect();
        let next_page_token = rows.get(size).map(|next| hex::encode(&next.key[prefix.len()..])).unwrap_or_default();
        Ok(Response::new(ListEventsResponse { events, next_page_token }))
    }
}
