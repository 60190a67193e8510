//! The resource `gpucloud_reservation`.

use gpucloud_api::v1::reservation_service_client::ReservationServiceClient;
use gpucloud_api::v1::{CreateReservationRequest, DeleteReservationRequest, GetReservationRequest};
use gpucloud_api::{Timestamp, timestamp};
use gpucloud_client::call;
use gpucloud_common::text::quoted;
use gpucloud_common::{Invalid, invalid};
use tonic::Code;

use super::{ResourceApi, ResourceType, declare};
use crate::kind::{Kind, NAME, TEXT};
use crate::object;
use crate::operation::{Operation, Result};
use crate::schema::{optional, output, required};
use crate::value::{Object, Value};

/// A time must have its offset, so that a plan does not depend on the machine that makes it.
fn normalize_time(text: &str) -> Result<String, Invalid> {
    let time = text
        .trim()
        .parse::<jiff::Timestamp>()
        .ok()
        .and_then(|time| jiff::Timestamp::from_second(time.as_second()).ok());
    time.map(|time| time.to_string())
        .ok_or_else(|| invalid!("{} is not a time such as 2026-03-31T18:00:00+02:00", quoted(text)))
}

fn to_api_time(normalized: &Value) -> Option<Timestamp> {
    Some(timestamp(normalized.text().parse::<jiff::Timestamp>().ok()?.as_millisecond()))
}

pub fn resource_type() -> ResourceType {
    let attributes = vec![
        required("name", NAME, "The reservation's name.").requires_replace(),
        required("gpu", Kind::Gpu, "The GPU model and count, such as `a6000x4`. They are on one host.")
            .requires_replace(),
        optional("user", Kind::Reference, "The user who holds the reservation. Defaults to the whole tenant.")
            .requires_replace(),
        optional("from", Kind::Text(normalize_time), "The start, in RFC 3339 format. Defaults to now.")
            .unreadable()
            .requires_replace(),
        required("until", Kind::Text(normalize_time), "The end, in RFC 3339 format.").requires_replace(),
        output("host", TEXT, "The host that has the GPUs."),
    ];
    let description = "GPUs that are guaranteed to a user or a tenant for a period. Once the period is over, the resource \
                       stays in the state, and nothing is planned for it.";
    declare("reservation", description, include_str!("../../examples/reservation.tf"), attributes, ReservationApi)
}

struct ReservationApi;

#[tonic::async_trait(?Send)]
impl ResourceApi for ReservationApi {
    async fn create(&self, operation: &Operation<'_>, wanted: &Object) -> Result<Object> {
        let request = CreateReservationRequest {
            name: wanted.text("name"),
            gpu: wanted.text("gpu"),
            user: wanted.text("user"),
            start_time: to_api_time(&wanted["from"]),
            end_time: to_api_time(&wanted["until"]),
        };
        Ok(object! { "id": call!(operation.client, ReservationServiceClient.create_reservation, request).await?.id })
    }

    /// `from` is not read, because the cloud stores a start in the past as the time of the creation.
    async fn read(&self, operation: &Operation<'_>, current: &Object) -> Result<Object> {
        let is_over =
            to_api_time(&current["until"]).is_some_and(|end| end.seconds <= jiff::Timestamp::now().as_second());
        let request = GetReservationRequest { reservation: current.text("id") };
        match call!(operation.client, ReservationServiceClient.get_reservation, request).await {
            // Otherwise Terraform would try to make the reservation again, in the past.
            Err(missing) if missing.code() == Code::NotFound && is_over => Ok(object! { "id": current.text("id") }),
            Err(failure) => Err(failure),
            Ok(found) => Ok(object! {
                "id": found.id,
                "name": found.name,
                "gpu": found.gpu_request.unwrap_or_default().spec(),
                "user": found.user,
                "until": found.end_time,
                "host": found.host,
            }),
        }
    }

    async fn delete(&self, operation: &Operation<'_>, current: &Object) -> Result {
        let request = DeleteReservationRequest { reservation: current.text("id") };
        call!(operation.client, ReservationServiceClient.delete_reservation, request).await.map(drop)
    }
}
