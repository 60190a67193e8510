//! Checks the ledger against what the tenants paid and what the cloud tells them.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use gpucloud_api::v1::SetBudgetRequest;
use gpucloud_api::v1::billing_service_client::BillingServiceClient;
use gpucloud_client::call;
use gpucloud_integration::Machines;
use serde_json::Value;

use crate::report_check;
use crate::tenants::Tenant;

/// Sends enough requests to fill a controller's receipts and its store's cache. Both grow with any requests until they
/// are full, which would otherwise look like a leak.
pub fn fill_caches(cloud: &Machines) {
    const CLIENTS: usize = 64;
    const REQUESTS: usize = 100_000;
    let fill = async || {
        let client = cloud.client();
        for _ in 0..REQUESTS / CLIENTS {
            call!(client, BillingServiceClient.set_budget, SetBudgetRequest::default()).await.unwrap();
        }
    };
    tokio::runtime::Runtime::new().unwrap().block_on(join_all((0..CLIENTS).map(|_| fill())));
}

fn micros(value: &Value) -> i64 {
    value.as_str().unwrap().parse().unwrap()
}

/// Returns whether each entry adds up to zero, and the payments equal the credit, the earnings and the fees.
pub fn check_ledger(cloud: &Machines, tenants: &[Tenant]) -> bool {
    let entries = cloud.json("ledger");
    let mut accounts = BTreeMap::<String, i64>::new();
    let mut is_each_even = true;
    let entries = entries.as_array().unwrap();
    for postings in entries.iter().map(|entry| entry["postings"].as_array().unwrap()) {
        is_each_even &= postings.iter().map(|posting| micros(&posting["amount_micros"])).sum::<i64>() == 0;
        for posting in postings {
            *accounts.entry(posting["account"].as_str().unwrap().to_owned()).or_default() +=
                micros(&posting["amount_micros"]);
        }
    }
    let credit = |tenant: &str, field: &str| micros(&cloud.json(&format!("--tenant {tenant} credit get"))[field]);
    let agrees = |tenant: &Tenant| {
        let id = cloud.json(&format!("tenant get {}", tenant.name))["id"].take();
        accounts[&format!("credit/{}", id.as_str().unwrap())] == credit(tenant.name, "balance_micros")
    };
    let paid: i64 = tenants.iter().map(|tenant| tenant.paid_micros).sum();
    let left: i64 = tenants.iter().map(|tenant| credit(tenant.name, "balance_micros")).sum();
    let earned = credit("provider", "earnings_micros");
    let fee = accounts.get("platform").copied().unwrap_or(0);
    let finding = format!(
        "{} ledger entries: of {paid} millionths paid, {left} are left, {earned} earned and {fee} fees",
        entries.len()
    );
    report_check(&finding, is_each_even && tenants.iter().all(agrees) && earned > 0 && paid == left + earned + fee)
}
