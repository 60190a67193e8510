//! Offers, and which offer applies to a GPU.

use gpucloud_api::link::HostGpu;
use gpucloud_api::v1::gpu::Kind as GpuKind;
use gpucloud_common::Rejection;
use gpucloud_common::ids::{HostId, OfferId, PoolId};

use crate::proto::PutOffer;
use crate::table::impl_object;
use crate::{Applied, Host, Market, Object, State};

const MAX_PER_POOL: usize = 100;

/// A provider's price and terms for some of its GPUs.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Offer {
    pub id: OfferId,
    pub pool_id: PoolId,
    /// A selector of GPU models.
    pub gpu: String,
    /// The hosts and GPUs that the offer is limited to, each as `HOST_ID` or `HOST_ID/GPU_ID`.
    pub only: Vec<String>,
    pub price_micros: i64,
    /// The lowest spot price. Without one, `price_micros` applies.
    pub spot_floor_micros: Option<i64>,
    pub disk_price_micros: i64,
    /// The weekly hours in which the offer is open.
    pub schedule: Option<String>,
    pub time_zone: String,
    pub end_time_ms: Option<i64>,
}

impl_object!(Offer, OfferId, "offer", "offer list", |offer| (&offer.id, &offer.pool_id));

impl Offer {
    /// Returns the price of a GPU-hour. For a spot VM this is the price before any bid.
    pub fn price_for(&self, spot: bool) -> i64 {
        if spot { self.spot_floor_micros.unwrap_or(self.price_micros) } else { self.price_micros }
    }

    pub fn has_ended(&self, now_ms: i64) -> bool {
        self.end_time_ms.is_some_and(|time_ms| time_ms <= now_ms)
    }

    /// Returns how specifically the offer names that GPU, if it does. The most specific offer applies.
    pub fn specificity_for(&self, host: &Host, gpu: &HostGpu) -> Option<(usize, usize)> {
        let depth = |entry: &String| match entry.split_once('/') {
            Some(named) => (named == (host.id.as_str(), gpu.id.as_str())).then_some(2),
            None => (host.id == *entry).then_some(1),
        };
        let depth = if self.only.is_empty() { 0 } else { self.only.iter().filter_map(depth).max()? };
        if host.model_of(gpu)?.matches(&self.gpu) { Some((depth, self.gpu.split('-').count())) } else { None }
    }

    fn clashes_with(&self, other: &Self) -> bool {
        let names_the_same = self.only == other.only || self.only.iter().any(|entry| other.only.contains(entry));
        self.id != other.id && self.gpu == other.gpu && names_the_same
    }
}

impl Market {
    /// Returns the offer that names the GPU most specifically. An offer that has ended still counts, so that its GPUs do not
    /// become free of charge.
    pub fn offer_for(&self, host: &Host, gpu: &HostGpu) -> Option<&Offer> {
        let offers = self.offers.in_scope(&self.pool_of(host).id, "");
        let fitting = offers.filter_map(|offer| Some((offer.specificity_for(host, gpu)?, offer)));
        fitting.max_by_key(|(specificity_for, _)| *specificity_for).map(|(_, offer)| offer)
    }
}

impl State {
    /// Returns why the GPU cannot be rented at any time, if it cannot.
    pub fn why_not_rentable(&self, host: &Host, gpu: &HostGpu) -> Option<&'static str> {
        match gpu.kind() {
            GpuKind::Real if !host.is_routed() => Some("needs --net routed, which keeps renters off its LAN"),
            GpuKind::Real => None,
            _ if self.settings().allow_test_offers => None,
            _ => Some("has GPUs that are not real, and the controller lacks --allow-test-offers"),
        }
    }

    pub(crate) fn put_offer(&mut self, PutOffer { old, offer }: PutOffer) -> Applied {
        let old = old.map(Offer::from);
        let offer = Offer::from(offer.unwrap_or_default());
        self.market.find_pool(&offer.pool_id)?;
        if self.market.offers.get(&offer.id()) != old.as_ref() {
            return Err(Rejection::stale("someone else changed the offer at the same time; try again"));
        }
        let others = || self.market.offers.in_scope(&offer.pool_id, "");
        if let Some(Offer { id, .. }) = others().find(|other| other.clashes_with(&offer)) {
            return Err(Rejection::already_exists(format!(
                "those GPUs are on {id} already; change that with `gcloudctl offer update {id}`"
            )));
        }
        if old.is_none() && others().count() >= MAX_PER_POOL {
            return Err(Rejection::exhausted(format!(
                "a pool can have at most {MAX_PER_POOL} offers; delete one first"
            )));
        }
        let id = offer.id.to_string();
        self.mark_pool_changed(&offer.pool_id);
        self.market.offers.put(offer);
        Ok(id)
    }

    pub(crate) fn delete_offer(&mut self, id: &str) -> Applied {
        self.mark_pool_changed(&self.market.offers.require(id)?.pool_id.clone());
        self.market.offers.remove(&id.into());
        Ok(id.to_owned())
    }

    fn mark_pool_changed(&mut self, pool_id: &str) {
        let pool = self.market.find_pool(pool_id).ok();
        let host_ids: Vec<HostId> = pool.into_iter().flat_map(|pool| self.hosts_in(pool)).map(Host::id).collect();
        self.fleet.mark_changed(&host_ids);
        self.wake_queue();
    }
}
