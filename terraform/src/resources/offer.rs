//! The resource `gpucloud_offer`: a provider's price and terms for some of its GPUs.

use gpucloud_api::v1::offer_service_client::OfferServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::call;
use gpucloud_common::invalid;
use gpucloud_common::schedule::{Schedule, parse_end, time_zone};
use jiff::tz::TimeZone;

use super::{ResourceApi, ResourceType, Update, declare, pool};
use crate::kind::{Kind, PRICE};
use crate::normalize::AttributeError;
use crate::object;
use crate::operation::{Operation, Result};
use crate::schema::{optional, required};
use crate::value::{Object, Value};

pub fn resource_type() -> ResourceType {
    let schedule = Kind::Text(|text| match text.trim() {
        "" => Ok(String::new()),
        text => Schedule::parse(text).map(|_| text.to_owned()),
    });
    let zone = Kind::Text(|name| Ok(time_zone(name.trim())?.iana_name().unwrap_or("UTC").to_owned()));
    let attributes = vec![
        required("pool", Kind::Reference, "The pool whose GPUs are offered.").requires_replace(),
        required("gpu", Kind::Model, "The GPU model or family to offer, such as `rtx4090` or `a100`.")
            .requires_replace(),
        optional(
            "price",
            PRICE,
            "What an on-demand VM pays for each GPU-hour. With a schedule, `spot_floor` is enough.",
        )
        .derived(|wanted| if wanted["schedule"].is_null() { Value::Null } else { wanted["spot_floor"].clone() }),
        optional("spot_floor", PRICE, "The least that a spot VM pays for each GPU-hour. Defaults to `price`.")
            .derived(|wanted| wanted["price"].clone()),
        optional("disk_price", PRICE, "The price for each GiB-month of a renter's disks, whether the VM runs or not.")
            .default_value(0),
        optional(
            "schedule",
            schedule,
            "Rents out only at these times, and only to spot VMs, such as `mon-fri 18:00-08:00; sat,sun`.",
        ),
        optional("time_zone", zone, "The time zone of `schedule` and `end`.").default_value("UTC"),
        optional("end", Kind::End, "When the offer ends: its last day, such as `2030-06-30`, or a time."),
        optional(
            "only",
            Kind::set_of(Kind::Reference),
            "Offers only these hosts or GPUs of the pool, each as `HOST` or `HOST/ADDRESS`.",
        ),
    ];
    let description = "The terms on which GPUs of a pool are for rent. Rentals that have begun keep their terms.";
    declare("offer", description, pool::EXAMPLE, attributes, OfferApi)
}

fn terms(wanted: &Object) -> OfferTerms {
    let [price_micros, spot_floor_micros, disk_price_micros] =
        ["price", "spot_floor", "disk_price"].map(|name| wanted[name].int());
    let [schedule, time_zone, end] = ["schedule", "time_zone", "end"].map(|name| Some(wanted.text(name)));
    let only = Some(Strings { values: wanted["only"].texts() });
    OfferTerms { price_micros, spot_floor_micros, disk_price_micros, schedule, time_zone, end, only }
}

struct OfferApi;

#[tonic::async_trait(?Send)]
impl ResourceApi for OfferApi {
    fn validate(&self, wanted: &Object) -> Result<(), AttributeError> {
        match (&wanted["price"], &wanted["spot_floor"]) {
            (Value::Null, _) => Err(("price", invalid!("an offer needs a price, or else a schedule and a spot_floor"))),
            (Value::Int(price), Value::Int(floor)) if floor > price => {
                Err(("spot_floor", invalid!("it is above the price")))
            }
            _ => Ok(()),
        }
    }

    async fn check_plan(&self, _: &Operation<'_>, wanted: &Object, changed: &[&str]) -> Result<(), AttributeError> {
        match &wanted["end"] {
            Value::Text(end) if changed.contains(&"end") => {
                let now_ms = jiff::Timestamp::now().as_millisecond();
                parse_end(end, &TimeZone::UTC, now_ms).map(drop).map_err(|error| ("end", error))
            }
            _ => Ok(()),
        }
    }

    async fn create(&self, operation: &Operation<'_>, wanted: &Object) -> Result<Object> {
        let request =
            CreateOfferRequest { pool: wanted.text("pool"), gpu: wanted.text("gpu"), terms: Some(terms(wanted)) };
        Ok(object! { "id": call!(operation.client, OfferServiceClient.create_offer, request).await?.id })
    }

    async fn read(&self, operation: &Operation<'_>, current: &Object) -> Result<Object> {
        let offer =
            call!(operation.client, OfferServiceClient.get_offer, GetOfferRequest { offer: current.text("id") })
                .await?;
        Ok(object! {
            "pool": offer.pool,
            "gpu": offer.gpu,
            "price": offer.price_micros,
            "spot_floor": offer.spot_floor_micros,
            "disk_price": offer.disk_price_micros,
            "schedule": offer.schedule,
            "time_zone": offer.time_zone,
            "end": offer.end_time,
            "only": offer.only,
        })
    }

    async fn update(&self, operation: &Operation<'_>, update: &Update<'_>) -> Result {
        let mut terms = terms(update.new);
        // These two are sent only when they change, because the old end may have passed, and a listed host may have
        // left.
        if !update.changes_any(&["end"]) {
            terms.end = None;
        }
        if !update.changes_any(&["only"]) {
            terms.only = None;
        }
        let request = UpdateOfferRequest { offer: update.new.text("id"), terms: Some(terms) };
        call!(operation.client, OfferServiceClient.update_offer, request).await.map(drop)
    }

    async fn delete(&self, operation: &Operation<'_>, current: &Object) -> Result {
        let request = DeleteOfferRequest { offer: current.text("id") };
        call!(operation.client, OfferServiceClient.delete_offer, request).await.map(drop)
    }

    fn import_id_format(&self) -> &'static str {
        "[TENANT/]ID"
    }
}
