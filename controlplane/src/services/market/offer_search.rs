//! Answers `gcloudctl offer list`: finds the listings that a caller can rent, filters them, and sorts them.

use std::cmp::Ordering;

use gpucloud_api::gpu::parse_request;
use gpucloud_api::v1::list_offers_request::Order;
use gpucloud_api::v1::{GpuRequest, ListOffersRequest, ListOffersResponse, Offer};
use gpucloud_planner::listing::{Listing, list_pool};
use gpucloud_state::{Pool, State};
use tonic::Status;

use crate::services::request::{Call, paginate_by_position};

impl Call<ListOffersRequest> {
    pub(super) fn search_offers(&self, state: &State) -> Result<ListOffersResponse, Status> {
        let request = &self.message;
        if !(0.0..=1.0).contains(&request.min_reliability()) {
            return Err(Status::invalid_argument("--min-reliability must be from 0 to 1"));
        }
        let wanted_gpus = match request.gpu.as_str() {
            "" => None,
            text => Some(parse_request(&state.fleet.catalogue, text, None, None)?),
        };
        let pools = match request.pool.as_str() {
            "" => state
                .market
                .all_pools()
                .filter(|pool| self.manages_pool(pool) || pool.admits(self.tenant_id()))
                .collect(),
            name => vec![self.find_visible_pool(state, name)?],
        };
        let mut offers = Vec::new();
        for pool in pools {
            offers.extend(self.offers_in_pool(state, pool, wanted_gpus.as_ref()));
        }
        offers.retain(|offer| passes_filters(request, offer));
        offers.sort_by(|left, right| compare(request, left, right));
        let (offers, next_page_token) = paginate_by_position(&request.page, offers);
        Ok(ListOffersResponse { offers, next_page_token })
    }

    /// Whoever manages the pool also sees the offers that have ended, and those that have no listing.
    fn offers_in_pool(&self, state: &State, pool: &Pool, wanted_gpus: Option<&GpuRequest>) -> Vec<Offer> {
        let stored_offers = || state.market.offers.in_scope(&pool.id, "");
        if stored_offers().next().is_none() {
            return Vec::new();
        }
        let is_manager = self.manages_pool(pool);
        let now_ms = self.leader.now_ms();
        let pool_listings = list_pool(state, pool);
        let mut views = Vec::new();
        for listing in &pool_listings.listings {
            let is_visible = is_manager || !listing.offer.has_ended(now_ms);
            if is_visible && wanted_gpus.is_none_or(|wanted| has_gpus(listing, wanted)) {
                views.push(self.listing_view(state, pool, listing));
            }
        }
        if is_manager && wanted_gpus.is_none() {
            for offer in stored_offers() {
                if pool_listings.listings.iter().all(|listing| listing.offer.id != offer.id) {
                    views.push(self.unlisted_offer_view(state, pool, offer, &pool_listings));
                }
            }
        }
        views
    }
}

fn has_gpus(listing: &Listing, wanted: &GpuRequest) -> bool {
    listing.gpus.len() >= wanted.count as usize
        && listing.host.model_of(listing.gpus[0]).is_some_and(|model| wanted.accepts(model))
}

/// The price that the caller would pay. An offer with a schedule takes only spot VMs.
fn price_micros(request: &ListOffersRequest, offer: &Offer) -> i64 {
    let is_spot = request.spot || !offer.schedule.is_empty();
    if is_spot { offer.spot_floor_micros } else { offer.price_micros }
}

fn passes_filters(request: &ListOffersRequest, offer: &Offer) -> bool {
    request.max_price_micros.is_none_or(|max_micros| price_micros(request, offer) <= max_micros)
        && offer.vram_mib >= request.min_vram_mib()
        && offer.link_width() >= request.min_link_width()
        && (offer.nvlink || !request.nvlink)
        && offer.cleaned >= request.min_cleaned
        && offer.reliability() >= request.min_reliability()
}

/// Models sort by name, and every other property sorts with the best first. Among equals, the cheapest comes first.
fn compare(request: &ListOffersRequest, left: &Offer, right: &Offer) -> Ordering {
    let by_property = match request.order() {
        Order::Unspecified | Order::Price => Ordering::Equal,
        Order::Model => left.model.cmp(&right.model),
        Order::Vram => right.vram_mib.cmp(&left.vram_mib),
        Order::LinkWidth => right.link_width().cmp(&left.link_width()),
        Order::Nvlink => right.nvlink.cmp(&left.nvlink),
        Order::Cleaned => right.cleaned.cmp(&left.cleaned),
        Order::Reliability => right.reliability.unwrap_or(-1.0).total_cmp(&left.reliability.unwrap_or(-1.0)),
    };
    by_property.then_with(|| price_micros(request, left).cmp(&price_micros(request, right)))
}
