//! A provider's pools: offers, occupancy and earnings.

use gpucloud_api::v1::billing_service_client::BillingServiceClient;
use gpucloud_api::v1::offer_service_client::OfferServiceClient;
use gpucloud_api::v1::pool_service_client::PoolServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use maud::{Markup, html};

use super::Page;
use super::host::link;
use crate::visit::Visit;
use crate::{Result, cells, parts};

fn figures(visit: &Visit, it: &Earnings) -> Markup {
    let electricity = it
        .electricity_micros
        .map_or("no tariff is set".to_owned(), |cost| format!("{} for electricity", visit.rounded(cost)));
    let payback = it.payback_days.map(|days| format!("; pays back in {days:.0} days")).unwrap_or_default();
    html! {
        div.figures {
            (parts::figure("Occupancy", format!("{:.0}%", it.occupancy * 100.0), format!("{:.1} of {:.1} GPU-hours this month", it.rented_gpu_hours, it.gpu_hours)))
            (parts::figure("Revenue", visit.rounded(it.revenue_micros), format!("{} of it is the platform's fee", visit.rounded(it.fee_micros))))
            (parts::figure("Profit", visit.rounded(it.profit_micros), electricity + &payback))
        }
    }
}

fn offers(visit: &Visit, pool: &Pool, all: &[Offer]) -> Markup {
    let row = |it: &Offer| {
        let model = html! { @if it.model.is_empty() { (it.gpu) } @else { (it.model) (parts::kind(it.kind())) } };
        let state = match it.problem.as_str() {
            "" => parts::state(if it.is_open { "OPEN" } else { "CLOSED" }, &it.schedule),
            problem => parts::state("NOT_LISTED", problem),
        };
        let taken = html! { @if it.gpus > 0 { span.gauge { progress max=(it.gpus) value=(it.gpus - it.free_gpus) {} (it.gpus - it.free_gpus) " of " (it.gpus) } } };
        let question = "Withdraw this offer from all of its hosts? Rentals that have begun go on.";
        let withdraw =
            html! { @if visit.is_admin() { (visit.risky_button("delete-offer", &it.id, "Withdraw", question)) } };
        cells![model, it.host, state, taken, visit.money(it.price_micros), visit.money(it.spot_floor_micros), withdraw]
    };
    html! {
        (parts::table(["Model", "Host", "State", "In use", "Price", "Spot floor", ""], all.iter().map(row), "Nothing is on offer. An admin sets a price below."))
        @if visit.is_admin() {
            (visit.form("create-offer", "Offer", html! {
                input type="hidden" name="target" value=(pool.id);
                (parts::input("Model", "gpu", "rtx4090", true))
                (parts::input("Price of a GPU-hour", "price", "0.40", true))
                (parts::input("Spot floor", "floor", "the price", false))
            }))
        }
    }
}

async fn section(visit: &Visit<'_>, pool: &Pool) -> Result<Markup> {
    let (client, id) = (&visit.client, || pool.id.clone());
    let earnings =
        call!(client, PoolServiceClient.get_earnings, GetEarningsRequest { pool: id(), ..Default::default() }).await?;
    let (search, of_pool) =
        (ListOffersRequest { pool: id(), ..Default::default() }, ListRentalsRequest { pool: id(), page: None });
    let listed = list!(client, OfferServiceClient.list_offers, ListOffersRequest, offers, search).await?;
    let rentals = list!(client, PoolServiceClient.list_rentals, ListRentalsRequest, rentals, of_pool).await?;
    let rental = |it: &Rental| {
        let gpus = html! { (it.gpus.len()) " × " (it.model) (parts::tag(it.spot, "spot")) (parts::tag(it.is_ending, "ending")) };
        cells![
            gpus,
            link(visit, &it.host),
            visit.money(it.price_micros),
            parts::duration(it.seconds),
            parts::relative(it.end_time)
        ]
    };
    let join = visit.command(&format!("join-token create --role host --pool {}", pool.name));
    Ok(html! {
        section id=(pool.id) {
            div.heading {
                h2 { (pool.name) (parts::tag(true, &pool.visibility().as_str_name().to_lowercase())) }
                a href=(visit.link_with("/fleet", &[("q", &pool.name)])) { (parts::plural(pool.gpus, "GPU")) " on " (parts::plural(pool.hosts, "host")) }
            }
            div { @if pool.hosts == 0 { div.empty { (parts::advice("It has no host. Give a token from this to `gpucloudd host --join`:", &join)) } } }
            (figures(visit, &earnings))
            h3 { "Offers" }
            (offers(visit, pool, &listed))
            h3 { "Rentals" }
            (parts::table(["GPUs", "Host", "Price", "So far", "Ends"], rentals.iter().map(rental), "Nobody rents here now."))
        }
    })
}

pub async fn page(visit: &Visit<'_>) -> Result<Page> {
    let pools = list!(visit.client, PoolServiceClient.list_pools, ListPoolsRequest, pools).await?;
    let credit = call!(visit.client, BillingServiceClient.get_credit, GetCreditRequest {}).await?;
    let mut sections = Vec::new();
    for pool in &pools {
        if pool.provider == visit.status.tenant || (pool.provider.is_empty() && visit.is_operator()) {
            sections.push(section(visit, pool).await?);
        }
    }
    let body = html! {
        @if sections.is_empty() {
            div.empty { (parts::advice("This tenant has no pool. To rent out its own machines, an admin begins with:", &visit.command("pool create garage --public"))) }
        }
        @for section in &sections { (section) }
    };
    let unpaid = html! { @if credit.earnings_micros != 0 { span { "To be paid out: " b { (visit.rounded(credit.earnings_micros)) } } } };
    Ok(Page::new("Renting out", body).with(unpaid).slow())
}
