//! The pages, by their paths.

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
use crate::visit::Visit;

pub struct Page {
    pub title: String,
    /// Beside the title.
    pub actions: Markup,
    pub body: Markup,
    /// `None` for one that stays as it is.
    pub refresh_ms: Option<u32>,
}

impl Page {
    pub fn new(title: &str, body: Markup) -> Self {
        Self { title: title.to_owned(), actions: Markup::default(), body, refresh_ms: Some(2000) }
    }

    fn with(self, actions: Markup) -> Self {
        Self { actions, ..self }
    }

    /// For one that reads the ledger, or asks a host.
    fn slow(self) -> Self {
        Self { refresh_ms: Some(5000), ..self }
    }
}

pub async fn render(visit: &Visit<'_>) -> Result<Page> {
    match Vec::from_iter(visit.request.path.split('/').filter(|part| !part.is_empty()))[..] {
        [] => overview::page(visit).await,
        ["launch"] => launch::page(visit).await,
        ["vms"] => vms::page(visit).await,
        ["vms", name] => vm::page(visit, name).await,
        ["vms", name, "log"] => logs::of_vm(visit, name).await,
        ["jobs"] => jobs::page(visit).await,
        ["jobs", name] => logs::of_job(visit, name).await,
        ["clusters"] => clusters::page(visit).await,
        ["storage"] => storage::page(visit).await,
        ["usage"] => usage::page(visit).await,
        ["access"] => access::page(visit).await,
        ["webhooks"] => access::webhooks(visit).await,
        ["activity"] => activity::page(visit, false).await,
        ["provider"] => provider::page(visit).await,
        ["fleet"] => fleet::page(visit).await,
        ["hosts", name] => host::page(visit, name).await,
        ["health" | "power" | "quotas" | "audit"] if !visit.is_operator() => {
            Err(Status::permission_denied("this page is for operators"))
        }
        ["health"] => health::page(visit).await,
        ["power"] => health::power(visit).await,
        ["quotas"] => usage::quotas(visit).await,
        ["audit"] => activity::page(visit, true).await,
        _ => Err(Status::not_found("there is no such page")),
    }
}
