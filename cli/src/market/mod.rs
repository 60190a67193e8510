//! The commands for renting and billing: pools, offers, credit, usage and invoices.

pub mod credit;
mod focus;
pub mod offer;
pub mod pool;
pub mod statement;

use clap::Args;
use gpucloud_api::v1::{self, Terms};
use gpucloud_common::money::{decimal, format_money};

#[derive(Args)]
pub struct PeriodFlags {
    /// The month, such as 2026-03 [default: the current month in UTC]
    #[arg(long, conflicts_with_all = ["from", "to"])]
    month: Option<String>,
    /// The first day or month, such as 2026-03-01 or 2026-03
    #[arg(long, value_name = "DATE")]
    from: Option<String>,
    /// The last day or month, which is included
    #[arg(long, value_name = "DATE")]
    to: Option<String>,
}

impl PeriodFlags {
    fn to_api(&self) -> Option<v1::Period> {
        let or_month = |date: &Option<String>| date.clone().or(self.month.clone()).unwrap_or_default();
        Some(v1::Period { first: or_month(&self.from), last: or_month(&self.to) })
    }
}

/// Formats what a VM pays each hour. The text is empty for a VM that pays nothing.
pub fn format_hourly_price(terms: &Option<Terms>) -> String {
    terms
        .as_ref()
        .map(|terms| format!("{} an hour", format_money(terms.hourly_micros, &terms.currency)))
        .unwrap_or_default()
}

pub fn format_rates(terms: &Option<Terms>) -> String {
    let Some(terms) = terms else { return String::new() };
    let gpu_rate = format!("{} for a GPU-hour", decimal(terms.price_micros));
    match terms.disk_price_micros {
        0 => gpu_rate,
        price => format!("{gpu_rate}, and {} for a GiB-month of disk, running or not", decimal(price)),
    }
}

/// Formats a duration as H:MM:SS, which is exact, unlike the rounded durations in other tables.
fn format_hms(seconds: u64) -> String {
    format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

fn format_percent(fraction: f64) -> String {
    format!("{:.1}%", fraction * 100.0)
}
