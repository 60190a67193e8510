//! A tenant's Usage and credit page, and the operator's Quotas page.

use gpucloud_api::v1::billing_service_client::BillingServiceClient;
use gpucloud_api::v1::quota_service_client::QuotaServiceClient;
use gpucloud_api::v1::tenant_service_client::TenantServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use gpucloud_common::units::format_mib;
use maud::{Markup, html};

use super::Page;
use crate::context::PageContext;
use crate::{Result, cells, widgets};

/// The Quotas page makes one call for each tenant, so it shows only this many at a time.
const TENANTS_PER_PAGE: u32 = 50;

pub fn credit_figure(context: &PageContext, credit: &Credit) -> Markup {
    let note = match credit.runway_s {
        _ if credit.is_exhausted => "it has run out".to_owned(),
        Some(seconds) => format!("lasts {} at this rate", widgets::format_duration_s(seconds / 60 * 60)),
        None => "nothing is being paid for".to_owned(),
    };
    widgets::figure("Credit", context.format_money_rounded(credit.balance_micros), note)
}

/// Renders quotas, each with the cell that names its tenant or user. `first_heading` heads that column.
fn quota_table<'a>(first_heading: &str, quotas: impl Iterator<Item = (Markup, &'a Quota)>) -> Markup {
    let row = |(name, quota): (Markup, &Quota)| {
        let used = quota.used.clone().unwrap_or_default();
        let limits = quota.limits.clone().unwrap_or_default();
        let on_demand = html! {
            (widgets::gauge(used.gpus(), limits.gpus, widgets::format_count))
            @for (used, limit) in used.models.iter().zip(&limits.models) {
                small { (limit.model) ": " (used.gpus()) " of " (limit.gpus()) }
            }
        };
        let spot = widgets::gauge(used.spot_gpus(), limits.spot_gpus, widgets::format_count);
        let disk = widgets::gauge(used.disk_mib(), limits.disk_mib, format_mib);
        cells![name, on_demand, spot, disk, format!("{:.1}", quota.recent_gpu_hours)]
    };
    let headings = [first_heading, "On-demand GPUs", "Spot GPUs", "Disk", "Recent GPU-hours"];
    html! {
        (widgets::table(headings, quotas.map(row), ""))
        p.note { "Each cell shows what is in use. A number without a bar has no limit." }
    }
}

fn usage_table(context: &PageContext, usage: &[Usage]) -> Markup {
    let max_seconds = usage.iter().map(|entry| entry.gpu_seconds).max().unwrap_or(0).max(1);
    let row = |entry: &Usage| {
        let hours = format!("{:.2}", entry.gpu_seconds as f64 / 3600.0);
        let bar = html! { span.gauge { progress max=(max_seconds) value=(entry.gpu_seconds) {} (hours) } };
        let model = if entry.model.is_empty() { "disks" } else { &entry.model };
        cells![entry.user, model, bar, context.format_money_rounded(entry.cost_micros)]
    };
    let if_empty = "No GPU was used in this month. Usage appears here once a VM has run with a GPU.";
    widgets::table(["User", "Model", "GPU-hours", "Cost"], usage.iter().map(row), if_empty)
}

pub async fn page(context: &PageContext<'_>) -> Result<Page> {
    let client = &context.client;
    let this_month = jiff::Timestamp::now().strftime("%Y-%m").to_string();
    let month = context.request.query.non_empty("month").unwrap_or(&this_month);
    let credit = call!(client, BillingServiceClient.get_credit, GetCreditRequest {}).await?;
    let period = Some(Period { first: month.to_owned(), last: month.to_owned() });
    let request = GetUsageRequest { by_user: true, by_model: true, period, ..Default::default() };
    let usage = list!(client, BillingServiceClient.get_usage, GetUsageRequest, usage, request).await?;
    let quotas = list!(client, QuotaServiceClient.list_quotas, ListQuotasRequest, quotas).await?;
    let budget = match credit.budget_micros {
        Some(micros) => format!("of a budget of {}", context.format_money(micros)),
        None => "no budget is set".to_owned(),
    };
    let name_cell =
        |quota: &Quota| html! { @if quota.user.is_empty() { b { "All of " (quota.tenant) } } @else { (quota.user) } };
    let body = html! {
        div.figures {
            (credit_figure(context, &credit))
            (widgets::figure("Spending", context.format_money_rounded(credit.hourly_micros), "an hour"))
            (widgets::figure("This month", context.format_money_rounded(credit.spent_micros), budget))
        }
        div.heading {
            h2 { "Use in " (month) }
            form.row {
                (context.get_form_fields())
                input type="month" name="month" value=(month) aria-label="Month" placeholder="2030-06";
                button { "Show" }
            }
        }
        (usage_table(context, &usage))
        (widgets::copyable_command(&context.cli_command("invoice")))
        h2 { "Quotas" }
        (quota_table("Who", quotas.iter().map(|quota| (name_cell(quota), quota))))
    };
    Ok(Page::new("Usage and credit", body).with_slow_refresh())
}

pub async fn quotas_page(context: &PageContext<'_>) -> Result<Page> {
    let page = |size, token: &str| Some(gpucloud_api::v1::Page { size, token: token.to_owned() });
    let request = ListTenantsRequest { page: page(TENANTS_PER_PAGE, context.request.query.get("from")) };
    let ListTenantsResponse { tenants, next_page_token } =
        call!(context.client, TenantServiceClient.list_tenants, request).await?;
    let mut quotas = Vec::new();
    for tenant in &tenants {
        let client = context.client.clone().in_tenant(Some(&tenant.name))?;
        // A tenant's own quota comes first in its list, before those of its users.
        let request = ListQuotasRequest { page: page(1, "") };
        quotas.extend(call!(client, QuotaServiceClient.list_quotas, request).await?.quotas);
    }
    let name_cell =
        |quota: &Quota| html! { a href=(context.link_in_tenant(&quota.tenant, "/usage")) { (quota.tenant) } };
    let body = html! {
        (quota_table("Tenant", quotas.iter().map(|quota| (name_cell(quota), quota))))
        @if !next_page_token.is_empty() {
            p { a href=(context.link_with_query("/quotas", &[("from", &next_page_token)])) { "More tenants" } }
        }
        h2 { "Set a tenant's quota" }
        p { "An empty field keeps its limit. To remove a limit, type " code { "unlimited" } "." }
        (context.form("set-quota", "Set the quota", html! {
            label { "Tenant" select name="target" {
                @for tenant in &tenants { option id=(tenant.id) { (tenant.name) } }
            } }
            (widgets::text_input("On-demand GPUs", "gpus", "unchanged", false))
            (widgets::text_input("Spot GPUs", "spot", "unchanged", false))
            (widgets::text_input("Disk", "disk", "unchanged", false))
        }))
    };
    Ok(Page::new("Quotas", body))
}
