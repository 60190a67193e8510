use gpucloud_api::v1::gpu::Kind;
use gpucloud_api::v1::offer_service_server::OfferService;
use gpucloud_api::v1::*;
use gpucloud_common::ids::OfferId;
use gpucloud_common::invalid;
use gpucloud_common::money::{MAX_PRICE, checked};
use gpucloud_common::schedule::{Schedule, parse_end, time_zone};
use gpucloud_common::text::quoted;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::{self, PutOffer};
use gpucloud_state::{Object, State, not_found};
use tonic::{Request, Response, Status};

use super::Api;
use super::call::{Call, Reply};

const MAX_ONLY: usize = 256;

#[tonic::async_trait]
impl OfferService for Api {
    async fn create_offer(&self, request: Request<CreateOfferRequest>) -> Reply<Offer> {
        let call = self.call(request)?;
        let (CreateOfferRequest { pool, gpu, .. }, mut terms) =
            (&call.message, call.message.terms.clone().unwrap_or_default());
        let has_schedule = !terms.schedule().trim().is_empty();
        terms.price_micros = terms.price_micros.or(terms.spot_floor_micros.filter(|_| has_schedule));
        let id = call.commit(|state| {
            let new = store::Offer {
                id: OfferId::from_entropy(self.core.ambient.entropy()).to_string(),
                pool_id: call.own_pool(state, pool)?.id.clone(),
                gpu: state.fleet.catalogue.selector(gpu).ok_or_else(|| state.fleet.catalogue.unknown(gpu))?,
                time_zone: "UTC".to_owned(),
                ..store::Offer::default()
            };
            if terms.price_micros.is_none() {
                return Err(Status::invalid_argument("an offer needs a --price, or with a --schedule a --spot-floor"));
            }
            let new = call.with_terms(state, new, terms)?;
            check_has_real_gpus(state, &new).map(|()| Action::PutOffer(PutOffer { old: None, offer: Some(new) }))
        });
        call.reply_with_offer(&id.await?)
    }

    async fn get_offer(&self, request: Request<GetOfferRequest>) -> Reply<Offer> {
        let call = self.call(request)?;
        call.reply_with_offer(&call.message.offer)
    }

    async fn list_offers(&self, request: Request<ListOffersRequest>) -> Reply<ListOffersResponse> {
        let call = self.call(request)?;
        call.reply(|state| call.list(state))
    }

    async fn update_offer(&self, request: Request<UpdateOfferRequest>) -> Reply<Offer> {
        let call = self.call(request)?;
        let id = call.commit(|state| {
            let old = call.own_offer(state, &call.message.offer)?;
            let new = call.with_terms(state, old.clone(), call.message.terms.clone().unwrap_or_default())?;
            Ok(Action::PutOffer(PutOffer { old: Some(old.clone()), offer: Some(new) }))
        });
        call.reply_with_offer(&id.await?)
    }

    async fn delete_offer(&self, request: Request<DeleteOfferRequest>) -> Reply<DeleteOfferResponse> {
        let call = self.call(request)?;
        let id = call.commit(|state| Ok(Action::DeleteOffer(call.own_offer(state, &call.message.offer)?.id.clone())));
        Ok(Response::new(DeleteOfferResponse { id: id.await? }))
    }
}

/// An offer may come before its hosts do, but not for test GPUs alone.
fn check_has_real_gpus(state: &State, offer: &store::Offer) -> Result<(), Status> {
    let gpus = state.hosts_in(state.pool(&offer.pool_id)?).flat_map(|host| {
        host.inventory().gpus.iter().filter(|gpu| offer.closeness(host, gpu).is_some()).map(|gpu| gpu.kind())
    });
    match gpus.map(|kind| kind == Kind::Real).max() {
        Some(false) if !state.settings().allow_test_offers => Err(Status::failed_precondition(
            "those GPUs are emulated or simulated, and can be offered only if the controller has --allow-test-offers",
        )),
        _ => Ok(()),
    }
}

impl<T> Call<T> {
    fn seen_offer<'a>(&self, state: &'a State, id: &str) -> Result<(&'a store::Offer, &'a store::Pool), Status> {
        let found = state.market.offers.get(&id.trim().into());
        let seen = found.and_then(|offer| Some((offer, self.seen_pool(state, &offer.pool_id).ok()?)));
        Ok(seen.ok_or_else(|| not_found::<store::Offer>(id.trim()))?)
    }

    fn own_offer<'a>(&self, state: &'a State, id: &str) -> Result<&'a store::Offer, Status> {
        let (offer, pool) = self.seen_offer(state, id)?;
        self.check_manages(pool).map(|()| offer)
    }

    fn reply_with_offer(&self, id: &str) -> Reply<Offer> {
        self.reply(|state| self.seen_offer(state, id).map(|(offer, pool)| self.first_listing(state, pool, offer)))
    }

    /// From HOST or HOST/GPU, by names, to the same by ids.
    fn only(&self, state: &State, offer: &store::Offer, given: &str) -> Result<String, Status> {
        let (host, gpu) = match given.contains(['/', ':']) {
            true => {
                state.find_gpu(given, |host| state.pool_of(host).id == offer.pool_id).map(|it| (it.0, Some(it.1)))?
            }
            false => (self.seen_host(state, given)?, None),
        };
        if state.pool_of(host).id != offer.pool_id {
            Err(invalid!("the host {} is not in that pool", host.name()))?;
        }
        match gpu {
            Some(gpu) if !host.model_of(gpu).is_some_and(|model| model.matches(&offer.gpu)) => {
                Err(invalid!("{} is a {}, and the offer is of {}", quoted(given), gpu.model, offer.gpu).into())
            }
            Some(gpu) => Ok(format!("{}/{}", host.id, gpu.id)),
            None => Ok(host.id.clone()),
        }
    }

    fn with_terms(&self, state: &State, mut offer: store::Offer, terms: OfferTerms) -> Result<store::Offer, Status> {
        let price = |flag, given| checked(flag, given, MAX_PRICE);
        offer.price_micros = price("--price", terms.price_micros)?.unwrap_or(offer.price_micros);
        offer.spot_floor_micros = price("--spot-floor", terms.spot_floor_micros)?.or(offer.spot_floor_micros);
        offer.disk_price_micros = price("--disk-price", terms.disk_price_micros)?.unwrap_or(offer.disk_price_micros);
        if let Some(schedule) = terms.schedule.as_deref().map(str::trim) {
            (!schedule.is_empty()).then(|| Schedule::parse(schedule)).transpose()?;
            schedule.clone_into(&mut offer.schedule);
        }
        if offer.price_for(true) > offer.price_micros {
            if offer.schedule.is_empty() || terms.price_micros.is_some() {
                Err(invalid!("the --spot-floor must not be above the --price"))?;
            }
            offer.price_micros = offer.price_for(true);
        }
        let zone = time_zone(terms.time_zone.as_deref().map_or(&offer.time_zone, str::trim))?;
        zone.iana_name().unwrap_or("UTC").clone_into(&mut offer.time_zone);
        offer.end_time_ms = match terms.end.as_deref().map(str::trim) {
            None => offer.end_time_ms,
            Some("") => 0,
            Some(end) => parse_end(end, &zone, self.leader.ambient.now_ms())?,
        };
        if let Some(Strings { values }) = terms.only {
            if values.len() > MAX_ONLY {
                Err(invalid!("--only can name at most {MAX_ONLY} hosts or GPUs"))?;
            }
            offer.only = values.iter().map(|it| self.only(state, &offer, it)).collect::<Result<_, _>>()?;
        }
        Ok(offer)
    }
}
