//! What the ledger says about a period: usage, charges, invoices, and the entries themselves.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use gpucloud_api::v1::*;
use gpucloud_api::{timestamp, unix_ms};
use gpucloud_common::period::{month_of, parse_month};
use gpucloud_state::CLOUD;
use tonic::Status;

use super::ledger_reader::LedgerReader;
use crate::services::request::{Call, page_size, page_token, paginate_by_position};

impl<T> Call<T> {
    /// Reads the caller's tenant, or all tenants for an operator who names none.
    fn open_ledger(&self, period: &Option<Period>, page_token: &str) -> Result<LedgerReader<'_>, Status> {
        let scope = if self.caller.sees_whole_cloud() { CLOUD } else { self.tenant_id() };
        let period = period.clone().unwrap_or_default().resolve(self.leader.now_ms())?;
        LedgerReader::at_page(&self.leader, scope, period, page_token)
    }

    fn currency(&self) -> String {
        self.read(|state| state.currency().to_owned())
    }
}

/// Reads one page of the items that `pick` makes of posted entries. Returns it with the next page's token.
async fn read_page<I>(
    reader: &LedgerReader<'_>,
    page: &Option<Page>,
    pick: impl Fn(LedgerEntry) -> Option<I>,
) -> Result<(Vec<I>, String), Status> {
    let mut items = Vec::new();
    let next_page_token = reader
        .visit_posted(|row| {
            if let Some(item) = row.entry.and_then(&pick) {
                if items.len() == page_size(page) {
                    return ControlFlow::Break(());
                }
                items.push(item);
            }
            ControlFlow::Continue(())
        })
        .await?;
    Ok((items, next_page_token))
}

impl Call<GetUsageRequest> {
    /// Sums the charges by tenant, user or model. A request that names none of the three gets all three.
    pub(super) async fn sum_usage(&self) -> Result<GetUsageResponse, Status> {
        let GetUsageRequest { by_tenant, by_user, by_model, period, page } = &self.message;
        let by_all = !by_tenant && !by_user && !by_model;
        let group = |is_wanted: bool, name: String| if is_wanted || by_all { name } else { String::new() };
        let mut sums = BTreeMap::<_, Usage>::new();
        self.open_ledger(period, "")?
            .visit_all(|row| {
                let Some(charge) = row.entry.and_then(|entry| entry.charge) else { return };
                if charge.is_for_disk() && charge.cost_micros == 0 {
                    return;
                }
                let key =
                    (group(*by_tenant, charge.tenant), group(*by_user, charge.user), group(*by_model, charge.model));
                let sum = sums.entry(key).or_default();
                sum.gpu_seconds += u64::from(charge.gpus) * u64::from(charge.seconds);
                sum.cost_micros += charge.cost_micros;
            })
            .await?;
        let currency = self.currency();
        let rows = sums.into_iter().map(|((tenant, user, model), sum)| Usage {
            tenant,
            user,
            model,
            currency: currency.clone(),
            ..sum
        });
        let (usage, next_page_token) = paginate_by_position(page, rows);
        Ok(GetUsageResponse { usage, next_page_token })
    }
}

impl Call<ListChargesRequest> {
    /// The first page begins with the open charges.
    pub(super) async fn read_charges(&self) -> Result<ListChargesResponse, Status> {
        let reader = self.open_ledger(&self.message.period, page_token(&self.message.page))?;
        let (posted, next_page_token) = read_page(&reader, &self.message.page, |entry| entry.charge).await?;
        let open = reader.open_rows.into_iter().filter_map(|row| row.entry?.charge);
        Ok(ListChargesResponse { charges: open.chain(posted).collect(), next_page_token })
    }
}

impl Call<ListLedgerRequest> {
    /// Lists only the entries that move money. An entry for use that is free of charge has no postings.
    pub(super) async fn read_ledger(&self) -> Result<ListLedgerResponse, Status> {
        let reader = self.open_ledger(&self.message.period, page_token(&self.message.page))?;
        let with_postings = |entry: LedgerEntry| if entry.postings.is_empty() { None } else { Some(entry) };
        let (entries, next_page_token) = read_page(&reader, &self.message.page, with_postings).await?;
        Ok(ListLedgerResponse { entries, next_page_token })
    }
}

/// An invoice is paged as one list: first its lines, and then its payments.
enum InvoiceItem {
    Line(Box<Charge>),
    Payment(Box<LedgerEntry>),
}

impl Call<GetInvoiceRequest> {
    /// An invoice has one line for all charges of one resource on the same terms.
    pub(super) async fn make_invoice(&self) -> Result<Invoice, Status> {
        let now_ms = self.leader.now_ms();
        let month = if self.message.month.is_empty() { month_of(now_ms) } else { parse_month(&self.message.month)? };
        let mut lines = BTreeMap::<_, Charge>::new();
        let mut payments = Vec::new();
        LedgerReader::new(&self.leader, self.tenant_id(), month.clone())
            .visit_all(|row| match row.entry {
                Some(LedgerEntry { charge: Some(charge), .. }) => {
                    if charge.is_for_disk() && charge.price_micros <= 0 {
                        return;
                    }
                    let Charge { resource, resource_id, model, gpus, disk_mib, spot, price_micros, .. } =
                        charge.clone();
                    let line = lines.entry((resource, resource_id, disk_mib, model, gpus, spot, price_micros));
                    line.and_modify(|line| add_to_line(line, &charge)).or_insert(charge);
                }
                Some(payment) => payments.push(InvoiceItem::Payment(Box::new(payment))),
                None => {}
            })
            .await?;

        let mut invoice = Invoice {
            tenant: self.read(|state| state.access.tenant_name(self.tenant_id())),
            currency: self.currency(),
            start_time: Some(timestamp(month.start)),
            end_time: Some(timestamp(month.end)),
            is_final: now_ms >= month.end && lines.values().all(|line| !line.is_open),
            total_micros: lines.values().map(|line| line.cost_micros).sum(),
            ..Invoice::default()
        };
        let items = lines.into_values().map(|line| InvoiceItem::Line(Box::new(line))).chain(payments);
        let (page, next_page_token) = paginate_by_position(&self.message.page, items);
        invoice.next_page_token = next_page_token;
        for item in page {
            match item {
                InvoiceItem::Line(line) => invoice.lines.push(*line),
                InvoiceItem::Payment(payment) => invoice.payments.push(*payment),
            }
        }
        Ok(invoice)
    }
}

fn add_to_line(line: &mut Charge, charge: &Charge) {
    line.start_time =
        line.start_time.zip(charge.start_time).map(|(old, new)| timestamp(unix_ms(old).min(unix_ms(new))));
    line.end_time = line.end_time.zip(charge.end_time).map(|(old, new)| timestamp(unix_ms(old).max(unix_ms(new))));
    line.seconds = line.seconds.saturating_add(charge.seconds);
    line.cost_micros += charge.cost_micros;
    line.is_open |= charge.is_open;
    // A line that covers several rentals names none of them.
    if line.rental_id != charge.rental_id {
        line.rental_id.clear();
    }
}
