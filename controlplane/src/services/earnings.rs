//! What a pool has earned, and what that took.

use gpucloud_api::timestamp;
use gpucloud_api::v1::earnings::Source;
use gpucloud_api::v1::{Earnings, GetEarningsRequest};
use gpucloud_common::period::DAY_MS;
use gpucloud_state::HOUR_MS;
use tonic::Status;

use super::call::Call;
use crate::leader::journal::Reading;

const MAX_KWH: f64 = 1e9;

impl Call<GetEarningsRequest> {
    pub(super) async fn earnings(&self) -> Result<Earnings, Status> {
        let (measured, now_ms) = (self.message.kwh, self.leader.ambient.now_ms());
        if measured.is_some_and(|kwh| !(0.0..=MAX_KWH).contains(&kwh)) {
            return Err(Status::invalid_argument(format!("--kwh must be from 0 to {MAX_KWH}")));
        }
        let period = self.message.period.clone().unwrap_or_default().resolve(now_ms)?;
        let end_ms = now_ms.clamp(period.start, period.end);
        let (mut sums, mut start_ms, mut watt_hours) = (Earnings::default(), end_ms, 0.0);
        let pool = self.leader.read(|state| {
            let pool = self.own_pool(state, &self.message.pool)?;
            for host in state.hosts_in(pool) {
                let since_ms = host.join_time_ms.clamp(period.start, end_ms);
                let hours = (end_ms - since_ms) as f64 / HOUR_MS as f64;
                start_ms = start_ms.min(since_ms);
                sums.gpu_hours += hours * host.inventory().gpus.len() as f64;
                watt_hours += hours * f64::from(host.resting_watts());
            }
            state.currency().clone_into(&mut sums.currency);
            Ok::<_, Status>(pool.clone())
        })?;
        let reading = Reading::begin(&self.leader, &pool.id, period, "")?;
        let added = reading.all(|row| {
            let Some(charge) = row.charge() else { return };
            let hours = f64::from(charge.seconds) / 3600.0;
            let kind = if charge.rental_id.is_empty() { &mut sums.own_gpu_hours } else { &mut sums.rented_gpu_hours };
            *kind += hours * f64::from(charge.gpus);
            watt_hours += hours * f64::from(row.watts);
            sums.revenue_micros += charge.cost_micros;
            sums.fee_micros += row.fee_micros;
            // Its host may have left since.
            start_ms = start_ms.min(charge.start_time.map_or(start_ms, gpucloud_api::unix_ms));
        });
        added.await?;

        let kwh = measured.unwrap_or(watt_hours / 1000.0);
        let electricity_micros = (pool.tariff_micros > 0).then(|| (kwh * pool.tariff_micros as f64).round() as i64);
        let profit_micros = (sums.revenue_micros - sums.fee_micros).saturating_sub(electricity_micros.unwrap_or(0));
        let days = (end_ms - start_ms) as f64 / DAY_MS as f64;
        let pays_back = profit_micros > 0 && pool.hardware_cost_micros > 0;
        let gpu_hours = sums.gpu_hours.max(sums.rented_gpu_hours + sums.own_gpu_hours);
        Ok(Earnings {
            pool: pool.name,
            start_time: Some(timestamp(start_ms)),
            end_time: Some(timestamp(end_ms)),
            gpu_hours,
            occupancy: if gpu_hours > 0.0 { sums.rented_gpu_hours / gpu_hours } else { 0.0 },
            kwh,
            kwh_source: if measured.is_some() { Source::Measured } else { Source::Estimated }.into(),
            electricity_micros,
            profit_micros,
            payback_days: pays_back.then(|| days * pool.hardware_cost_micros as f64 / profit_micros as f64),
            ..sums
        })
    }
}
