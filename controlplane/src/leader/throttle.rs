//! Limits each tenant's rate of requests and its open streams, so that no tenant can take up the leader.
//!
//! Operators are exempt. The counts are not replicated, so each leader counts afresh.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use gpucloud_api::RETRY_AFTER_HEADER;
use gpucloud_common::ids::TenantId;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;
use tonic::{Code, Status};

use super::caller::Caller;

/// A tenant that has been quiet may make this many seconds' worth of requests at once.
const BURST_S: f64 = 5.0;
const MAX_STREAMS: usize = 512;

/// Counts a stream against its tenant's limit until the permit is dropped.
pub type StreamPermit = OwnedSemaphorePermit;

/// One tenant's leaky bucket, and its open streams.
struct TenantLoad {
    /// The requests that have not yet leaked out of the bucket.
    recent_requests: f64,
    updated_at: Instant,
    streams: Arc<Semaphore>,
}

impl TenantLoad {
    fn new() -> Self {
        Self { recent_requests: 0.0, updated_at: Instant::now(), streams: Arc::new(Semaphore::new(MAX_STREAMS)) }
    }

    /// Counts one request. Returns false, and counts nothing, if the tenant is over its rate.
    fn try_add_request(&mut self, per_second: f64) -> bool {
        let now = Instant::now();
        let capacity = per_second * BURST_S;
        let leaked = per_second * (now - self.updated_at).as_secs_f64();
        // The bucket can be above its capacity if an operator has just lowered the rate.
        self.recent_requests = (self.recent_requests.min(capacity) - leaked).max(0.0);
        self.updated_at = now;
        if self.recent_requests + 1.0 > capacity {
            return false;
        }
        self.recent_requests += 1.0;
        true
    }

    fn try_add_stream(&self) -> Result<StreamPermit, String> {
        self.streams.clone().try_acquire_owned().map_err(|_| {
            format!(
                "this tenant has {MAX_STREAMS} watches, logs and connections open, which is its limit; close some \
                 of them"
            )
        })
    }
}

#[derive(Default)]
pub struct Throttle(Mutex<HashMap<TenantId, TenantLoad>>);

impl Throttle {
    /// Counts a user's call. If the call opens a stream that counts, this returns the stream's permit.
    pub fn admit_call(&self, caller: &Caller, per_second: u32) -> Result<Option<StreamPermit>, Status> {
        if caller.is_operator() {
            return Ok(None);
        }
        let mut tenants = self.0.lock().unwrap();
        let load = tenants.entry(caller.tenant.clone()).or_insert_with(TenantLoad::new);
        if !load.try_add_request(f64::from(per_second)) {
            let message = format!("this tenant is over its limit of {per_second} requests a second; slow down");
            let mut refusal = refuse(caller, message);
            refusal.metadata_mut().insert(RETRY_AFTER_HEADER, 1.into());
            return Err(refusal);
        }
        if !caller.method.streams_replies {
            return Ok(None);
        }
        load.try_add_stream().map(Some).map_err(|message| refuse(caller, message))
    }

    /// Counts a stream that is not a user's API call, such as kubectl's tunnel.
    pub fn admit_stream(&self, tenant: &TenantId) -> Result<StreamPermit, Status> {
        let mut tenants = self.0.lock().unwrap();
        let load = tenants.entry(tenant.clone()).or_insert_with(TenantLoad::new);
        load.try_add_stream().map_err(Status::resource_exhausted)
    }

    /// Forgets the tenants that have been deleted.
    pub fn retain(&self, exists: impl Fn(&TenantId) -> bool) {
        self.0.lock().unwrap().retain(|tenant, _| exists(tenant));
    }
}

fn refuse(caller: &Caller, message: String) -> Status {
    // The refusal depends on nothing that another leader could have changed, so it need not cost the followers a round
    // trip.
    caller.leadership_confirmed.set();
    // The attempt before a retry may still take effect, so the caller must not take this refusal for the request's
    // outcome.
    let code = if caller.is_retry { Code::Unavailable } else { Code::ResourceExhausted };
    Status::new(code, message)
}
