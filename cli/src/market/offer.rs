//! `gcloudctl offer`. An offer is a provider's price and terms for some of its GPUs.

use clap::{Args, Subcommand, ValueEnum};
use gpucloud_api::v1::gpu::Cleaned;
use gpucloud_api::v1::list_offers_request::Order;
use gpucloud_api::v1::offer_service_client::OfferServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use gpucloud_common::Invalid;
use gpucloud_common::money::{ALL_BP, format_money, parse_money, parse_percent};
use gpucloud_common::units::{format_mib, parse_mib};
use jiff::tz::TimeZone;

use super::format_percent;
use crate::error::{Exit, Result};
use crate::flags::{self, empty_if_none, parse_count, without_none};
use crate::output::{self, Fields, Show, yes_or_no};
use crate::session::Session;

#[derive(Args)]
pub struct TermsFlags {
    /// What an on-demand VM pays for each GPU-hour, such as 0.40
    #[arg(long, value_parser = parse_money, allow_hyphen_values = true)]
    price: Option<i64>,
    /// The least that a spot VM pays for each GPU-hour [default: the price]
    #[arg(long, value_name = "PRICE", value_parser = parse_money, allow_hyphen_values = true)]
    spot_floor: Option<i64>,
    /// The price for each GiB-month of a renter's disks, whether the VM runs or not [default: 0]
    #[arg(long, value_name = "PRICE", value_parser = parse_money, allow_hyphen_values = true)]
    disk_price: Option<i64>,
    /// Rent out only at these times, and only to spot VMs, such as 'mon-fri 18:00-08:00; sat,sun'; `none` removes the
    /// schedule
    #[arg(long)]
    schedule: Option<String>,
    /// The time zone of --schedule and --end, such as Europe/Berlin [default: this machine's]
    #[arg(long, value_name = "ZONE", visible_alias = "timezone")]
    time_zone: Option<String>,
    /// When the offer ends: its last day, such as 2030-06-30, or a time; `none` removes the end
    #[arg(long, value_name = "DATE", visible_alias = "until")]
    end: Option<String>,
    /// Offer only these hosts or GPUs of the pool; `none` offers all of them again
    #[arg(long, value_name = "HOST[/ADDRESS]", value_delimiter = ',')]
    only: Option<Vec<String>>,
}

impl TermsFlags {
    fn into_api(self) -> OfferTerms {
        OfferTerms {
            price_micros: self.price,
            spot_floor_micros: self.spot_floor,
            disk_price_micros: self.disk_price,
            schedule: self.schedule.map(empty_if_none),
            time_zone: self.time_zone,
            end: self.end.map(empty_if_none),
            only: self.only.map(|entries| Strings { values: without_none(entries) }),
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum ScrubLevel {
    Reset = Cleaned::Reset as isize,
    Scrubbed = Cleaned::Scrubbed as isize,
    Verified = Cleaned::Verified as isize,
}

#[derive(Clone, Copy, ValueEnum)]
enum SortColumn {
    Price = Order::Price as isize,
    Model = Order::Model as isize,
    #[value(alias = "memory")]
    Vram = Order::Vram as isize,
    LinkWidth = Order::LinkWidth as isize,
    Nvlink = Order::Nvlink as isize,
    Scrub = Order::Cleaned as isize,
    Reliability = Order::Reliability as isize,
}

#[derive(Args)]
pub struct SearchFlags {
    /// Show only this pool's offers
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    /// The GPU model, and how many one host must have, such as a6000x4 or 'a100|h100'
    #[arg(long, value_name = "SPEC")]
    gpu: Option<String>,
    /// The least memory that each GPU must have, such as 24G
    #[arg(long, value_name = "SIZE", value_parser = parse_mib)]
    min_vram: Option<u32>,
    /// Filter and sort by the lowest spot price, instead of the on-demand price
    #[arg(long)]
    spot: bool,
    /// The highest price for each GPU-hour
    #[arg(long, value_name = "PRICE", value_parser = parse_money, allow_hyphen_values = true)]
    max_price: Option<i64>,
    /// The minimum number of PCIe lanes, such as 16
    #[arg(long, value_name = "N", value_parser = |text: &str| parse_count(text.trim_start_matches('x')))]
    min_link_width: Option<u32>,
    /// Show only GPUs with NVLink
    #[arg(long)]
    nvlink: bool,
    /// How well a GPU must be cleaned between tenants
    #[arg(long, value_name = "LEVEL")]
    min_scrub: Option<ScrubLevel>,
    /// The host's minimum reliability, such as 99% or 0.99
    #[arg(long, value_name = "PART", value_parser = parse_fraction)]
    min_reliability: Option<f64>,
    /// The column to sort by; the cheapest or the best offer comes first
    #[arg(long, value_name = "BY", default_value = "price")]
    sort: SortColumn,
}

/// Parses a fraction. A number up to 1 is taken as it is, and any other number as a percentage.
fn parse_fraction(text: &str) -> std::result::Result<f64, Invalid> {
    match text.trim().replace(',', ".").parse() {
        Ok(fraction @ 0.0..=1.0) => Ok(fraction),
        _ => Ok(f64::from(parse_percent(text)?) / f64::from(ALL_BP)),
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Put GPUs of your pool up for rent
    Create {
        /// The pool whose GPUs to offer
        #[arg(long, value_name = "NAME")]
        pool: String,
        /// The GPU model or family to offer, such as rtx4090 or a100
        #[arg(long, value_name = "MODEL")]
        gpu: String,
        #[command(flatten)]
        terms_flags: TermsFlags,
    },
    /// Find GPUs to rent, one row for each offer and host
    #[command(visible_alias = "ls")]
    List(SearchFlags),
    /// Show an offer
    Get {
        /// The offer's id, from `gcloudctl offer list`
        offer: String,
    },
    /// Change an offer; rentals that have begun keep their terms
    Update {
        /// The offer's id, from `gcloudctl offer list`
        offer: String,
        #[command(flatten)]
        terms_flags: TermsFlags,
    },
    /// Withdraw an offer; rentals that have begun continue
    #[command(visible_alias = "rm")]
    Delete {
        /// The offer's id, from `gcloudctl offer list`
        offer: String,
    },
}

pub async fn run(command: Command, Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::Create { pool, gpu, terms_flags } => {
            let mut terms = terms_flags.into_api();
            terms.time_zone = terms.time_zone.or_else(|| TimeZone::system().iana_name().map(str::to_owned));
            let request = CreateOfferRequest { pool, gpu, terms: Some(terms) };
            output.print_one(&call!(client, OfferServiceClient.create_offer, request).await?)
        }
        Command::List(search) => {
            let request = ListOffersRequest {
                page: None,
                pool: search.pool.unwrap_or_default(),
                gpu: search.gpu.unwrap_or_default(),
                min_vram_mib: search.min_vram,
                spot: search.spot,
                max_price_micros: search.max_price,
                min_link_width: search.min_link_width,
                nvlink: search.nvlink,
                min_cleaned: search.min_scrub.map_or(0, |level| level as i32),
                min_reliability: search.min_reliability,
                order: search.sort as i32,
            };
            let offers = list!(client, OfferServiceClient.list_offers, ListOffersRequest, offers, request);
            output.print_list(&offers.await?, "No offer matches.")
        }
        Command::Get { offer } => {
            output.print_one(&call!(client, OfferServiceClient.get_offer, GetOfferRequest { offer }).await?)
        }
        Command::Update { offer, terms_flags } => {
            let terms = flags::unless_default(terms_flags.into_api());
            if terms.is_none() {
                return Err(Exit::Usage.because("nothing to change; give --price, --end or another flag"));
            }
            output
                .print_one(&call!(client, OfferServiceClient.update_offer, UpdateOfferRequest { offer, terms }).await?)
        }
        Command::Delete { offer } => {
            output.confirm(&format!("withdraw the offer {offer}"))?;
            let deleted = call!(client, OfferServiceClient.delete_offer, DeleteOfferRequest { offer }).await?;
            output.print_if_json(&deleted)
        }
    }
}

impl Show for Offer {
    fn row(&self) -> Fields {
        let money = |micros| format_money(micros, &self.currency);
        let if_listed = |value: String| if self.problem.is_empty() { value } else { String::new() };
        let free = if !self.problem.is_empty() {
            "not listed".to_owned()
        } else if !self.is_open {
            "closed now".to_owned()
        } else {
            format!("{} of {}", self.free_gpus, self.gpus)
        };
        let scrub = Some(self.cleaned()).filter(|level| *level != Cleaned::Unspecified);
        let model = format!("{} ({})", self.model, crate::gpu::kind_name(self.kind()));
        vec![
            ("Pool", self.pool.clone()),
            ("Host", self.host.clone()),
            ("Model", if self.model.is_empty() { self.gpu.clone() } else { model }),
            ("Memory", if_listed(format_mib(self.vram_mib))),
            ("Free", free),
            ("Price", if self.schedule.is_empty() { money(self.price_micros) } else { "spot only".to_owned() }),
            ("Spot", money(self.spot_floor_micros)),
            ("Link", self.link_width.map(|lanes| format!("x{lanes}")).unwrap_or_default()),
            ("NVLink", if_listed(yes_or_no(self.nvlink))),
            ("Scrub", scrub.map(|level| level.as_str_name().to_lowercase()).unwrap_or_default()),
            ("Reliability", self.reliability.map(format_percent).unwrap_or_default()),
            ("Ends", output::format_time(self.end_time)),
            ("Id", self.id.clone()),
        ]
    }

    fn details(&self) -> Fields {
        let money = |micros| format_money(micros, &self.currency);
        let schedule =
            if self.schedule.is_empty() { String::new() } else { format!("{} ({})", self.schedule, self.time_zone) };
        let more = vec![
            ("Disk, for a GiB-month", money(self.disk_price_micros)),
            ("Winning bid", self.winning_bid_micros.map(money).unwrap_or_default()),
            ("Schedule", schedule),
            ("Only", self.only.join(", ")),
            ("Not listed", self.problem.clone()),
        ];
        [self.row(), more].concat()
    }
}
