use gpucloud_api::v1::offer_service_client::OfferServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::call;
use gpucloud_common::invalid;
use gpucloud_common::schedule::{Schedule, parse_end, time_zone};
use jiff::tz::TimeZone;

use super::{Calls, Declared, Update, declare, pool};
use crate::job::{Job, Result};
use crate::kind::{Kind, PRICE};
use crate::meaning::Fault;
use crate::object;
use crate::schema::{optional, required};
use crate::value::{Object, Value};

pub fn declared() -> Declared {
    let schedule = Kind::Text(|text| match text.trim() {
        "" => Ok(String::new()),
        text => Schedule::parse(text).map(|_| text.to_owned()),
    });
    let zone = Kind::Text(|name| Ok(time_zone(name.trim())?.iana_name().unwrap_or("UTC").to_owned()));
    let attributes = vec![
        required("pool", Kind::Reference, "Whose GPUs it offers.").fixed(),
        required("gpu", Kind::Model, "A model or a family, such as `rtx4090` or `a100`.").fixed(),
        optional("price", PRICE, "For each GPU-hour on demand. With a schedule, `spot_floor` is enough.")
            .derived(|wanted| if wanted["schedule"].is_null() { Value::Null } else { wanted["spot_floor"].clone() }),
        optional("spot_floor", PRICE, "The least for each GPU-hour of a spot VM. The price by default.")
            .derived(|wanted| wanted["price"].clone()),
        optional("disk_price", PRICE, "For each GiB and month, running or not.").or(0),
        optional("schedule", schedule, "Only at these times, and only to spot VMs, as `mon-fri 18:00-08:00; sat,sun`."),
        optional("time_zone", zone, "Of the schedule and the end.").or("UTC"),
        optional("end", Kind::End, "The last day, as `2030-06-30`, or a time."),
        optional("only", Kind::set_of(Kind::Reference), "Only these of the pool, each as `HOST` or `HOST/ADDRESS`."),
    ];
    let about = "The terms on which GPUs of a pool are for rent. Rentals that have begun keep theirs.";
    declare(("offer", pool::EXAMPLE), about, attributes, Terms)
}

fn terms(wanted: &Object) -> OfferTerms {
    let [price_micros, spot_floor_micros, disk_price_micros] =
        ["price", "spot_floor", "disk_price"].map(|it| wanted[it].int());
    let [schedule, time_zone, end] = ["schedule", "time_zone", "end"].map(|it| Some(wanted.text(it)));
    let only = Some(Strings { values: wanted["only"].texts() });
    OfferTerms { price_micros, spot_floor_micros, disk_price_micros, schedule, time_zone, end, only }
}

struct Terms;

#[tonic::async_trait(?Send)]
impl Calls for Terms {
    fn check(&self, wanted: &Object) -> Result<(), Fault> {
        match (&wanted["price"], &wanted["spot_floor"]) {
            (Value::Null, _) => Err(("price", invalid!("an offer needs one, or with a schedule a spot_floor"))),
            (Value::Int(price), Value::Int(floor)) if floor > price => {
                Err(("spot_floor", invalid!("it is above the price")))
            }
            _ => Ok(()),
        }
    }

    async fn review(&self, _: &Job<'_>, wanted: &Object, changed: &[&str]) -> Result<(), Fault> {
        match &wanted["end"] {
            Value::Text(end) if changed.contains(&"end") => {
                parse_end(end, &TimeZone::UTC, jiff::Timestamp::now().as_millisecond())
                    .map(drop)
                    .map_err(|it| ("end", it))
            }
            _ => Ok(()),
        }
    }

    async fn create(&self, job: &Job<'_>, wanted: &Object) -> Result<Object> {
        let request =
            CreateOfferRequest { pool: wanted.text("pool"), gpu: wanted.text("gpu"), terms: Some(terms(wanted)) };
        Ok(object! { "id": call!(job.client, OfferServiceClient.create_offer, request).await?.id })
    }

    async fn read(&self, job: &Job<'_>, meant: &Object) -> Result<Object> {
        let it = call!(job.client, OfferServiceClient.get_offer, GetOfferRequest { offer: meant.text("id") }).await?;
        Ok(object! {
            "pool": it.pool,
            "gpu": it.gpu,
            "price": it.price_micros,
            "spot_floor": it.spot_floor_micros,
            "disk_price": it.disk_price_micros,
            "schedule": it.schedule,
            "time_zone": it.time_zone,
            "end": it.end_time,
            "only": it.only,
        })
    }

    async fn update(&self, job: &Job<'_>, update: &Update<'_>) -> Result {
        let mut terms = terms(update.new);
        // The end may have passed, and a host may have left.
        terms.end.take_if(|_| !update.has(&["end"]));
        terms.only.take_if(|_| !update.has(&["only"]));
        let request = UpdateOfferRequest { offer: update.new.text("id"), terms: Some(terms) };
        call!(job.client, OfferServiceClient.update_offer, request).await.map(drop)
    }

    async fn delete(&self, job: &Job<'_>, meant: &Object) -> Result {
        call!(job.client, OfferServiceClient.delete_offer, DeleteOfferRequest { offer: meant.text("id") })
            .await
            .map(drop)
    }

    fn import_form(&self) -> &'static str {
        "[TENANT/]ID"
    }
}
