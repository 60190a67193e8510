//! The audit trail: a tenant's, or the whole cloud's.

use gpucloud_api::v1::event_service_client::EventServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{Client, call};
use maud::{Markup, html};

use super::Page;
use crate::visit::Visit;
use crate::{Result, cells, parts};

const PAGE_SIZE: u32 = 50;
const NOTHING: &str = "Nothing has happened yet. All that anybody changes is noted here.";

pub async fn fetch(client: &Client, size: u32, token: &str) -> Result<ListEventsResponse> {
    let page = Some(gpucloud_api::v1::Page { size, token: token.to_owned() });
    call!(client, EventServiceClient.list_events, ListEventsRequest { page }).await
}

fn actor(event: &Event) -> &str {
    if event.user.is_empty() { "the cloud" } else { &event.user }
}

pub fn table(events: &[Event]) -> Markup {
    let row =
        |it: &Event| cells![parts::relative(it.time), actor(it), html! { code { (it.action) } }, it.object, it.detail];
    parts::table(["When", "Who", "Action", "Object", "Detail"], events.iter().map(row), NOTHING)
}

pub async fn page(visit: &Visit<'_>, is_whole_cloud: bool) -> Result<Page> {
    let client = if is_whole_cloud { visit.client.clone().in_tenant(None)? } else { visit.client.clone() };
    let ListEventsResponse { events, next_page_token } =
        fetch(&client, PAGE_SIZE, visit.request.query.get("before")).await?;
    let row = |it: &Event| {
        let (when, who) =
            (html! { time { (parts::moment(it.time)) } }, html! { span title=(it.token_id) { (actor(it)) } });
        cells![when, it.tenant, who, html! { code { (it.action) } }, it.object, it.detail]
    };
    let body = html! {
        (parts::table(["When", "Tenant", "Who", "Action", "Object", "Detail"], events.iter().map(row), NOTHING))
        @if !next_page_token.is_empty() { p { a href=(visit.link_with(&visit.request.path, &[("before", &next_page_token)])) { "Older" } } }
    };
    Ok(Page::new(if is_whole_cloud { "Audit trail" } else { "Activity" }, body))
}
