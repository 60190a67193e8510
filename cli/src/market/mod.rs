//! Pools, offers and the books.

pub mod credit;
mod focus;
pub mod offer;
pub mod pool;
pub mod statement;

use clap::Args;
use gpucloud_api::v1::{self, Terms};
use gpucloud_common::money::{decimal, format_money};

#[derive(Args)]
pub struct Period {
    /// As 2026-03 [default: this month, by UTC]
    #[arg(long, conflicts_with_all = ["from", "to"])]
    month: Option<String>,
    /// The first day or month, as 2026-03-01 or 2026-03
    #[arg(long, value_name = "DATE")]
    from: Option<String>,
    /// The last day or month, which is included
    #[arg(long, value_name = "DATE")]
    to: Option<String>,
}

impl Period {
    fn given(&self) -> Option<v1::Period> {
        let end = |own: &Option<String>| own.clone().or(self.month.clone()).unwrap_or_default();
        Some(v1::Period { first: end(&self.from), last: end(&self.to) })
    }
}

/// Empty for a VM that pays nothing.
pub fn hourly(terms: &Option<Terms>) -> String {
    terms.as_ref().map(|it| format!("{} an hour", format_money(it.hourly_micros, &it.currency))).unwrap_or_default()
}

pub fn rates(terms: &Option<Terms>) -> String {
    let Some(terms) = terms else { return String::new() };
    let of_gpus = format!("{} for a GPU-hour", decimal(terms.price_micros));
    match terms.disk_price_micros {
        0 => of_gpus,
        price => format!("{of_gpus}, and {} for a GiB-month of disk, running or not", decimal(price)),
    }
}

/// Exact, unlike a duration that is rounded for reading.
fn clock_time(seconds: u64) -> String {
    format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

fn percent(part: f64) -> String {
    format!("{:.1}%", part * 100.0)
}

fn yes_or_no(fact: bool) -> String {
    if fact { "yes" } else { "no" }.to_owned()
}
