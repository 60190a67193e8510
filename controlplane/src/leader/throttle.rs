//! Keeps one tenant from taking up the leader. Operators are exempt. Each leader counts afresh.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use gpucloud_api::RETRY_AFTER_HEADER;
use gpucloud_common::ids::TenantId;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;
use tonic::{Code, Status};

use super::caller::Caller;

/// A tenant that has been quiet may use this many seconds' worth at once.
const BURST_S: f64 = 5.0;
const MAX_STREAMS: usize = 512;

struct Allowance {
    /// The requests that the rate has not yet made up for.
    debt: f64,
    as_of: Instant,
    streams: Arc<Semaphore>,
}

impl Allowance {
    fn new() -> Self {
        Self { debt: 0.0, as_of: Instant::now(), streams: Semaphore::new(MAX_STREAMS).into() }
    }

    fn stream(&self) -> Result<OwnedSemaphorePermit, String> {
        let refusal =
            |_| format!("this tenant has {MAX_STREAMS} watches, logs and connections open, which is its limit");
        self.streams.clone().try_acquire_owned().map_err(refusal)
    }
}

#[derive(Default)]
pub struct Throttle(Mutex<HashMap<TenantId, Allowance>>);

/// Held for as long as a stream is open.
pub type Permit = Option<OwnedSemaphorePermit>;

impl Throttle {
    pub fn admit(&self, caller: &Caller, per_second: u32) -> Result<Permit, Status> {
        if caller.is_operator() {
            return Ok(None);
        }
        let refuse = |message: String| {
            // It rests on nothing that another leader could have changed, and must cost the followers nothing.
            caller.proof.give();
            // The attempt before a retry may yet act, so the caller must not take this for its outcome.
            Status::new(if caller.is_retry { Code::Unavailable } else { Code::ResourceExhausted }, message)
        };
        let (mut tenants, now, rate) = (self.0.lock().unwrap(), Instant::now(), f64::from(per_second));
        let allowance = tenants.entry(caller.tenant.clone()).or_insert_with(Allowance::new);
        let debt = allowance.debt.min(rate * BURST_S) - rate * (now - allowance.as_of).as_secs_f64();
        (allowance.debt, allowance.as_of) = (debt.max(0.0), now);
        if allowance.debt + 1.0 > rate * BURST_S {
            let mut refusal =
                refuse(format!("this tenant is over its limit of {per_second} requests a second; slow down"));
            refusal.metadata_mut().insert(RETRY_AFTER_HEADER, 1.into());
            return Err(refusal);
        }
        allowance.debt += 1.0;
        caller.method.streams_replies.then(|| allowance.stream()).transpose().map_err(refuse)
    }

    pub fn retain(&self, exists: impl Fn(&TenantId) -> bool) {
        self.0.lock().unwrap().retain(|tenant, _| exists(tenant));
    }

    /// For one that is no call of a user's.
    pub fn admit_stream(&self, tenant: &TenantId) -> Result<OwnedSemaphorePermit, Status> {
        self.0
            .lock()
            .unwrap()
            .entry(tenant.clone())
            .or_insert_with(Allowance::new)
            .stream()
            .map_err(Status::resource_exhausted)
    }
}
