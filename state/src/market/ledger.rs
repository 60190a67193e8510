//! The double-entry ledger. Its entries are rows of the replica's history, and only their sums are in memory.
//!
//! An entry is filed by its time and number under the whole cloud, under its tenant, and under a provider's pool. A
//! payment is filed under its key too.

use gpucloud_api::v1::LedgerEntry;
use gpucloud_api::v1::ledger_entry::{Kind, Posting};
use gpucloud_api::{timestamp, unix_ms};
use gpucloud_common::Rejection;
use gpucloud_common::hash::sha256;
use gpucloud_common::money::{MAX_AMOUNT, format_money};
use prost::Message;
use prost::bytes::Bytes;

use crate::store::{Books, Entry, HistoryRow, Meter, Payment};
use crate::{Applied, CLOUD, DEFAULT_POOL, State};

const BY_TIME: &[u8] = b"l";
const BY_KEY: &[u8] = b"p";
/// In all accounts together. It leaves every sum far from overflowing.
const MAX_HOLDINGS: i64 = 1000 * MAX_AMOUNT;

#[derive(Clone, Copy)]
pub(crate) enum Account<'a> {
    Credit(&'a str),
    Earnings(&'a str),
    Platform,
    Outside,
}

pub(crate) fn postings<const N: usize>(amounts: [(Account, i64); N]) -> Vec<Posting> {
    let name = |account| match account {
        Account::Credit(tenant_id) => format!("credit/{tenant_id}"),
        Account::Earnings(tenant_id) => format!("earnings/{tenant_id}"),
        Account::Platform => "platform".to_owned(),
        Account::Outside => "outside".to_owned(),
    };
    let moving = amounts.into_iter().filter(|(_, amount)| *amount != 0);
    moving.map(|(account, amount_micros)| Posting { account: name(account), amount_micros }).collect()
}

/// `scope` is the id of a tenant or a pool, or the cloud.
pub fn entry_key(scope: &str, time_ms: i64, number: u64) -> Vec<u8> {
    [BY_TIME, scope.as_bytes(), b"/", &time_ms.max(0).to_be_bytes(), &number.to_be_bytes()].concat()
}

pub fn payment_key(tenant_id: &str, key: &str) -> Vec<u8> {
    [BY_KEY, tenant_id.as_bytes(), b"/", &sha256(key.as_bytes())].concat()
}

/// `None` for a row that is not the ledger's.
pub fn entry_in(key: &[u8], value: &[u8]) -> Option<Entry> {
    if key.starts_with(BY_TIME) || key.starts_with(BY_KEY) { Entry::decode(value).ok() } else { None }
}

impl State {
    pub fn books(&self) -> Books {
        self.cloud.books.unwrap_or_default()
    }

    fn balance_mut(&mut self, account: &str) -> Option<&mut i64> {
        match account.split_once('/') {
            Some(("credit", tenant_id)) => Some(&mut self.account_mut(tenant_id)?.credit_micros),
            Some((_, tenant_id)) => Some(&mut self.account_mut(tenant_id)?.earnings_micros),
            None if account == "platform" => Some(&mut self.cloud.books.get_or_insert_default().platform_micros),
            None => Some(&mut self.cloud.books.get_or_insert_default().outside_micros),
        }
    }

    /// The one way in which a balance changes.
    fn book(&mut self, tenant_id: &str, mut row: Entry) {
        let (books, entry) = (self.cloud.books.get_or_insert_default(), row.entry.get_or_insert_default());
        books.last_entry_number += 1;
        entry.number = books.last_entry_number;
        for Posting { account, amount_micros } in &entry.postings {
            self.balance_mut(account).into_iter().for_each(|sum| *sum = sum.saturating_add(*amount_micros));
        }
        let (value, entry) = (Bytes::from(row.encode_to_vec()), row.entry());
        let pool_id = Some(row.pool_id.as_str()).filter(|id| !["", DEFAULT_POOL].contains(id));
        let scopes = [CLOUD, tenant_id].into_iter().chain(pool_id);
        let keys = scopes.map(|scope| entry_key(scope, entry.time.map_or(0, unix_ms), entry.number));
        let keys = keys.chain((!entry.key.is_empty()).then(|| payment_key(tenant_id, &entry.key)));
        self.audit.journal.extend(keys.map(|key| HistoryRow { key, value: value.clone() }));
    }

    pub(crate) fn book_charge(&mut self, row: Entry) {
        let Some(charge) = row.charge().cloned() else { return };
        self.note_spending(&charge);
        self.book(&charge.tenant_id, row);
    }

    /// The meters of what others rent in the tenant's pools.
    fn meters_earning_for<'a>(&'a self, tenant_id: &'a str) -> impl Iterator<Item = &'a Meter> {
        let hosts = self.market.pools.in_scope(tenant_id, "").flat_map(|pool| self.hosts_in(pool));
        hosts.flat_map(|host| self.market.meters.rented_on(&host.id))
    }

    /// What a provider can be paid now, with what running rentals have earned so far.
    pub fn unpaid_earnings_micros(&self, tenant_id: &str) -> i64 {
        let open = self.meters_earning_for(tenant_id).filter(|_| self.runs_protocol(2)).map(Meter::unposted_micros);
        open.map(|(cost, fee)| cost - fee).fold(self.account(tenant_id).earnings_micros, i64::saturating_add)
    }

    fn post_open_earnings(&mut self, tenant_id: &str) {
        for mut meter in Vec::from_iter(self.meters_earning_for(tenant_id).cloned()) {
            let entry = meter.post();
            self.market.meters.put(meter);
            entry.into_iter().for_each(|entry| self.book_charge(entry));
        }
    }

    pub(crate) fn pay(&mut self, payment: Payment) -> Applied {
        let (kind, tenant_id, request) = (payment.kind(), payment.tenant_id, payment.request.unwrap_or_default());
        let (tenant, amount) = (self.access.tenants.require(&tenant_id)?.name.clone(), request.amount_micros);
        if self.account(&tenant_id).payments != payment.earlier_payments {
            return Err(Rejection::stale("another payment came at the same time; try again"));
        }
        let (from, to, most, limit) = match kind {
            Kind::Credit => {
                let room = MAX_HOLDINGS + self.books().outside_micros;
                (Account::Outside, Account::Credit(&tenant_id), room, "the books have room for")
            }
            Kind::Refund => {
                let balance = self.funds(&tenant_id, self.now_ms).balance_micros;
                (Account::Credit(&tenant_id), Account::Outside, balance, "its credit is")
            }
            _ => {
                let earnings = self.unpaid_earnings_micros(&tenant_id);
                (Account::Earnings(&tenant_id), Account::Outside, earnings, "its unpaid earnings are")
            }
        };
        if !(1..=most).contains(&amount) {
            return Err(Rejection::wrong_state(format!("{limit} only {}", format_money(most, self.currency()))));
        }
        if kind == Kind::Payout && amount > self.account(&tenant_id).earnings_micros {
            self.post_open_earnings(&tenant_id);
        }
        let entry = LedgerEntry {
            kind: kind.into(),
            time: Some(timestamp(self.now_ms)),
            tenant,
            amount_micros: amount,
            postings: postings([(from, -amount), (to, amount)]),
            key: request.key,
            reference: request.reference,
            ..LedgerEntry::default()
        };
        self.book(&tenant_id, Entry { entry: Some(entry), ..Entry::default() });
        self.account_mut(&tenant_id).into_iter().for_each(|account| account.payments += 1);
        if kind == Kind::Credit {
            self.reprieve(&tenant_id);
        }
        Ok(tenant_id)
    }
}
