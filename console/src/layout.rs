//! The layout around every page: the HTML document, the header, the navigation and the cloud's warnings.

use gpucloud_api::v1::tenant_service_client::TenantServiceClient;
use gpucloud_api::v1::{Deletion, ListTenantsRequest, Tenant};
use gpucloud_client::list;
use maud::{DOCTYPE, Markup, html};
use tonic::Status;

use crate::context::PageContext;
use crate::pages::Page;
use crate::{Result, cells, widgets};

const TENANT_PAGES: [(&str, &str); 9] = [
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
const OPERATOR_PAGES: [(&str, &str); 5] =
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

/// Renders a page without the header and the navigation, for signing in and for errors.
pub fn bare_page(title: &str, problem: &str, content: Markup) -> Markup {
    let body = html! {
        main.alone {
            (brand("/"))
            h1 { (title) }
            p #problem role="alert" { (widgets::sentence(problem)) }
            (content)
        }
    };
    document(title, body)
}

pub fn error_page(context: Option<&PageContext>, failure: &Status) -> Markup {
    let home = context.map_or("/".to_owned(), |context| context.link("/"));
    bare_page("That did not work", failure.message(), html! { p { a href=(home) { "Go to the overview" } } })
}

/// Renders the part of a page that a refresh replaces.
pub fn main_content(page: &Page) -> Markup {
    html! {
        main #main tabindex="-1" data-refresh=[page.refresh_ms] {
            div.heading { h1 { (page.title) } div.actions { (page.actions) } }
            (page.body)
        }
    }
}

pub async fn full_page(context: &PageContext<'_>, page: &Page) -> Result<Markup> {
    let tenants = list!(context.client, TenantServiceClient.list_tenants, ListTenantsRequest, tenants).await?;
    let status = &context.status;
    let body = html! {
        a.skip href="#main" { "Skip to the content" }
        (header(context, &tenants))
        (navigation(context))
        div.content {
            div.notices { p #problem role="alert" {} p #stale role="status" {} }
            @for warning in &status.warnings { p.warning { (widgets::sentence(warning)) } }
            @if !status.deletions.is_empty() && context.request.path == "/" { (deletions_table(&status.deletions)) }
            (main_content(page))
        }
    };
    Ok(document(&page.title, body))
}

fn header(context: &PageContext, tenants: &[Tenant]) -> Markup {
    let status = &context.status;
    html! {
        header {
            (brand(&context.link("/")))
            details {
                summary { b { (status.tenant) } " · " (status.user) ", " (status.role().as_str_name().to_lowercase()) }
                div.menu {
                    @for tenant in tenants.iter().filter(|tenant| tenant.name != status.tenant) {
                        a href=(context.link_in_tenant(&tenant.name, "/")) { "Switch to " (tenant.name) }
                    }
                    form method="post" action=(context.action_url("sign-out")) data-plain {
                        (context.post_fields())
                        button { "Sign out" }
                    }
                }
            }
        }
    }
}

fn navigation(context: &PageContext) -> Markup {
    let first_segment = context.request.path.split('/').nth(1).unwrap_or_default();
    // A host's page belongs to the fleet's section.
    let section = format!("/{first_segment}").replace("/hosts", "/fleet");
    let links = |pages: &[(&str, &str)]| {
        html! {
            @for (path, name) in pages {
                a href=(context.link(path)) aria-current=[(*path == section).then_some("page")] { (name) }
            }
        }
    };
    html! {
        nav aria-label="Pages" {
            (links(&TENANT_PAGES))
            @if context.is_admin() { (links(&[("/webhooks", "Webhooks")])) }
            (links(&[("/provider", "Renting out")]))
            @if context.is_operator() { span { "Operator" } (links(&OPERATOR_PAGES)) }
        }
    }
}

fn deletions_table(deletions: &[Deletion]) -> Markup {
    let row = |deletion: &Deletion| {
        cells![
            format!("{} {}", deletion.kind, deletion.name),
            widgets::relative_time(deletion.delete_time),
            deletion.reason
        ]
    };
    widgets::table(["To be deleted", "When", "Why"], deletions.iter().map(row), "")
}
