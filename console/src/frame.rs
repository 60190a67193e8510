//! What surrounds every page.

use gpucloud_api::v1::ListTenantsRequest;
use gpucloud_api::v1::tenant_service_client::TenantServiceClient;
use gpucloud_client::list;
use maud::{DOCTYPE, Markup, html};
use tonic::Status;

use crate::pages::Page;
use crate::visit::Visit;
use crate::{Result, parts};

const TENANTS_PAGES: [(&str, &str); 9] = [
    ("/", "Overview"),
    ("/launch", "Launch"),
    ("/vms", "VMs"),
    ("/jobs", "Jobs and queue"),
    ("/clusters", "Clusters"),
    ("/storage", "Storage"),
    ("/usage", "Usage and credit"),
    ("/access", "Access"),
    ("/activity", "Activity"),
];
const OPERATORS_PAGES: [(&str, &str); 5] =
    [("/fleet", "Fleet"), ("/health", "Health"), ("/power", "Power"), ("/quotas", "Quotas"), ("/audit", "Audit trail")];

fn document(title: &str, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · gpucloud" }
                link rel="icon" href="/icon.svg";
                link rel="stylesheet" href="/console.css";
                script type="module" src="/console.js" {}
            }
            body { (body) }
        }
    }
}

fn brand(home: &str) -> Markup {
    html! { a.brand href=(home) { img src="/icon.svg" alt="" width="22" height="22"; "gpucloud" } }
}

/// For a visitor who has not signed in.
pub fn alone(title: &str, problem: &str, content: Markup) -> Markup {
    document(
        title,
        html! { main.alone { (brand("/")) h1 { (title) } p #problem role="alert" { (parts::sentence(problem)) } (content) } },
    )
}

pub fn problem(visit: Option<&Visit>, failure: &Status) -> Markup {
    let home = visit.map_or("/".to_owned(), |visit| visit.link("/"));
    alone("That did not work", failure.message(), html! { p { a href=(home) { "Go to the overview" } } })
}

pub fn main(page: &Page) -> Markup {
    html! {
        main #main tabindex="-1" data-refresh=[page.refresh_ms] {
            div.heading { h1 { (page.title) } div.actions { (page.actions) } }
            (page.body)
        }
    }
}

pub async fn whole(visit: &Visit<'_>, page: &Page) -> Result<Markup> {
    let (status, path) = (&visit.status, visit.request.path.as_str());
    let tenants = list!(visit.client, TenantServiceClient.list_tenants, ListTenantsRequest, tenants).await?;
    let section = format!("/{}", path.split('/').nth(1).unwrap_or_default()).replace("/hosts", "/fleet");
    let links = |pages: &[(&str, &str)]| {
        html! { @for (path, name) in pages { a href=(visit.link(path)) aria-current=[(*path == section).then_some("page")] { (name) } } }
    };
    let body = html! {
        a.skip href="#main" { "Skip to the content" }
        header {
            (brand(&visit.link("/")))
            details {
                summary { b { (status.tenant) } " · " (status.user) ", " (status.role().as_str_name().to_lowercase()) }
                div.menu {
                    @for tenant in tenants.iter().filter(|it| it.name != status.tenant) {
                        a href=(visit.link_in(&tenant.name, "/")) { "Switch to " (tenant.name) }
                    }
                    form method="post" action=(visit.action("sign-out")) data-plain { (visit.proof()) button { "Sign out" } }
                }
            }
        }
        nav aria-label="Pages" {
            (links(&TENANTS_PAGES))
            @if visit.is_admin() { (links(&[("/webhooks", "Webhooks")])) }
            (links(&[("/provider", "Renting out")]))
            @if visit.is_operator() { span { "Operator" } (links(&OPERATORS_PAGES)) }
        }
        div.content {
            div.notices { p #problem role="alert" {} p #stale role="status" {} }
            @for warning in &status.warnings { p.warning { (parts::sentence(warning)) } }
            @if !status.deletions.is_empty() && path == "/" {
                (parts::table(["To be deleted", "When", "Why"], status.deletions.iter().map(|deletion| {
                    crate::cells![format!("{} {}", deletion.kind, deletion.name), parts::relative(deletion.delete_time), deletion.reason]
                }), ""))
            }
            (main(page))
        }
    };
    Ok(document(&page.title, body))
}
