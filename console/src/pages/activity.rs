//! The Activity page, with a tenant's audit trail, and the operator's Audit trail page, with the whole cloud's.

use gpucloud_api::v1::event_service_client::EventServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{Client, call};
use maud::{Markup, html};

use super::Page;
use crate::context::PageContext;
use crate::{Result, cells, widgets};

const PAGE_SIZE: u32 = 50;
const NO_EVENTS: &str = "Nothing has happened yet. Every change that anyone makes is listed here.";

pub async fn list_events(client: &Client, size: u32, token: &str) -> Result<ListEventsResponse> {
    let page = Some(gpucloud_api::v1::Page { size, token: token.to_owned() });
    call!(client, EventServiceClient.list_events, ListEventsRequest { page }).await
}

fn actor_name(event: &Event) -> &str {
    if event.user.is_empty() { "the cloud" } else { &event.user }
}

/// Renders the short table of events for the overview.
pub fn table(events: &[Event]) -> Markup {
    let row = |event: &Event| {
        cells![
            widgets::relative_time(event.time),
            actor_name(event),
            html! { code { (event.action) } },
            event.object,
            event.detail
        ]
    };
    widgets::table(["When", "Who", "Action", "Object", "Detail"], events.iter().map(row), NO_EVENTS)
}

pub async fn page(context: &PageContext<'_>, is_whole_cloud: bool) -> Result<Page> {
    let client = if is_whole_cloud { context.client.clone().in_tenant(None)? } else { context.client.clone() };
    let ListEventsResponse { events, next_page_token } =
        list_events(&client, PAGE_SIZE, context.request.query.get("before")).await?;
    let row = |event: &Event| {
        let when = html! { time { (widgets::format_time(event.time)) } };
        let who = html! { span title=(event.token_id) { (actor_name(event)) } };
        cells![when, event.tenant, who, html! { code { (event.action) } }, event.object, event.detail]
    };
    let body = html! {
        (widgets::table(["When", "Tenant", "Who", "Action", "Object", "Detail"], events.iter().map(row), NO_EVENTS))
        @if !next_page_token.is_empty() {
            p { a href=(context.link_with_query(&context.request.path, &[("before", &next_page_token)])) { "Older" } }
        }
    };
    Ok(Page::new(if is_whole_cloud { "Audit trail" } else { "Activity" }, body))
}
