//! Makes a retried request act once.

use std::collections::{HashMap, VecDeque};

use gpucloud_api::ids::UserId;
use tonic::Status;

use super::store::{Receipt, Refusal, RequestKey};

const KEEP_MS: i64 = 3_600_000;
/// These are kept whatever their age, so that a jump of the clock cannot make a retry act twice.
const MIN_RECEIPTS: usize = 10_000;
const MAX_RECEIPTS: usize = 50_000;

#[derive(Default)]
pub struct Receipts {
    oldest_first: VecDeque<Receipt>,
    /// Positions in `oldest_first`, plus `dropped`. It is never iterated, so its order cannot matter.
    positions: HashMap<(UserId, String), usize>,
    dropped: usize,
}

fn key(request: &RequestKey) -> (UserId, String) {
    ((&request.user_id).into(), request.id.clone())
}

impl Refusal {
    pub(super) fn status(&self) -> Status {
        Status::new(self.code.into(), &self.message)
    }
}

impl Receipt {
    pub(super) fn outcome(&self) -> Result<String, Status> {
        self.refusal.as_ref().map_or_else(|| Ok(self.object_id.clone()), |refusal| Err(refusal.status()))
    }
}

impl Receipts {
    /// The object that this request acted on, if it has been carried out, or its refusal if that is final.
    pub fn find(&self, request: &RequestKey) -> Result<Option<String>, Status> {
        let position = self.positions.get(&key(request));
        match position.and_then(|position| self.oldest_first.get(position - self.dropped)) {
            Some(receipt) if receipt.request.as_ref().is_none_or(|kept| kept.fingerprint != request.fingerprint) => {
                Err(Status::invalid_argument("this request id was used for a different request; make a new one"))
            }
            receipt => receipt.map(Receipt::outcome).transpose(),
        }
    }

    pub(super) fn add(&mut self, receipt: Receipt) {
        while let Some(oldest) = self.oldest_first.front()
            && self.oldest_first.len() >= MIN_RECEIPTS
            && (self.oldest_first.len() >= MAX_RECEIPTS || receipt.time_ms.saturating_sub(oldest.time_ms) > KEEP_MS)
        {
            oldest.request.as_ref().and_then(|request| self.positions.remove(&key(request)));
            self.oldest_first.pop_front();
            self.dropped += 1;
        }
        self.positions.extend(receipt.request.as_ref().map(|r| (key(r), self.dropped + self.oldest_first.len())));
        self.oldest_first.push_back(receipt);
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Receipt> {
        self.oldest_first.iter()
    }
}
