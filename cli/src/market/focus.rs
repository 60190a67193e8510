//! Writes charges as CSV for `usage --csv` and `invoice --csv`. The columns are those of FOCUS, the FinOps Open Cost
//! and Usage Specification.

use std::io;

use gpucloud_api::v1::billing_service_client::BillingServiceClient;
use gpucloud_api::v1::cloud_service_client::CloudServiceClient;
use gpucloud_api::v1::{Charge, CloudStatus, GetStatusRequest, ListChargesRequest, Page, Period};
use gpucloud_api::{timestamp, unix_ms};
use gpucloud_client::{Client, call};
use gpucloud_common::money::decimal;
use gpucloud_common::period::month_of;
use gpucloud_common::{ids, invalid};

use super::statement::describe_charge;
use crate::error::Result;
use crate::output::{self, Fields};
use crate::session::Session;

const PRODUCT: &str = "gpucloud";

/// Marks a value as text. A spreadsheet may read a value that starts with no letter as a formula, a number or a date.
fn escape_text(value: &str) -> String {
    if value.starts_with(|first: char| !first.is_alphabetic()) { format!("'{value}") } else { value.to_owned() }
}

fn focus_row(charge: &Charge, cloud: &CloudStatus) -> Fields {
    let [start_ms, end_ms] = [charge.start_time, charge.end_time].map(|time| time.map_or(0, unix_ms));
    let time = |unix_ms| output::format_time(Some(timestamp(unix_ms)));
    let month = month_of(start_ms);
    let (count, priced_amount) = charge.quantity();
    let quantity = format!("{:.12}", (count * u64::from(charge.seconds)) as f64 / priced_amount as f64);
    let (category, service, unit) =
        if charge.is_for_disk() { ("Storage", "Disks", "GiB-Months") } else { ("Compute", "GPUs", "GPU-Hours") };
    let cost = decimal(charge.cost_micros);
    let price = decimal(charge.price_micros);
    let sku = if charge.is_for_disk() { "disk".to_owned() } else { format!("gpu-{}", charge.model) };
    let pricing = if charge.spot { "spot" } else { "standard" };
    // FOCUS wants this id to stay the same when the price changes.
    let sku_price = format!("{sku}/{}/{pricing}", charge.pool);
    vec![
        ("BilledCost", cost.clone()),
        ("BillingAccountId", charge.tenant_id.clone()),
        ("BillingAccountName", escape_text(&charge.tenant)),
        ("BillingCurrency", cloud.currency.clone()),
        ("BillingPeriodStart", time(month.start)),
        ("BillingPeriodEnd", time(month.end)),
        ("ChargeCategory", "Usage".to_owned()),
        ("ChargeClass", String::new()),
        ("ChargeDescription", escape_text(&format!("Use of {}", describe_charge(charge)))),
        ("ChargePeriodStart", time(start_ms)),
        // FOCUS has whole seconds, and a period excludes its end, so the end is rounded up.
        ("ChargePeriodEnd", time(end_ms + 999)),
        ("ConsumedQuantity", quantity.clone()),
        ("ConsumedUnit", unit.to_owned()),
        ("ContractedCost", cost.clone()),
        ("EffectiveCost", cost.clone()),
        ("HostProviderName", escape_text(&charge.pool)),
        ("InvoiceIssuerName", cloud.cloud_id.clone()),
        ("ListCost", cost),
        ("ListUnitPrice", price),
        ("PricingCategory", if charge.spot { "Dynamic" } else { "Standard" }.to_owned()),
        ("PricingQuantity", quantity),
        ("PricingUnit", unit.to_owned()),
        ("ProviderName", PRODUCT.to_owned()),
        ("PublisherName", PRODUCT.to_owned()),
        ("ResourceId", charge.resource_id.clone()),
        ("ResourceName", escape_text(&charge.resource)),
        (
            "ResourceType",
            if ids::is_store_id(&charge.resource_id) { "Volume or Share" } else { "Virtual Machine" }.to_owned(),
        ),
        ("ServiceCategory", category.to_owned()),
        ("ServiceName", service.to_owned()),
        ("ServiceProviderName", PRODUCT.to_owned()),
        ("SkuId", sku),
        ("SkuPriceId", sku_price),
        ("x_User", escape_text(&charge.user)),
        ("x_Host", escape_text(&charge.host)),
        ("x_Model", escape_text(&charge.model)),
        ("x_Gpus", charge.gpus.to_string()),
        ("x_Seconds", charge.seconds.to_string()),
        ("x_IsOpen", charge.is_open.to_string()),
    ]
}

fn write_csv(records: impl Iterator<Item = Vec<String>>) -> Result {
    let mut csv = csv::Writer::from_writer(Vec::new());
    for record in records {
        csv.write_record(record).map_err(io::Error::other)?;
    }
    csv.flush()?;
    output::write(csv.get_ref())
}

/// Prints the charges one page at a time, because a large cloud's month may not fit in memory.
pub async fn export(session: &Session, client: &Client, period: Option<Period>) -> Result {
    if session.output.is_json() {
        return Err(invalid!("give --csv or -o json, not both").into());
    }
    let cloud = call!(client, CloudServiceClient.get_status, GetStatusRequest {}).await?;
    let mut header = Some(focus_row(&Charge::default(), &cloud).into_iter().map(|(name, _)| name.to_owned()).collect());
    let mut token = String::new();
    loop {
        let request = ListChargesRequest { period: period.clone(), page: Some(Page { size: 0, token }) };
        let page = call!(client, BillingServiceClient.list_charges, request).await?;
        let rows =
            page.charges.iter().map(|charge| focus_row(charge, &cloud).into_iter().map(|(_, value)| value).collect());
        write_csv(header.take().into_iter().chain(rows))?;
        token = page.next_page_token;
        if token.is_empty() {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_to_buy_a_sku_has_an_id_that_outlasts_its_price() {
        let ids = |charge: Charge| {
            let cells =
                focus_row(&Charge { pool: "lab".into(), price_micros: 500_000, ..charge }, &CloudStatus::default());
            Vec::from_iter(cells.into_iter().filter(|(name, _)| name.starts_with("Sku")).map(|(_, cell)| cell))
        };

        let gpu = Charge { model: "t4".into(), gpus: 1, ..Charge::default() };
        assert_eq!(ids(gpu.clone()), ["gpu-t4", "gpu-t4/lab/standard"]);
        assert_eq!(ids(Charge { spot: true, ..gpu })[1], "gpu-t4/lab/spot");
        assert_eq!(ids(Charge { disk_mib: 1024, ..Charge::default() })[0], "disk");
    }

    #[test]
    fn what_people_have_named_stays_text() {
        for name in ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1", "1e5", "2026-03"] {
            let name = name.to_owned();
            let [tenant, user, resource, pool, host, model] = std::array::from_fn(|_| name.clone());
            let charge = Charge { tenant, user, resource, pool, host, model, gpus: 1, ..Charge::default() };
            let cells = focus_row(&charge, &CloudStatus::default());
            assert_eq!(cells.iter().filter(|(_, cell)| *cell == format!("'{name}")).count(), 6, "{cells:?}");
            assert!(cells.iter().all(|(_, cell)| !cell.starts_with(&name)), "{cells:?}");
        }
        assert_eq!(["zoë", ""].map(escape_text), ["zoë", ""]);
    }
}
