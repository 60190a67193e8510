use clap::{Args, Subcommand};
use gpucloud_api::v1::earnings::Source;
use gpucloud_api::v1::pool_service_client::PoolServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use gpucloud_common::money::{decimal, format_money, parse_money};
use gpucloud_common::{Invalid, invalid};

use super::{clock_time, percent, yes_or_no};
use crate::error::{Exit, Result};
use crate::output::{self, Fields, Show};
use crate::session::Session;
use crate::tenant::{self, but_none};

#[derive(Args)]
pub struct Settings {
    /// Let every tenant rent in it
    #[arg(long)]
    public: bool,
    /// Let only the tenants of --share-with rent in it, as a new pool does
    #[arg(long, conflicts_with = "public")]
    private: bool,
    /// The tenants that may rent in it although it is not public; none undoes it
    #[arg(long, value_name = "TENANTS", value_delimiter = ',')]
    share_with: Option<Vec<String>>,
    /// What you pay for a kWh, for `pool earnings`
    #[arg(long, value_name = "PRICE", value_parser = parse_money, allow_hyphen_values = true)]
    tariff: Option<i64>,
    /// What its machines cost you, for `pool earnings`
    #[arg(long, value_name = "AMOUNT", value_parser = parse_money, allow_hyphen_values = true)]
    hardware_cost: Option<i64>,
}

impl Settings {
    fn given(self) -> PoolSettings {
        PoolSettings {
            public: (self.public || self.private).then_some(self.public),
            shared_with: self.share_with.map(|names| Strings { values: but_none(names) }),
            tariff_micros: self.tariff,
            hardware_cost_micros: self.hardware_cost,
        }
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Add a pool; machines then join it with `join-token create --role host --pool NAME`
    Create {
        name: String,
        #[command(flatten)]
        settings: Settings,
    },
    /// List your pools, and those that you may rent in
    #[command(visible_alias = "ls")]
    List,
    /// Show a pool, and to its provider why any GPUs are not listed
    Get { pool: String },
    /// Change who may rent in a pool, or what it costs you; rentals that have begun go on
    Update {
        pool: String,
        #[command(flatten)]
        settings: Settings,
        /// Let the tenants that you have evicted rent again
        #[arg(long)]
        readmit: bool,
    },
    /// Delete a pool that has no host left, and its offers
    #[command(visible_alias = "rm")]
    Delete { pool: String },
    /// List what is rented in your pool now
    Rentals {
        /// [default: your only one]
        pool: Option<String>,
    },
    /// End a rental for abuse, and bar its tenant; this lowers your reliability
    Evict {
        pool: String,
        /// An id from `pool rentals`
        rental: String,
        /// The renter sees it
        #[arg(long)]
        reason: String,
    },
    /// Show occupancy, revenue, electricity, and the time to pay the hardware back
    Earnings {
        /// [default: your only one]
        pool: Option<String>,
        #[command(flatten)]
        period: super::Period,
        /// What its machines drew in that period, by your meter [default: an estimate]
        #[arg(long, value_name = "N", value_parser = parse_kwh, allow_hyphen_values = true)]
        kwh: Option<f64>,
    },
}

fn parse_kwh(text: &str) -> std::result::Result<f64, Invalid> {
    Ok(parse_money(text.to_lowercase().trim_end_matches("kwh"))? as f64 / gpucloud_common::money::UNIT as f64)
}

async fn all(Session { client, .. }: &Session) -> Result<Vec<Pool>> {
    Ok(list!(client, PoolServiceClient.list_pools, ListPoolsRequest, pools).await?)
}

async fn get(Session { client, .. }: &Session, pool: String) -> Result<Pool> {
    Ok(call!(client, PoolServiceClient.get_pool, GetPoolRequest { pool }).await?)
}

async fn named_or_only(session: &Session, name: Option<String>) -> Result<String> {
    if let Some(name) = name {
        return Ok(name);
    }
    let tenant = tenant::get(session, String::new()).await?.name;
    let mut own: Vec<_> =
        all(session).await?.into_iter().filter(|it| it.provider == tenant).map(|it| it.name).collect();
    match own.len() {
        1 => Ok(own.remove(0)),
        0 => Err(invalid!("the tenant {tenant} has no pool; name one, or see `gcloudctl pool create`").into()),
        _ => Err(invalid!("name one of your pools: {}", own.join(", ")).into()),
    }
}

pub async fn run(command: Command, session @ Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::Create { name, settings } => {
            let request = CreatePoolRequest { name, settings: Some(settings.given()) };
            let pool = call!(client, PoolServiceClient.create_pool, request).await?;
            output.one(&pool)?;
            if !output.is_json() {
                eprintln!("Add a machine with: gcloudctl join-token create --role host --pool {}", pool.name);
            }
            Ok(())
        }
        Command::List => output.list(&all(session).await?, ""),
        Command::Get { pool } => output.one(&get(session, pool).await?),
        Command::Update { pool, settings, readmit } => {
            let settings = Some(settings.given()).filter(|it| *it != PoolSettings::default());
            if settings.is_none() && !readmit {
                return Err(Exit::Usage.because("nothing to change; give --public, --share-with or another flag"));
            }
            let request = UpdatePoolRequest { pool, settings, readmit };
            output.one(&call!(client, PoolServiceClient.update_pool, request).await?)
        }
        Command::Delete { pool } => {
            let Pool { id, name, .. } = get(session, pool).await?;
            output.confirm(&format!("delete the pool {name}, with its offers and join tokens"))?;
            let deleted = call!(client, PoolServiceClient.delete_pool, DeletePoolRequest { pool: id }).await?;
            output.json_or(&deleted, || Ok(()))
        }
        Command::Rentals { pool } => {
            let request = ListRentalsRequest { pool: named_or_only(session, pool).await?, page: None };
            let rentals = list!(client, PoolServiceClient.list_rentals, ListRentalsRequest, rentals, request);
            output.list(&rentals.await?, "Nothing is rented now.")
        }
        Command::Evict { pool, rental, reason } => {
            output.confirm(&format!("stop {rental}, bar its tenant from {pool}, and lower your reliability"))?;
            let request = EvictRentalRequest { pool, rental, reason };
            output.one(&call!(client, PoolServiceClient.evict_rental, request).await?)
        }
        Command::Earnings { pool, period, kwh } => {
            let request = GetEarningsRequest { pool: named_or_only(session, pool).await?, period: period.given(), kwh };
            output.one(&call!(client, PoolServiceClient.get_earnings, request).await?)
        }
    }
}

impl Show for Pool {
    fn row(&self) -> Fields {
        vec![
            ("Name", self.name.clone()),
            ("Provider", if self.provider.is_empty() { "the operator" } else { &self.provider }.to_owned()),
            ("Visibility", self.visibility().as_str_name().to_lowercase()),
            ("Hosts", self.hosts.to_string()),
            ("GPUs", self.gpus.to_string()),
        ]
    }

    fn details(&self) -> Fields {
        let if_any = |micros| if micros == 0 { String::new() } else { decimal(micros) };
        let more = vec![
            ("Id", self.id.clone()),
            ("Shared with", self.shared_with.join(", ")),
            ("Barred tenants", if self.barred_tenants == 0 { String::new() } else { self.barred_tenants.to_string() }),
            ("Tariff for a kWh", if_any(self.tariff_micros)),
            ("Hardware cost", if_any(self.hardware_cost_micros)),
        ];
        [self.row(), more, self.problems.iter().map(|problem| ("Not listed", problem.clone())).collect()].concat()
    }
}

impl Show for Rental {
    fn row(&self) -> Fields {
        vec![
            ("Id", self.id.clone()),
            ("Host", self.host.clone()),
            ("Model", self.model.clone()),
            ("GPUs", self.gpus.join(",")),
            ("Spot", yes_or_no(self.spot)),
            ("Price", format_money(self.price_micros, &self.currency)),
            ("Billed", clock_time(self.seconds.into())),
            ("Ends", if self.is_ending { "now".to_owned() } else { output::time(self.end_time) }),
        ]
    }
}

impl Show for Earnings {
    fn row(&self) -> Fields {
        let money = |micros| format_money(micros, &self.currency);
        let source = if self.kwh_source() == Source::Measured { "measured" } else { "estimated" };
        let electricity = self.electricity_micros.map_or("no --tariff is set".to_owned(), money);
        let payback = match self.payback_days {
            Some(days) => format!("{:.0} days at this rate", days.ceil()),
            None if self.profit_micros > 0 => "no --hardware-cost is set".to_owned(),
            None => "never at this rate".to_owned(),
        };
        let Self { rented_gpu_hours: rented, own_gpu_hours: own, gpu_hours: all, .. } = self;
        vec![
            ("Pool", self.pool.clone()),
            ("From", output::time(self.start_time)),
            ("To", output::time(self.end_time)),
            ("Occupancy", format!("{} ({rented:.2} of {all:.2} GPU-hours rented)", percent(self.occupancy))),
            ("Own use", format!("{own:.2} GPU-hours")),
            ("Revenue", money(self.revenue_micros)),
            ("Platform's fee", money(self.fee_micros)),
            ("Electricity", format!("{electricity} ({:.3} kWh, {source})", self.kwh)),
            ("Profit", money(self.profit_micros)),
            ("Payback", payback),
        ]
    }
}
