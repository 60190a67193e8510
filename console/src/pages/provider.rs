//! The Renting out page: the offers, rentals and earnings of each pool that the tenant owns.

use gpucloud_api::v1::billing_service_client::BillingServiceClient;
use gpucloud_api::v1::offer_service_client::OfferServiceClient;
use gpucloud_api::v1::pool_service_client::PoolServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use maud::{Markup, html};

use super::Page;
use super::host::link;
use crate::context::PageContext;
use crate::{Result, cells, widgets};

fn earnings_figures(context: &PageContext, earnings: &Earnings) -> Markup {
    let occupancy = format!("{:.0}%", earnings.occupancy * 100.0);
    let hours = format!("{:.1} of {:.1} GPU-hours this month", earnings.rented_gpu_hours, earnings.gpu_hours);
    let fee = format!("{} of it is the platform's fee", context.format_money_rounded(earnings.fee_micros));
    let electricity = match earnings.electricity_micros {
        Some(cost) => format!("{} for electricity", context.format_money_rounded(cost)),
        None => "no electricity tariff is set".to_owned(),
    };
    let payback = earnings.payback_days.map(|days| format!("; pays back in {days:.0} days")).unwrap_or_default();
    html! {
        div.figures {
            (widgets::figure("Occupancy", occupancy, hours))
            (widgets::figure("Revenue", context.format_money_rounded(earnings.revenue_micros), fee))
            (widgets::figure("Profit", context.format_money_rounded(earnings.profit_micros), electricity + &payback))
        }
    }
}

fn offer_row(context: &PageContext, offer: &Offer) -> [Markup; 7] {
    let model = html! {
        @if offer.model.is_empty() { (offer.gpu) } @else { (offer.model) (widgets::gpu_kind_tag(offer.kind())) }
    };
    let state = match offer.problem.as_str() {
        "" => widgets::state_badge(if offer.is_open { "OPEN" } else { "CLOSED" }, &offer.schedule),
        problem => widgets::state_badge("NOT_LISTED", problem),
    };
    let in_use = html! {
        @if offer.gpus > 0 {
            @let taken = offer.gpus - offer.free_gpus;
            span.gauge { progress max=(offer.gpus) value=(taken) {} (taken) " of " (offer.gpus) }
        }
    };
    let question = "Withdraw this offer from all of its hosts? Rentals that have begun continue.";
    let withdraw =
        html! { @if context.is_admin() { (context.confirm_button("delete-offer", &offer.id, "Withdraw", question)) } };
    let price = context.format_money(offer.price_micros);
    cells![model, offer.host, state, in_use, price, context.format_money(offer.spot_floor_micros), withdraw]
}

fn offers_section(context: &PageContext, pool: &Pool, offers: &[Offer]) -> Markup {
    html! {
        (widgets::table(
            ["Model", "Host", "State", "In use", "Price", "Spot floor", ""],
            offers.iter().map(|offer| offer_row(context, offer)),
            "Nothing is on offer. An admin can set a price below.",
        ))
        @if context.is_admin() {
            (context.form("create-offer", "Offer", html! {
                input type="hidden" name="target" value=(pool.id);
                (widgets::text_input("Model", "gpu", "rtx4090", true))
                (widgets::text_input("Price of a GPU-hour", "price", "0.40", true))
                (widgets::text_input("Spot floor", "floor", "the price", false))
            }))
        }
    }
}

fn rentals_table(context: &PageContext, rentals: &[Rental]) -> Markup {
    let row = |rental: &Rental| {
        let gpus = html! {
            (rental.gpus.len()) " × " (rental.model)
            (widgets::tag(rental.spot, "spot"))
            (widgets::tag(rental.is_ending, "ending"))
        };
        let price = context.format_money(rental.price_micros);
        cells![
            gpus,
            link(context, &rental.host),
            price,
            widgets::format_duration_s(rental.seconds),
            widgets::relative_time(rental.end_time)
        ]
    };
    widgets::table(["GPUs", "Host", "Price", "So far", "Ends"], rentals.iter().map(row), "Nobody rents here now.")
}

async fn pool_section(context: &PageContext<'_>, pool: &Pool) -> Result<Markup> {
    let client = &context.client;
    let request = GetEarningsRequest { pool: pool.id.clone(), ..Default::default() };
    let earnings = call!(client, PoolServiceClient.get_earnings, request).await?;
    let request = ListOffersRequest { pool: pool.id.clone(), ..Default::default() };
    let offers = list!(client, OfferServiceClient.list_offers, ListOffersRequest, offers, request).await?;
    let request = ListRentalsRequest { pool: pool.id.clone(), page: None };
    let rentals = list!(client, PoolServiceClient.list_rentals, ListRentalsRequest, rentals, request).await?;
    let add_host = widgets::advice(
        "This pool has no host. To add one, create a join token, and give it to `gpucloudd host --join`:",
        &context.cli_command(&format!("join-token create --role host --pool {}", pool.name)),
    );
    Ok(html! {
        section id=(pool.id) {
            div.heading {
                h2 { (pool.name) (widgets::tag(true, &pool.visibility().as_str_name().to_lowercase())) }
                a href=(context.link_with_query("/fleet", &[("q", &pool.name)])) {
                    (widgets::plural(pool.gpus, "GPU")) " on " (widgets::plural(pool.hosts, "host"))
                }
            }
            div { @if pool.hosts == 0 { div.empty { (add_host) } } }
            (earnings_figures(context, &earnings))
            h3 { "Offers" }
            (offers_section(context, pool, &offers))
            h3 { "Rentals" }
            (rentals_table(context, &rentals))
        }
    })
}

pub async fn page(context: &PageContext<'_>) -> Result<Page> {
    let pools = list!(context.client, PoolServiceClient.list_pools, ListPoolsRequest, pools).await?;
    let credit = call!(context.client, BillingServiceClient.get_credit, GetCreditRequest {}).await?;
    let mut sections = Vec::new();
    for pool in &pools {
        if pool.provider == context.status.tenant || (pool.provider.is_empty() && context.is_operator()) {
            sections.push(pool_section(context, pool).await?);
        }
    }
    let body = html! {
        @if sections.is_empty() {
            div.empty {
                (widgets::advice(
                    "This tenant has no pool. To rent out your own machines, an admin first creates a pool:",
                    &context.cli_command("pool create garage --public"),
                ))
            }
        }
        @for section in &sections { (section) }
    };
    let unpaid = html! {
        @if credit.earnings_micros != 0 {
            span { "To be paid out: " b { (context.format_money_rounded(credit.earnings_micros)) } }
        }
    };
    Ok(Page::new("Renting out", body).with_actions(unpaid).with_slow_refresh())
}
