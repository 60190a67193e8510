//! Usage, charges, invoices and the ledger: what the books say about a period.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use gpucloud_api::v1::*;
use gpucloud_api::{timestamp, unix_ms};
use gpucloud_common::period::{month_of, parse_month};
use gpucloud_state::CLOUD;
use gpucloud_state::store::Entry;
use tonic::Status;

use super::call::{Call, page_size, paginate_by_position};
use crate::leader::journal::Reading;

impl<T> Call<T> {
    fn reading(&self, period: &Option<Period>, token: &str) -> Result<Reading<'_>, Status> {
        let scope = if self.caller.sees_whole_cloud() { CLOUD } else { self.tenant() };
        Reading::begin(
            &self.leader,
            scope,
            period.clone().unwrap_or_default().resolve(self.leader.ambient.now_ms())?,
            token,
        )
    }

    fn currency(&self) -> String {
        self.leader.read(|state| state.currency().to_owned())
    }

    /// The open ones, and one page of the posted ones, of which `pick` makes an item.
    async fn page_of<I>(
        &self,
        period: &Option<Period>,
        page: &Option<Page>,
        pick: impl Fn(LedgerEntry) -> Option<I>,
    ) -> Result<(Vec<Entry>, Vec<I>, String), Status> {
        let (reading, mut items) = (self.reading(period, page.as_ref().map_or("", |page| &page.token))?, Vec::new());
        let token = reading.posted(|row| match row.entry.and_then(&pick) {
            Some(_) if items.len() == page_size(page) => ControlFlow::Break(()),
            item => {
                items.extend(item);
                ControlFlow::Continue(())
            }
        });
        let token = token.await?;
        Ok((reading.open, items, token))
    }
}

impl Call<GetUsageRequest> {
    pub(super) async fn usage(&self) -> Result<GetUsageResponse, Status> {
        let GetUsageRequest { by_tenant, by_user, by_model, period, page } = &self.message;
        let (by_all, mut sums) = (!(*by_tenant || *by_user || *by_model), BTreeMap::<_, (u64, i64)>::new());
        let added = self.reading(period, "")?.all(|row| {
            let Some(charge) = row.entry.and_then(|entry| entry.charge) else { return };
            if charge.is_for_disk() && charge.cost_micros == 0 {
                return;
            }
            let parts = [(by_tenant, charge.tenant), (by_user, charge.user), (by_model, charge.model)];
            let sum =
                sums.entry(parts.map(|(is_wanted, part)| if *is_wanted || by_all { part } else { String::new() }));
            let (gpu_seconds, cost_micros) = sum.or_default();
            *gpu_seconds += u64::from(charge.gpus) * u64::from(charge.seconds);
            *cost_micros += charge.cost_micros;
        });
        added.await?;
        let currency = self.currency();
        let rows = sums.into_iter().map(|([tenant, user, model], (gpu_seconds, cost_micros))| Usage {
            tenant,
            user,
            model,
            gpu_seconds,
            cost_micros,
            currency: currency.clone(),
        });
        let (usage, next_page_token) = paginate_by_position(page, rows);
        Ok(GetUsageResponse { usage, next_page_token })
    }
}

impl Call<ListChargesRequest> {
    pub(super) async fn charges(&self) -> Result<ListChargesResponse, Status> {
        let (open, posted, next_page_token) =
            self.page_of(&self.message.period, &self.message.page, |it| it.charge).await?;
        let open = open.into_iter().filter_map(|row| row.entry?.charge);
        Ok(ListChargesResponse { charges: open.chain(posted).collect(), next_page_token })
    }
}

impl Call<ListLedgerRequest> {
    pub(super) async fn ledger(&self) -> Result<ListLedgerResponse, Status> {
        let moves_money = |entry: LedgerEntry| (!entry.postings.is_empty()).then_some(entry);
        let (_, entries, next_page_token) = self.page_of(&self.message.period, &self.message.page, moves_money).await?;
        Ok(ListLedgerResponse { entries, next_page_token })
    }
}

fn add_to(line: &mut Charge, more: &Charge) {
    let pick = |a: Option<_>, b: Option<_>, pick: fn(i64, i64) -> i64| Some(timestamp(pick(unix_ms(a?), unix_ms(b?))));
    line.start_time = pick(line.start_time, more.start_time, i64::min);
    line.end_time = pick(line.end_time, more.end_time, i64::max);
    line.seconds = line.seconds.saturating_add(more.seconds);
    line.cost_micros += more.cost_micros;
    line.is_open |= more.is_open;
    if line.rental_id != more.rental_id {
        line.rental_id.clear();
    }
}

impl Call<GetInvoiceRequest> {
    pub(super) async fn invoice(&self) -> Result<Invoice, Status> {
        let now_ms = self.leader.ambient.now_ms();
        let month = if self.message.month.is_empty() { month_of(now_ms) } else { parse_month(&self.message.month)? };
        let (mut lines, mut payments) = (BTreeMap::<_, Charge>::new(), Vec::new());
        let added = Reading::begin(&self.leader, self.tenant(), month.clone(), "")?.all(|row| match row.entry {
            Some(LedgerEntry { charge: Some(charge), .. }) if !charge.is_for_disk() || charge.price_micros > 0 => {
                let Charge { resource, resource_id, model, gpus, disk_mib, spot, price_micros, .. } = charge.clone();
                let line = lines.entry((resource, resource_id, disk_mib, model, gpus, spot, price_micros));
                line.and_modify(|line| add_to(line, &charge)).or_insert(charge);
            }
            entry => payments.extend(entry.filter(|entry| entry.charge.is_none())),
        });
        added.await?;
        let total_micros = lines.values().map(|line| line.cost_micros).sum();
        let is_final = now_ms >= month.end && lines.values().all(|line| !line.is_open);
        let items =
            lines.into_values().map(|line| (Some(line), None)).chain(payments.into_iter().map(|it| (None, Some(it))));
        let (items, next_page_token) = paginate_by_position(&self.message.page, items);
        let (lines, payments): (Vec<_>, Vec<_>) = items.into_iter().unzip();
        Ok(Invoice {
            tenant: self.leader.read(|state| state.tenant_name(self.tenant())),
            currency: self.currency(),
            start_time: Some(timestamp(month.start)),
            end_time: Some(timestamp(month.end)),
            is_final,
            total_micros,
            lines: lines.into_iter().flatten().collect(),
            payments: payments.into_iter().flatten().collect(),
            next_page_token,
        })
    }
}
