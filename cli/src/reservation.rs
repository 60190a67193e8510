//! `gcloudctl reservation`, which guarantees GPUs to a user or a tenant for a period.

use clap::Subcommand;
use gpucloud_api::timestamp;
use gpucloud_api::v1::reservation_service_client::ReservationServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use gpucloud_common::schedule::{parse_end, parse_time};
use jiff::tz::TimeZone;

use crate::error::Result;
use crate::output::{self, Fields, Show};
use crate::session::Session;

#[derive(Subcommand)]
pub enum Command {
    /// Reserve GPUs on one host; this is refused unless they are sure to be free then; admins only
    Create {
        /// A name for the reservation, of lower-case letters, digits and hyphens
        name: String,
        /// The GPU model and count, such as a6000x4
        #[arg(long, value_name = "SPEC")]
        gpu: String,
        /// The start, such as +2h, 2026-03-31 or "2026-03-31 09:00", in this machine's time zone
        #[arg(long, value_name = "TIME", default_value = "now")]
        from: String,
        /// The end, in the same forms; +8h counts from the start, and a date includes that whole day
        #[arg(long, value_name = "TIME")]
        until: String,
        /// Reserve the GPUs for this user [default: the whole tenant]
        #[arg(long, value_name = "NAME")]
        user: Option<String>,
    },
    /// List the tenant's reservations that have not ended
    #[command(visible_alias = "ls")]
    List,
    /// Show a reservation and its GPUs
    Get {
        /// The reservation's name or id
        reservation: String,
    },
    /// Give a reservation up; the VMs that use it keep running
    #[command(visible_alias = "rm")]
    Delete {
        /// The reservation's name or id
        reservation: String,
    },
}

pub async fn run(command: Command, session @ Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::Create { name, gpu, from, until, user } => {
            let zone = TimeZone::system();
            let now_ms = jiff::Timestamp::now().as_millisecond();
            let from_ms = parse_time(&from, &zone, now_ms)?;
            let until = until.trim();
            let until_ms = if until.starts_with('+') {
                parse_time(until, &zone, from_ms.max(now_ms))?
            } else {
                parse_end(until, &zone, now_ms)?
            };
            let request = CreateReservationRequest {
                name,
                gpu,
                user: user.unwrap_or_default(),
                start_time: Some(timestamp(from_ms)),
                end_time: Some(timestamp(until_ms)),
            };
            output.print_one(&call!(client, ReservationServiceClient.create_reservation, request).await?)
        }
        Command::List => {
            let if_empty = "There is no reservation. Make one: gcloudctl reservation create NAME --gpu any --until +8h";
            session
                .print_tenants_list(if_empty, async |client| {
                    list!(client, ReservationServiceClient.list_reservations, ListReservationsRequest, reservations)
                        .await
                })
                .await
        }
        Command::Get { reservation } => {
            let request = GetReservationRequest { reservation };
            output.print_one(&call!(client, ReservationServiceClient.get_reservation, request).await?)
        }
        Command::Delete { reservation } => {
            output.confirm(&format!("give up the reservation {reservation}"))?;
            let request = DeleteReservationRequest { reservation };
            output.print_if_json(&call!(client, ReservationServiceClient.delete_reservation, request).await?)
        }
    }
}

impl Show for Reservation {
    fn row(&self) -> Fields {
        vec![
            ("Name", self.name.clone()),
            ("GPUs", self.gpu_request.clone().unwrap_or_default().to_string()),
            ("For", if self.user.is_empty() { "the tenant".to_owned() } else { self.user.clone() }),
            ("From", output::format_time(self.start_time)),
            ("Until", output::format_time(self.end_time)),
            ("In use", self.used_gpus.to_string()),
            ("Host", self.host.clone()),
            ("Problem", self.problem.clone()),
        ]
    }

    fn details(&self) -> Fields {
        [self.row(), vec![("Addresses", self.gpus.join(", ")), ("Id", self.id.clone())]].concat()
    }
}
