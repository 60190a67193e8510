//! Receipts for requests that have been carried out. A retry finds its receipt, and so acts only once.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use gpucloud_common::ids::{TenantId, UserId};
use gpucloud_common::{Rejection, RejectionKind};

use crate::proto::{Receipt, Refusal, RequestKey};

const KEEP_MS: i64 = 3_600_000;
/// This many receipts are kept whatever their age.
const MIN_RECEIPTS: usize = 10_000;
/// Beyond this, the tenant that has the most receipts loses its oldest, so no tenant can push out another's.
const MAX_RECEIPTS: usize = 50_000;

#[derive(Default)]
pub struct Receipts {
    /// Each receipt has a number, which rises with each new receipt.
    by_number: BTreeMap<u64, Receipt>,
    /// This index is never iterated, so its order cannot matter.
    numbers: HashMap<(UserId, String), u64>,
    /// The numbers of each tenant's receipts, the oldest first.
    by_tenant: BTreeMap<TenantId, VecDeque<u64>>,
    /// Each tenant with its count of receipts.
    counts: BTreeSet<(usize, TenantId)>,
}

fn key(request: &RequestKey) -> (UserId, String) {
    ((&request.user_id).into(), request.id.clone())
}

impl Refusal {
    pub(crate) fn rejection(&self) -> Rejection {
        Rejection::new(RejectionKind::from_number(self.code), &self.message)
    }
}

impl Receipt {
    fn tenant_id(&self) -> TenantId {
        self.request.as_ref().map_or("", |request| &request.tenant_id).into()
    }

    /// The cloud's own clock must agree, so that a jump of the wall clock cannot make a retry act twice.
    fn is_outdated_by(&self, newer: &Self) -> bool {
        newer.time_ms.saturating_sub(self.time_ms) > KEEP_MS
            && (self.clock_ms == 0 || newer.clock_ms.saturating_sub(self.clock_ms) > KEEP_MS)
    }

    pub(crate) fn outcome(&self) -> Result<String, Rejection> {
        self.refusal.as_ref().map_or_else(|| Ok(self.object_id.clone()), |refusal| Err(refusal.rejection()))
    }
}

impl Receipts {
    /// Returns the object that the request acted on, if it has been carried out. Fails if it was refused for good.
    pub fn find(&self, request: &RequestKey) -> Result<Option<String>, Rejection> {
        match self.numbers.get(&key(request)).and_then(|number| self.by_number.get(number)) {
            Some(receipt) if receipt.request.as_ref().is_none_or(|kept| kept.fingerprint != request.fingerprint) => {
                Err(Rejection::invalid("this request id was used for a different request; use a new id"))
            }
            receipt => receipt.map(Receipt::outcome).transpose(),
        }
    }

    /// Adds a new receipt, and drops those that are too old or too many.
    pub(crate) fn add(&mut self, receipt: Receipt) {
        while let Some((_, oldest)) = self.by_number.first_key_value()
            && self.by_number.len() >= MIN_RECEIPTS
            && oldest.is_outdated_by(&receipt)
        {
            self.drop_oldest_of(oldest.tenant_id());
        }
        while let Some((_, busiest)) = self.counts.last()
            && self.by_number.len() >= MAX_RECEIPTS
        {
            self.drop_oldest_of(busiest.clone());
        }
        self.insert(receipt);
    }

    /// Adds a receipt and drops none, as the import of a snapshot must.
    pub(crate) fn insert(&mut self, receipt: Receipt) {
        let number = self.by_number.last_key_value().map_or(0, |(last, _)| last + 1);
        self.numbers.extend(receipt.request.as_ref().map(|request| (key(request), number)));
        self.change_tenant(receipt.tenant_id(), |numbers| numbers.push_back(number));
        self.by_number.insert(number, receipt);
    }

    fn drop_oldest_of(&mut self, tenant_id: TenantId) {
        let number = self.change_tenant(tenant_id, VecDeque::pop_front);
        if let Some(request) = number.and_then(|number| self.by_number.remove(&number)?.request) {
            self.numbers.remove(&key(&request));
        }
    }

    fn change_tenant<T>(&mut self, tenant_id: TenantId, change: impl FnOnce(&mut VecDeque<u64>) -> T) -> T {
        let mut numbers = self.by_tenant.remove(&tenant_id).unwrap_or_default();
        self.counts.remove(&(numbers.len(), tenant_id.clone()));
        let outcome = change(&mut numbers);
        if !numbers.is_empty() {
            self.counts.insert((numbers.len(), tenant_id.clone()));
            self.by_tenant.insert(tenant_id, numbers);
        }
        outcome
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Receipt> {
        self.by_number.values()
    }
}
