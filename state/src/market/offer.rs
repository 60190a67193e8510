//! Offers, and which of them a GPU is on.

use gpucloud_api::link::HostGpu;
use gpucloud_api::v1::gpu::Kind;
use gpucloud_common::Rejection;
use gpucloud_common::ids::OfferId;

use crate::store::{Host, Offer, PutOffer};
use crate::table::object;
use crate::{Applied, Object, State};

const MAX_PER_POOL: usize = 100;

object!(Offer, OfferId, "offer", "offer list", |it| (&it.id, &it.pool_id));

impl Offer {
    /// For a spot VM, before any bid.
    pub fn price_for(&self, spot: bool) -> i64 {
        self.spot_floor_micros.filter(|_| spot).unwrap_or(self.price_micros)
    }

    pub fn has_ended(&self, now_ms: i64) -> bool {
        self.end_time_ms != 0 && self.end_time_ms <= now_ms
    }

    /// How exactly it names that GPU, if at all.
    pub fn closeness(&self, host: &Host, gpu: &HostGpu) -> Option<(usize, usize)> {
        let depth = |entry: &String| match entry.split_once('/') {
            Some(named) => (named == (&host.id, &gpu.id)).then_some(2),
            None => (*entry == host.id).then_some(1),
        };
        let depth = if self.only.is_empty() { 0 } else { self.only.iter().filter_map(depth).max()? };
        host.model_of(gpu)?.matches(&self.gpu).then(|| (depth, self.gpu.split('-').count()))
    }

    fn clashes_with(&self, other: &Self) -> bool {
        let names_the_same = self.only == other.only || self.only.iter().any(|entry| other.only.contains(entry));
        self.id != other.id && self.gpu == other.gpu && names_the_same
    }
}

impl State {
    /// The one that names it most exactly. One that has ended still counts, so that its GPUs do not become free.
    pub fn offer_for(&self, host: &Host, gpu: &HostGpu) -> Option<&Offer> {
        let offers = self.market.offers.in_scope(&self.pool_of(host).id, "");
        let fitting = offers.filter_map(|offer| Some((offer.closeness(host, gpu)?, offer)));
        fitting.max_by_key(|(closeness, _)| *closeness).map(|(_, offer)| offer)
    }

    /// Why it cannot be rented, whatever the moment.
    pub fn unfitness(&self, host: &Host, gpu: &HostGpu) -> Option<&'static str> {
        match gpu.kind() {
            Kind::Real if !host.is_routed() => Some("needs --net routed, which keeps renters off its LAN"),
            Kind::Real => None,
            _ if self.settings().allow_test_offers => None,
            _ => Some("has GPUs that are not real, and the controller lacks --allow-test-offers"),
        }
    }

    pub(crate) fn put_offer(&mut self, PutOffer { old, offer }: PutOffer) -> Applied {
        let offer = offer.unwrap_or_default();
        self.pool(&offer.pool_id)?;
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
            return Err(Rejection::exhausted(format!("a pool can have at most {MAX_PER_POOL} offers")));
        }
        let id = offer.id.clone();
        self.relist(&offer.pool_id);
        self.market.offers.put(offer);
        Ok(id)
    }

    pub(crate) fn delete_offer(&mut self, id: &str) -> Applied {
        self.relist(&self.market.offers.require(id)?.pool_id.clone());
        self.market.offers.remove(&id.into());
        Ok(id.to_owned())
    }

    fn relist(&mut self, pool_id: &str) {
        let hosts: Vec<_> = self.pool(pool_id).into_iter().flat_map(|it| self.hosts_in(it)).map(Object::id).collect();
        self.fleet.touched_hosts.get_mut().unwrap().extend(hosts);
        self.stir_queue();
    }
}
