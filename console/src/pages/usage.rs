//! Credit, use and quotas.

use gpucloud_api::v1::billing_service_client::BillingServiceClient;
use gpucloud_api::v1::quota_service_client::QuotaServiceClient;
use gpucloud_api::v1::tenant_service_client::TenantServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use gpucloud_common::units::format_mib;
use maud::{Markup, html};

use super::Page;
use crate::visit::Visit;
use crate::{Result, cells, parts};

/// Each takes a call.
const TENANTS_PER_PAGE: u32 = 50;

pub fn credit_figure(visit: &Visit, credit: &Credit) -> Markup {
    let note = match credit.runway_s {
        _ if credit.is_exhausted => "it has run out".to_owned(),
        Some(seconds) => format!("lasts {} at this rate", parts::duration(seconds / 60 * 60)),
        None => "nothing is being paid for".to_owned(),
    };
    parts::figure("Credit", visit.rounded(credit.balance_micros), note)
}

/// Each quota with whose it is.
fn quota_table<'a>(whose: &str, quotas: impl Iterator<Item = (Markup, &'a Quota)>) -> Markup {
    let row = |(name, quota): (Markup, &Quota)| {
        let (used, limits) = (quota.used.clone().unwrap_or_default(), quota.limits.clone().unwrap_or_default());
        let on_demand = html! {
            (parts::gauge(used.gpus(), limits.gpus, parts::count))
            @for (used, limit) in used.models.iter().zip(&limits.models) { small { (limit.model) ": " (used.gpus()) " of " (limit.gpus()) } }
        };
        let (spot, disk) = (
            parts::gauge(used.spot_gpus(), limits.spot_gpus, parts::count),
            parts::gauge(used.disk_mib(), limits.disk_mib, format_mib),
        );
        cells![name, on_demand, spot, disk, format!("{:.1}", quota.recent_gpu_hours)]
    };
    parts::table([whose, "On-demand GPUs", "Spot GPUs", "Disk", "Recent GPU-hours"], quotas.map(row), "")
}

pub async fn page(visit: &Visit<'_>) -> Result<Page> {
    let this_month = jiff::Timestamp::now().strftime("%Y-%m").to_string();
    let (client, month) = (&visit.client, visit.request.query.given("month").unwrap_or(&this_month));
    let credit = call!(client, BillingServiceClient.get_credit, GetCreditRequest {}).await?;
    let period = Some(Period { first: month.to_owned(), last: month.to_owned() });
    let request = GetUsageRequest { by_user: true, by_model: true, period, ..Default::default() };
    let usage = list!(client, BillingServiceClient.get_usage, GetUsageRequest, usage, request).await?;
    let quotas = list!(client, QuotaServiceClient.list_quotas, ListQuotasRequest, quotas).await?;
    let most = usage.iter().map(|it| it.gpu_seconds).max().unwrap_or(0).max(1);
    let row = |it: &Usage| {
        let hours = html! { span.gauge { progress max=(most) value=(it.gpu_seconds) {} (format!("{:.2}", it.gpu_seconds as f64 / 3600.0)) } };
        cells![it.user, if it.model.is_empty() { "disks" } else { &it.model }, hours, visit.rounded(it.cost_micros)]
    };
    let budget =
        credit.budget_micros.map_or("no budget is set".to_owned(), |it| format!("of a budget of {}", visit.money(it)));
    let whose = |it: &Quota| html! { @if it.user.is_empty() { b { "All of " (it.tenant) } } @else { (it.user) } };
    let body = html! {
        div.figures {
            (credit_figure(visit, &credit))
            (parts::figure("Spending", visit.rounded(credit.hourly_micros), "an hour"))
            (parts::figure("This month", visit.rounded(credit.spent_micros), budget))
        }
        div.heading {
            h2 { "Use in " (month) }
            form.row { (visit.session_fields()) input type="month" name="month" value=(month) aria-label="Month" placeholder="2030-06"; button { "Show" } }
        }
        (parts::table(["User", "Model", "GPU-hours", "Cost"], usage.iter().map(row), "No GPU was used. Use appears here once a VM has had one."))
        (parts::command(&visit.command("invoice")))
        h2 { "Quotas" }
        (quota_table("Who", quotas.iter().map(|it| (whose(it), it))))
    };
    Ok(Page::new("Usage and credit", body).slow())
}

/// Of all tenants.
pub async fn quotas(visit: &Visit<'_>) -> Result<Page> {
    let page = |size, token: &str| Some(gpucloud_api::v1::Page { size, token: token.to_owned() });
    let request = ListTenantsRequest { page: page(TENANTS_PER_PAGE, visit.request.query.get("from")) };
    let (listed, mut all) = (call!(visit.client, TenantServiceClient.list_tenants, request).await?, Vec::new());
    for tenant in &listed.tenants {
        let within = visit.client.clone().in_tenant(Some(&tenant.name))?;
        all.extend(
            call!(within, QuotaServiceClient.list_quotas, ListQuotasRequest { page: page(1, "") }).await?.quotas,
        );
    }
    let whose = |it: &Quota| html! { a href=(visit.link_in(&it.tenant, "/usage")) { (it.tenant) } };
    let body = html! {
        (quota_table("Tenant", all.iter().map(|it| (whose(it), it))))
        @if !listed.next_page_token.is_empty() { p { a href=(visit.link_with("/quotas", &[("from", &listed.next_page_token)])) { "More tenants" } } }
        h2 { "Set a tenant's quota" }
        p { "An empty field keeps its limit. To lift a limit, type " code { "unlimited" } "." }
        (visit.form("set-quota", "Set the quota", html! {
            label { "Tenant" select name="target" { @for tenant in &listed.tenants { option id=(tenant.id) { (tenant.name) } } } }
            (parts::input("On-demand GPUs", "gpus", "unchanged", false))
            (parts::input("Spot GPUs", "spot", "unchanged", false))
            (parts::input("Disk", "disk", "unchanged", false))
        }))
    };
    Ok(Page::new("Quotas", body))
}
