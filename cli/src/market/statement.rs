//! `gcloudctl usage`, `invoice` and `ledger`.

use clap::{Args, ValueEnum};
use gpucloud_api::unix_ms;
use gpucloud_api::v1::billing_service_client::BillingServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use gpucloud_common::money::{decimal, format_money};
use gpucloud_common::period::date_of;
use gpucloud_common::units::format_mib;

use super::{clock_time, focus};
use crate::error::Result;
use crate::output::{self, Fields, Show};
use crate::session::Session;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum By {
    Tenant,
    User,
    Model,
}

#[derive(Args)]
pub struct UsageArgs {
    #[command(flatten)]
    period: super::Period,
    /// Add it up by these [default: tenant,user,model]
    #[arg(long, value_delimiter = ',')]
    by: Vec<By>,
    /// Print each charge, as CSV in the FOCUS format
    #[arg(long, conflicts_with = "by")]
    csv: bool,
}

#[derive(Args)]
pub struct InvoiceArgs {
    /// As 2026-03 [default: this month, by UTC]
    #[arg(long)]
    month: Option<String>,
    /// Print each of its charges, as CSV in the FOCUS format
    #[arg(long)]
    csv: bool,
}

pub async fn usage(UsageArgs { period, by, csv }: UsageArgs, session: &Session) -> Result {
    if csv {
        return focus::export(session, &session.client, period.given()).await;
    }
    let [by_tenant, by_user, by_model] = [By::Tenant, By::User, By::Model].map(|part| by.contains(&part));
    let request = GetUsageRequest { by_tenant, by_user, by_model, period: period.given(), page: None };
    let rows = list!(session.client, BillingServiceClient.get_usage, GetUsageRequest, usage, request);
    session.output.list(&rows.await?, "No GPU was used in that period.")
}

pub async fn invoice(InvoiceArgs { month, csv }: InvoiceArgs, session: &Session) -> Result {
    let page = async |month: &str, token| {
        let request = GetInvoiceRequest { month: month.to_owned(), page: Some(Page { size: 0, token }) };
        call!(session.client, BillingServiceClient.get_invoice, request).await
    };
    let mut invoice = page(&month.unwrap_or_default(), String::new()).await?;
    let month = date_of(invoice.start_time.map_or(0, unix_ms)).strftime("%Y-%m").to_string();
    if csv {
        let period = Some(Period { first: month.clone(), last: month });
        // An operator that names no tenant would get every tenant's.
        return focus::export(session, &session.client_in(invoice.tenant)?, period).await;
    }
    while !invoice.next_page_token.is_empty() {
        let Invoice { lines, payments, next_page_token, .. } = page(&month, invoice.next_page_token).await?;
        invoice.lines.extend(lines);
        invoice.payments.extend(payments);
        invoice.next_page_token = next_page_token;
    }
    session.output.json_or(&invoice, || {
        let state = if invoice.is_final { "final" } else { "so far" };
        output::write(
            format!("Invoice for {}, {month} ({state}), in {}\n\n", invoice.tenant, invoice.currency).as_bytes(),
        )?;
        session.output.list(&invoice.lines, "Nothing was used.")?;
        output::write(format!("\nTotal: {}\n", format_money(invoice.total_micros, &invoice.currency)).as_bytes())?;
        if !invoice.payments.is_empty() {
            output::write(b"\n")?;
            session.output.list(&invoice.payments, "")?;
        }
        Ok(())
    })
}

pub async fn ledger(period: super::Period, Session { client, output, .. }: &Session) -> Result {
    let request = ListLedgerRequest { period: period.given(), page: None };
    let entries = list!(client, BillingServiceClient.list_ledger, ListLedgerRequest, entries, request);
    output.list(&entries.await?, "No money moved in that period.")
}

/// What it is for, such as "a6000x4, spot".
pub(super) fn subject(charge: &Charge) -> String {
    match charge.is_for_disk() {
        true => format!("{} of disk", format_mib(charge.disk_mib)),
        false => format!("{}x{}{}", charge.model, charge.gpus, if charge.spot { ", spot" } else { "" }),
    }
}

impl Show for Usage {
    fn row(&self) -> Fields {
        let is_disks = self.model.is_empty() && self.gpu_seconds == 0;
        vec![
            ("Tenant", self.tenant.clone()),
            ("User", self.user.clone()),
            ("Model", if is_disks { "(disks)" } else { &self.model }.to_owned()),
            ("GPU-hours", format!("{:.4}", self.gpu_seconds as f64 / 3600.0)),
            ("Cost", format_money(self.cost_micros, &self.currency)),
        ]
    }
}

impl Show for Charge {
    fn row(&self) -> Fields {
        let unit = if self.is_for_disk() { "GiB-month" } else { "GPU-hour" };
        vec![
            ("Name", self.resource.clone()),
            ("For", subject(self)),
            ("Pool", self.pool.clone()),
            ("Time", clock_time(self.seconds.into())),
            ("Price", format!("{}/{unit}", decimal(self.price_micros))),
            ("Cost", decimal(self.cost_micros)),
        ]
    }
}

impl Show for LedgerEntry {
    fn row(&self) -> Fields {
        let detail = self.charge.as_ref().map(|charge| format!("{}: {}", charge.resource, subject(charge)));
        vec![
            ("Number", self.number.to_string()),
            ("Time", output::time(self.time)),
            ("Kind", self.kind().as_str_name().to_lowercase()),
            ("Tenant", self.tenant.clone()),
            ("Amount", decimal(self.amount_micros)),
            ("Key", self.key.clone()),
            ("Reference", detail.unwrap_or_else(|| self.reference.clone())),
        ]
    }
}
