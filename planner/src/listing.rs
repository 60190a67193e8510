//! Works out what `offer list` shows: the GPUs that are on an offer and fit to be rented, and how reliable their hosts
//! are.

use std::collections::BTreeMap;

use gpucloud_api::link::HostGpu;
use gpucloud_state::{HOUR_MS, Host, Object, Offer, Pool, State};

/// A fault lowers a host's reliability as much as this time out of contact.
const FAULT_PENALTY_MS: f64 = HOUR_MS as f64;
/// An eviction of a renter by the provider lowers the reliability of all of that provider's hosts by this time.
const EVICTION_PENALTY_MS: f64 = 24.0 * HOUR_MS as f64;

/// The GPUs of one model on one host that one offer rents out.
pub struct Listing<'a> {
    pub offer: &'a Offer,
    pub host: &'a Host,
    pub gpus: Vec<&'a HostGpu>,
}

/// Why some GPUs of an offer are not listed.
pub struct ListingProblem<'a> {
    pub offer: &'a Offer,
    pub message: String,
}

#[derive(Default)]
pub struct PoolListings<'a> {
    /// These are sorted by host name, offer and model.
    pub listings: Vec<Listing<'a>>,
    /// Each message appears once for each offer, however many GPUs it concerns.
    pub problems: Vec<ListingProblem<'a>>,
}

pub fn list_pool<'a>(state: &'a State, pool: &'a Pool) -> PoolListings<'a> {
    let mut listings = BTreeMap::new();
    let mut problems = BTreeMap::new();
    for host in state.hosts_in(pool) {
        for gpu in &host.inventory.gpus {
            let Some(offer) = state.market.offer_for(host, gpu) else { continue };
            if let Some(message) = why_not_listed(state, host, gpu) {
                problems.insert((message.clone(), &offer.id), ListingProblem { offer, message });
                continue;
            }
            let listing = listings.entry((host.name(), &offer.id, &gpu.model));
            listing.or_insert(Listing { offer, host, gpus: Vec::new() }).gpus.push(gpu);
        }
    }
    PoolListings { listings: listings.into_values().collect(), problems: problems.into_values().collect() }
}

fn why_not_listed(state: &State, host: &Host, gpu: &HostGpu) -> Option<String> {
    let problem = if host.unreachable {
        "is unreachable"
    } else if host.cordoned {
        "is cordoned"
    } else if let Some(problem) = state.why_not_rentable(host, gpu) {
        problem
    } else if host.withholds(gpu) {
        "has a GPU that is quarantined, reclaimed or untested; see `gcloudctl gpu list`"
    } else {
        return None;
    };
    Some(format!("the host {} {problem}", host.name()))
}

/// Returns the share of its rented time in which the host was in contact, after penalties, from 0 to 1. It is `None`
/// until the host has had a renter, or its provider has evicted one.
pub fn host_reliability(state: &State, host: &Host) -> Option<f64> {
    let record = host.reliability.unwrap_or_default();
    let provider_id = state.market.pool_of(host).provider_id.as_deref();
    let evictions = provider_id.map_or(0, |id| state.access.account(id).evictions);
    let penalty_ms = f64::from(record.faults) * FAULT_PENALTY_MS + f64::from(evictions) * EVICTION_PENALTY_MS;
    let total_ms = (record.heard_ms + record.silent_ms) as f64 + penalty_ms;
    if total_ms > 0.0 { Some(record.heard_ms as f64 / total_ms) } else { None }
}
