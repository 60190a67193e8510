//! `gcloudctl credit`, `budget` and `payout`.

use std::time::Duration;

use clap::{Args, Subcommand};
use gpucloud_api::v1::billing_service_client::BillingServiceClient;
use gpucloud_api::v1::{Credit, GetCreditRequest, PaymentRequest, SetBudgetRequest};
use gpucloud_client::call;
use gpucloud_common::Invalid;
use gpucloud_common::money::{format_money, parse_money};
use gpucloud_common::units::format_duration;

use crate::error::{Exit, Result};
use crate::output::{Fields, Show};
use crate::session::Session;

#[derive(Args)]
pub struct Payment {
    /// Such as 25 or 25.00
    #[arg(value_parser = parse_money, allow_hyphen_values = true)]
    amount: i64,
    /// A payment with a key that the tenant has had is not made again
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    key: Option<String>,
    /// For the books, such as a payment processor's id
    #[arg(long, value_name = "TEXT", visible_alias = "ref")]
    reference: Option<String>,
}

impl From<Payment> for PaymentRequest {
    fn from(Payment { amount, key, reference }: Payment) -> Self {
        Self { amount_micros: amount, key: key.unwrap_or_default(), reference: reference.unwrap_or_default() }
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Show the tenant's credit, its budget, how long they last, and its earnings
    Get,
    /// Record that the tenant of --tenant has paid
    Add(Payment),
    /// Record that it has been paid back some of its credit
    Refund(Payment),
}

#[derive(Subcommand)]
pub enum Payout {
    /// Record that the provider of --tenant has been paid some of its earnings
    Create(Payment),
}

/// `None` lifts it.
#[derive(Clone, Copy)]
pub struct Cap(pub Option<i64>);

pub fn parse_cap(text: &str) -> std::result::Result<Cap, Invalid> {
    (!text.trim().eq_ignore_ascii_case("none")).then(|| parse_money(text)).transpose().map(Cap)
}

#[derive(Subcommand)]
pub enum Budget {
    /// Stop the tenant's rentals, after a warning, once they have cost this much in a month
    #[command(visible_alias = "update")]
    Set {
        /// none lifts it
        #[arg(value_parser = parse_cap, allow_hyphen_values = true)]
        amount: Cap,
    },
    /// Show it, as `credit get` does
    Get,
}

pub async fn run(command: Command, Session { client, output, .. }: &Session) -> Result {
    output.one(&match command {
        Command::Get => call!(client, BillingServiceClient.get_credit, GetCreditRequest {}).await?,
        Command::Add(paid) => call!(client, BillingServiceClient.add_credit, PaymentRequest::from(paid)).await?,
        Command::Refund(paid) => call!(client, BillingServiceClient.refund_credit, PaymentRequest::from(paid)).await?,
    })
}

pub async fn pay_out(Payout::Create(paid): Payout, Session { client, output, context, .. }: &Session) -> Result {
    if context.tenant.is_none() {
        return Err(Exit::Usage.because("name the provider with --tenant"));
    }
    output.one(&call!(client, BillingServiceClient.pay_out, PaymentRequest::from(paid)).await?)
}

pub async fn budget(command: Budget, session @ Session { client, output, .. }: &Session) -> Result {
    let Budget::Set { amount: Cap(budget_micros) } = command else { return run(Command::Get, session).await };
    output.one(&call!(client, BillingServiceClient.set_budget, SetBudgetRequest { budget_micros }).await?)
}

impl Show for Credit {
    fn row(&self) -> Fields {
        let money = |micros| format_money(micros, &self.currency);
        let if_any = |micros| if micros == 0 { String::new() } else { money(micros) };
        let runway = self.runway_s.map(|seconds| format_duration(Duration::from_secs(seconds.into())));
        let warning = "its credit has run out, and its rented disks are in their grace period";
        vec![
            ("Tenant", self.tenant.clone()),
            ("Credit", money(self.balance_micros)),
            ("Spent this month", money(self.spent_micros)),
            ("Monthly budget", self.budget_micros.map(money).unwrap_or_default()),
            ("Paying each hour", if_any(self.hourly_micros)),
            ("Lasts for", runway.unwrap_or_default()),
            ("Unpaid earnings", if_any(self.earnings_micros)),
            ("Warning", if self.is_exhausted { warning } else { "" }.to_owned()),
        ]
    }
}
