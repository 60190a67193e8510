//! What each offer lists: the GPUs that are on it and have passed their checks.

use std::collections::BTreeMap;

use gpucloud_api::link::HostGpu;
use gpucloud_state::store::{Host, Offer, Pool};
use gpucloud_state::{HOUR_MS, Object, State};

/// What each costs a host's reliability, as time out of contact.
const FAULT_MS: f64 = HOUR_MS as f64;
const EVICTION_MS: f64 = 24.0 * HOUR_MS as f64;

/// The GPUs of one model on one host.
pub struct Listing<'a> {
    pub offer: &'a Offer,
    pub host: &'a Host,
    pub gpus: Vec<&'a HostGpu>,
}

#[derive(Default)]
pub struct Survey<'a> {
    pub listings: Vec<Listing<'a>>,
    /// Why GPUs that are on an offer are not listed, each with that offer.
    pub problems: Vec<(&'a Offer, String)>,
}

fn problem(state: &State, host: &Host, gpu: &HostGpu) -> Option<String> {
    let of_host = match state.unfitness(host, gpu) {
        _ if host.unreachable => "is unreachable",
        _ if host.cordoned => "is cordoned",
        Some(unfitness) => unfitness,
        None if host.withholds(gpu) => "has a GPU that is quarantined, reclaimed or untested; see `gcloudctl gpu list`",
        None => return None,
    };
    Some(format!("the host {} {of_host}", host.name()))
}

pub fn survey<'a>(state: &'a State, pool: &'a Pool) -> Survey<'a> {
    let (mut listings, mut problems) = (BTreeMap::new(), BTreeMap::new());
    for host in state.hosts_in(pool) {
        for gpu in &host.inventory().gpus {
            let Some(offer) = state.offer_for(host, gpu) else { continue };
            if let Some(problem) = problem(state, host, gpu) {
                problems.insert((problem, &offer.id), offer);
                continue;
            }
            let listing = listings.entry((host.name(), &offer.id, &gpu.model));
            listing.or_insert(Listing { offer, host, gpus: Vec::new() }).gpus.push(gpu);
        }
    }
    let problems = problems.into_iter().map(|((problem, _), offer)| (offer, problem)).collect();
    Survey { listings: listings.into_values().collect(), problems }
}

/// From 0 to 1. `None` until it has had a renter, or its provider has evicted one.
pub fn reliability(state: &State, host: &Host) -> Option<f64> {
    let (conduct, provider) = (host.conduct.unwrap_or_default(), state.account(&state.pool_of(host).tenant_id));
    let penalties = f64::from(conduct.faults) * FAULT_MS + f64::from(provider.evictions) * EVICTION_MS;
    let all = (conduct.heard_ms + conduct.silent_ms) as f64 + penalties;
    (all > 0.0).then(|| conduct.heard_ms as f64 / all)
}
