//! Works out what a pool has earned in a period, what its electricity has cost, and when its hardware pays back.

use std::ops::Range;

use gpucloud_api::v1::earnings::Source;
use gpucloud_api::v1::{Earnings, GetEarningsRequest};
use gpucloud_api::{timestamp, unix_ms};
use gpucloud_common::period::DAY_MS;
use gpucloud_state::proto::LedgerRow;
use gpucloud_state::{HOUR_MS, Host, Pool};
use tonic::Status;

use super::ledger_reader::LedgerReader;
use crate::services::request::Call;

const MAX_KWH: f64 = 1e9;

#[derive(Default)]
struct Totals {
    /// When the pool first had a host within the period.
    start_ms: i64,
    /// The end of the period, or the present if that is earlier.
    end_ms: i64,
    /// The GPU-hours that the pool's present hosts could have served.
    available_gpu_hours: f64,
    rented_gpu_hours: f64,
    own_gpu_hours: f64,
    /// An estimate from the ratings: the hosts at rest, plus what the GPUs add while a VM holds them.
    watt_hours: f64,
    revenue_micros: i64,
    fee_micros: i64,
}

impl Call<GetEarningsRequest> {
    pub(super) async fn compute_earnings(&self) -> Result<Earnings, Status> {
        let measured_kwh = self.message.kwh;
        if measured_kwh.is_some_and(|kwh| !(0.0..=MAX_KWH).contains(&kwh)) {
            return Err(Status::invalid_argument(format!("--kwh must be from 0 to {MAX_KWH}")));
        }
        let now_ms = self.leader.now_ms();
        let period = self.message.period.clone().unwrap_or_default().resolve(now_ms)?;
        let end_ms = now_ms.clamp(period.start, period.end);
        let mut totals = Totals { start_ms: end_ms, end_ms, ..Totals::default() };
        let (pool, currency) = self.try_read(|state| {
            let pool = self.find_managed_pool(state, &self.message.pool)?;
            for host in state.hosts_in(pool) {
                totals.add_host(host, &period);
            }
            Ok((pool.clone(), state.currency().to_owned()))
        })?;
        LedgerReader::new(&self.leader, &pool.id, period).visit_all(|row| totals.add_charge(&row)).await?;
        Ok(earnings_view(&totals, pool, currency, measured_kwh))
    }
}

impl Totals {
    fn add_host(&mut self, host: &Host, period: &Range<i64>) {
        let since_ms = host.join_time_ms.clamp(period.start, self.end_ms);
        let hours = (self.end_ms - since_ms) as f64 / HOUR_MS as f64;
        self.start_ms = self.start_ms.min(since_ms);
        self.available_gpu_hours += hours * host.inventory.gpus.len() as f64;
        self.watt_hours += hours * f64::from(host.resting_watts());
    }

    fn add_charge(&mut self, row: &LedgerRow) {
        let Some(charge) = row.charge() else { return };
        let hours = f64::from(charge.seconds) / 3600.0;
        let gpu_hours = hours * f64::from(charge.gpus);
        if charge.rental_id.is_empty() {
            self.own_gpu_hours += gpu_hours;
        } else {
            self.rented_gpu_hours += gpu_hours;
        }
        self.watt_hours += hours * f64::from(row.watts);
        self.revenue_micros += charge.cost_micros;
        self.fee_micros += row.fee_micros;
        // The charge may be older than every present host, because its own host may have left since.
        if let Some(start_time) = charge.start_time {
            self.start_ms = self.start_ms.min(unix_ms(start_time));
        }
    }
}

fn earnings_view(totals: &Totals, pool: Pool, currency: String, measured_kwh: Option<f64>) -> Earnings {
    let (kwh, kwh_source) = match measured_kwh {
        Some(kwh) => (kwh, Source::Measured),
        None => (totals.watt_hours / 1000.0, Source::Estimated),
    };
    let electricity_micros =
        if pool.tariff_micros > 0 { Some((kwh * pool.tariff_micros as f64).round() as i64) } else { None };
    let profit_micros = (totals.revenue_micros - totals.fee_micros).saturating_sub(electricity_micros.unwrap_or(0));
    let days = (totals.end_ms - totals.start_ms) as f64 / DAY_MS as f64;
    let pays_back = profit_micros > 0 && pool.hardware_cost_micros > 0;
    // Hosts that have left can make the hours in use exceed the available hours.
    let gpu_hours = totals.available_gpu_hours.max(totals.rented_gpu_hours + totals.own_gpu_hours);
    Earnings {
        pool: pool.name,
        currency,
        start_time: Some(timestamp(totals.start_ms)),
        end_time: Some(timestamp(totals.end_ms)),
        gpu_hours,
        rented_gpu_hours: totals.rented_gpu_hours,
        own_gpu_hours: totals.own_gpu_hours,
        occupancy: if gpu_hours > 0.0 { totals.rented_gpu_hours / gpu_hours } else { 0.0 },
        revenue_micros: totals.revenue_micros,
        fee_micros: totals.fee_micros,
        kwh,
        kwh_source: kwh_source.into(),
        electricity_micros,
        profit_micros,
        payback_days: if pays_back {
            Some(days * pool.hardware_cost_micros as f64 / profit_micros as f64)
        } else {
            None
        },
    }
}
