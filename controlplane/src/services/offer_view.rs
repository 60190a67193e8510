//! Offers as the API shows them, and the search among them.

use gpucloud_api::gpu::parse_request;
use gpucloud_api::v1::gpu::State as GpuState;
use gpucloud_api::v1::list_offers_request::Order;
use gpucloud_api::v1::{ListOffersRequest, ListOffersResponse, Offer};
use gpucloud_planner::listing::{Listing, Survey, reliability, survey};
use gpucloud_state::store::vm::Claim;
use gpucloud_state::{Object, State, store};
use tonic::Status;

use super::call::{Call, paginate_by_position};

impl<T> Call<T> {
    fn terms(&self, state: &State, pool: &store::Pool, offer: &store::Offer) -> Offer {
        let shown = |entry: &String| {
            let (host_id, gpu_id) = entry.split_once('/').unwrap_or((entry, ""));
            let host = state.fleet.hosts.get(&host_id.into())?;
            let gpu = host.inventory().gpus.iter().find(|gpu| gpu.id == gpu_id && !gpu_id.is_empty());
            Some(gpu.map_or(entry.replace(host_id, host.name()), |gpu| format!("{}/{}", host.name(), gpu.address)))
        };
        Offer {
            id: offer.id.clone(),
            pool: pool.name.clone(),
            gpu: offer.gpu.clone(),
            only: offer.only.iter().map(|entry| shown(entry).unwrap_or_else(|| entry.clone())).collect(),
            currency: state.currency().to_owned(),
            price_micros: offer.price_micros,
            spot_floor_micros: offer.price_for(true),
            disk_price_micros: offer.disk_price_micros,
            schedule: offer.schedule.clone(),
            time_zone: offer.time_zone.clone(),
            end_time: gpucloud_api::timestamp_if_set(offer.end_time_ms),
            is_open: gpucloud_planner::hours::close_time_ms(offer, self.leader.ambient.now_ms(), state.spot_notice_s())
                .is_ok(),
            ..Offer::default()
        }
    }

    fn listed(&self, state: &State, pool: &store::Pool, Listing { offer, host, gpus }: &Listing) -> Offer {
        let (first, may_have) = (gpus[0], |bound_to: &str| ["", self.tenant()].contains(&bound_to));
        let usable = || gpus.iter().filter(|gpu| may_have(&gpu.only_for_tenant_id));
        let spot_vms = usable().filter_map(|gpu| state.user_of(host, gpu, Claim::Held));
        let spot_vms: Vec<_> = spot_vms.filter(|vm| vm.spec().spot && !vm.is_leaving()).collect();
        let stake = spot_vms.iter().filter_map(|vm| state.stake_of(vm)).min();
        let widths = gpus.iter().map(|gpu| self.leader.links.health(&host.id(), &gpu.id)?.link_width);
        Offer {
            host: host.name().to_owned(),
            model: first.model.clone(),
            kind: first.kind,
            vram_mib: host.model_of(first).map_or(0, |model| model.vram_mib),
            gpus: gpus.len() as u32,
            free_gpus: usable().filter(|gpu| state.gpu_state(host, gpu) == GpuState::Free).count() as u32,
            spot_gpus: spot_vms.len() as u32,
            winning_bid_micros: stake.map(|stake| stake.max(offer.price_for(true))),
            link_width: widths.min().flatten(),
            // One that is in use has no level just now.
            cleaned: gpus.iter().map(|gpu| gpu.cleaned).filter(|level| *level != 0).min().unwrap_or(0),
            nvlink: gpus
                .iter()
                .any(|a| !a.nvlink.is_empty() && gpus.iter().any(|b| a.nvlink == b.nvlink && a.id != b.id)),
            reliability: reliability(state, host),
            ..self.terms(state, pool, offer)
        }
    }

    fn unlisted(&self, state: &State, pool: &store::Pool, offer: &store::Offer, survey: &Survey) -> Offer {
        let own = survey.problems.iter().find(|(concerned, _)| concerned.id == offer.id);
        let problem = own.map_or(format!("no host of the pool has a {} for it", offer.gpu), |(_, it)| it.clone());
        Offer { problem, ..self.terms(state, pool, offer) }
    }

    pub(super) fn first_listing(&self, state: &State, pool: &store::Pool, offer: &store::Offer) -> Offer {
        let survey = survey(state, pool);
        let first = survey.listings.iter().find(|listing| listing.offer.id == offer.id);
        first.map_or_else(|| self.unlisted(state, pool, offer, &survey), |listing| self.listed(state, pool, listing))
    }
}

impl Call<ListOffersRequest> {
    fn price(&self, offer: &Offer) -> i64 {
        let is_spot = self.message.spot || !offer.schedule.is_empty();
        if is_spot { offer.spot_floor_micros } else { offer.price_micros }
    }

    fn passes(&self, offer: &Offer) -> bool {
        let wanted = &self.message;
        wanted.max_price_micros.is_none_or(|most| self.price(offer) <= most)
            && offer.vram_mib >= wanted.min_vram_mib()
            && offer.link_width() >= wanted.min_link_width()
            && (offer.nvlink || !wanted.nvlink)
            && offer.cleaned >= wanted.min_cleaned
            && offer.reliability() >= wanted.min_reliability()
    }

    pub(super) fn list(&self, state: &State) -> Result<ListOffersResponse, Status> {
        let (wanted, now_ms) = (&self.message, self.leader.ambient.now_ms());
        if !(0.0..=1.0).contains(&wanted.min_reliability()) {
            return Err(Status::invalid_argument("a reliability is from 0 to 1"));
        }
        let gpu = (!wanted.gpu.is_empty())
            .then(|| parse_request(&state.fleet.catalogue, &wanted.gpu, None, None))
            .transpose()?;
        let suits = |Listing { host, gpus, .. }: &&Listing| {
            let model = host.model_of(gpus[0]);
            gpu.as_ref().is_none_or(|gpu| gpus.len() >= gpu.count as usize && model.is_some_and(|it| gpu.accepts(it)))
        };
        let pools = match wanted.pool.as_str() {
            "" => state.all_pools().filter(|pool| self.manages(pool) || pool.admits(self.tenant())).collect(),
            name => vec![self.seen_pool(state, name)?],
        };
        let mut offers = Vec::new();
        for pool in pools.into_iter().filter(|pool| state.market.offers.in_scope(&pool.id, "").next().is_some()) {
            let survey = survey(state, pool);
            let listings = survey.listings.iter().filter(|it| self.manages(pool) || !it.offer.has_ended(now_ms));
            offers.extend(listings.filter(suits).map(|listing| self.listed(state, pool, listing)));
            let own = state.market.offers.in_scope(&pool.id, "").filter(|_| self.manages(pool) && gpu.is_none());
            let idle = own.filter(|offer| survey.listings.iter().all(|listing| listing.offer.id != offer.id));
            offers.extend(idle.map(|offer| self.unlisted(state, pool, offer, &survey)));
        }
        offers.retain(|offer| self.passes(offer));
        let merit = |offer: &Offer| match wanted.order() {
            Order::Unspecified | Order::Price | Order::Model => 0.0,
            Order::Vram => offer.vram_mib.into(),
            Order::LinkWidth => offer.link_width().into(),
            Order::Nvlink => offer.nvlink.into(),
            Order::Cleaned => offer.cleaned.into(),
            Order::Reliability => offer.reliability.unwrap_or(-1.0),
        };
        let key = |it: &Offer| ((wanted.order() == Order::Model).then(|| it.model.clone()), self.price(it));
        offers.sort_by(|a, b| f64::total_cmp(&merit(b), &merit(a)).then_with(|| key(a).cmp(&key(b))));
        let (offers, next_page_token) = paginate_by_position(&wanted.page, offers);
        Ok(ListOffersResponse { offers, next_page_token })
    }
}
