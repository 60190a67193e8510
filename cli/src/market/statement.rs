//! `gcloudctl usage`, `invoice` and `ledger`, which report what was used and paid.

use clap::{Args, ValueEnum};
use gpucloud_api::unix_ms;
use gpucloud_api::v1::billing_service_client::BillingServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use gpucloud_common::money::{decimal, format_money};
use gpucloud_common::period::date_of;
use gpucloud_common::units::format_mib;

use super::{focus, format_hms};
use crate::error::Result;
use crate::output::{self, Fields, Show};
use crate::session::Session;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum GroupBy {
    Tenant,
    User,
    Model,
}

#[derive(Args)]
pub struct UsageArgs {
    #[command(flatten)]
    period: super::PeriodFlags,
    /// Group the totals by these columns [default: tenant,user,model]
    #[arg(long, value_delimiter = ',')]
    by: Vec<GroupBy>,
    /// Print each charge, as CSV in the FOCUS format
    #[arg(long, conflicts_with = "by")]
    csv: bool,
}

#[derive(Args)]
pub struct InvoiceArgs {
    /// The month, such as 2026-03 [default: the current month in UTC]
    #[arg(long)]
    month: Option<String>,
    /// Print each charge, as CSV in the FOCUS format
    #[arg(long)]
    csv: bool,
}

pub async fn print_usage(UsageArgs { period, by, csv }: UsageArgs, session: &Session) -> Result {
    if csv {
        return focus::export(session, &session.client, period.to_api()).await;
    }
    let [by_tenant, by_user, by_model] =
        [GroupBy::Tenant, GroupBy::User, GroupBy::Model].map(|part| by.contains(&part));
    let request = GetUsageRequest { by_tenant, by_user, by_model, period: period.to_api(), page: None };
    let rows = list!(session.client, BillingServiceClient.get_usage, GetUsageRequest, usage, request);
    session.output.print_list(&rows.await?, "No GPU was used in that period.")
}

pub async fn print_invoice(InvoiceArgs { month, csv }: InvoiceArgs, session: &Session) -> Result {
    let fetch_page = async |month: &str, token| {
        let request = GetInvoiceRequest { month: month.to_owned(), page: Some(Page { size: 0, token }) };
        call!(session.client, BillingServiceClient.get_invoice, request).await
    };
    let mut invoice = fetch_page(&month.unwrap_or_default(), String::new()).await?;
    let month = date_of(invoice.start_time.map_or(0, unix_ms)).strftime("%Y-%m").to_string();
    if csv {
        let period = Some(Period { first: month.clone(), last: month });
        // The tenant is named explicitly, because an operator would otherwise get every tenant's charges.
        return focus::export(session, &session.client_in(invoice.tenant)?, period).await;
    }
    while !invoice.next_page_token.is_empty() {
        let Invoice { lines, payments, next_page_token, .. } = fetch_page(&month, invoice.next_page_token).await?;
        invoice.lines.extend(lines);
        invoice.payments.extend(payments);
        invoice.next_page_token = next_page_token;
    }
    session.output.print_json_or(&invoice, || print_invoice_tables(session, &invoice, &month))
}

fn print_invoice_tables(session: &Session, invoice: &Invoice, month: &str) -> Result {
    let state = if invoice.is_final { "final" } else { "so far" };
    let title = format!("Invoice for {}, {month} ({state}), in {}\n\n", invoice.tenant, invoice.currency);
    output::write(title.as_bytes())?;
    session.output.print_list(&invoice.lines, "Nothing was used.")?;
    output::write(format!("\nTotal: {}\n", format_money(invoice.total_micros, &invoice.currency)).as_bytes())?;
    if !invoice.payments.is_empty() {
        output::write(b"\n")?;
        session.output.print_list(&invoice.payments, "")?;
    }
    Ok(())
}

pub async fn print_ledger(period: super::PeriodFlags, Session { client, output, .. }: &Session) -> Result {
    let request = ListLedgerRequest { period: period.to_api(), page: None };
    let entries = list!(client, BillingServiceClient.list_ledger, ListLedgerRequest, entries, request);
    output.print_list(&entries.await?, "There was no charge or payment in that period.")
}

/// Says what a charge is for, such as "a6000x4, spot".
pub(super) fn describe_charge(charge: &Charge) -> String {
    if charge.is_for_disk() {
        format!("{} of disk", format_mib(charge.disk_mib))
    } else {
        format!("{}x{}{}", charge.model, charge.gpus, if charge.spot { ", spot" } else { "" })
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
            ("For", describe_charge(self)),
            ("Pool", self.pool.clone()),
            ("Time", format_hms(self.seconds.into())),
            ("Price", format!("{}/{unit}", decimal(self.price_micros))),
            ("Cost", decimal(self.cost_micros)),
        ]
    }
}

impl Show for LedgerEntry {
    fn row(&self) -> Fields {
        let detail = self.charge.as_ref().map(|charge| format!("{}: {}", charge.resource, describe_charge(charge)));
        vec![
            ("Number", self.number.to_string()),
            ("Time", output::format_time(self.time)),
            ("Kind", self.kind().as_str_name().to_lowercase()),
            ("Tenant", self.tenant.clone()),
            ("Amount", decimal(self.amount_micros)),
            ("Key", self.key.clone()),
            ("Reference", detail.unwrap_or_else(|| self.reference.clone())),
        ]
    }
}
