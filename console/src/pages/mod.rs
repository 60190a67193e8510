//! Routes a path to its page. Each page is a function that calls the API and returns a [`Page`], which `layout.rs`
//! wraps.

mod access;
mod activity;
mod clusters;
mod fleet;
mod health;
mod host;
mod jobs;
pub mod launch;
mod logs;
mod overview;
mod provider;
mod storage;
mod usage;
mod vm;
mod vms;

use maud::Markup;
use tonic::Status;

use crate::Result;
use crate::context::PageContext;

pub struct Page {
    pub title: String,
    /// The buttons and links beside the title.
    pub actions: Markup,
    pub body: Markup,
    /// How often the script refreshes the page, or `None` for never.
    pub refresh_ms: Option<u32>,
}

impl Page {
    pub fn new(title: &str, body: Markup) -> Self {
        Self { title: title.to_owned(), actions: Markup::default(), body, refresh_ms: Some(2000) }
    }

    fn with_actions(self, actions: Markup) -> Self {
        Self { actions, ..self }
    }

    /// Refreshes less often, for a page that reads the ledger or asks a host.
    fn with_slow_refresh(self) -> Self {
        Self { refresh_ms: Some(5000), ..self }
    }
}

pub async fn render(context: &PageContext<'_>) -> Result<Page> {
    let segments: Vec<_> = context.request.path.split('/').filter(|segment| !segment.is_empty()).collect();
    match segments[..] {
        [] => overview::page(context).await,
        ["launch"] => launch::page(context).await,
        ["vms"] => vms::page(context).await,
        ["vms", name] => vm::page(context, name).await,
        ["vms", name, "log"] => logs::vm_log_page(context, name).await,
        ["jobs"] => jobs::page(context).await,
        ["jobs", name] => logs::job_page(context, name).await,
        ["clusters"] => clusters::page(context).await,
        ["storage"] => storage::page(context).await,
        ["usage"] => usage::page(context).await,
        ["access"] => access::page(context).await,
        ["webhooks"] => access::webhooks_page(context).await,
        ["activity"] => activity::page(context, false).await,
        ["provider"] => provider::page(context).await,
        ["fleet"] => fleet::page(context).await,
        ["hosts", name] => host::page(context, name).await,
        ["health" | "power" | "quotas" | "audit"] if !context.is_operator() => {
            Err(Status::permission_denied("this page is for operators"))
        }
        ["health"] => health::page(context).await,
        ["power"] => health::power_page(context).await,
        ["quotas"] => usage::quotas_page(context).await,
        ["audit"] => activity::page(context, true).await,
        _ => Err(Status::not_found("there is no such page")),
    }
}
