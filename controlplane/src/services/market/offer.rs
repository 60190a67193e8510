//! `OfferService`: a provider's prices and terms for some of the GPUs in its pool.

use gpucloud_api::v1::gpu::Kind;
use gpucloud_api::v1::offer_service_server::OfferService;
use gpucloud_api::v1::*;
use gpucloud_common::ids::OfferId;
use gpucloud_common::money::{self, MAX_PRICE};
use gpucloud_common::schedule::{Schedule, parse_end, time_zone};
use gpucloud_common::text::quoted;
use gpucloud_common::{Invalid, invalid};
use gpucloud_state::proto::PutOffer;
use gpucloud_state::proto::command::Action;
use gpucloud_state::{self as records, Object, State, not_found};
use tonic::{Request, Response, Status};

use crate::services::Api;
use crate::services::request::{Call, Reply, non_blank};

const MAX_ONLY_ENTRIES: usize = 256;

#[tonic::async_trait]
impl OfferService for Api {
    async fn create_offer(&self, request: Request<CreateOfferRequest>) -> Reply<Offer> {
        let call = Call::new(request)?;
        let id = call.commit(|state| call.plan_offer(state)).await?;
        call.reply_with_offer(&id)
    }

    async fn get_offer(&self, request: Request<GetOfferRequest>) -> Reply<Offer> {
        let call = Call::new(request)?;
        call.reply_with_offer(&call.message.offer)
    }

    async fn list_offers(&self, request: Request<ListOffersRequest>) -> Reply<ListOffersResponse> {
        let call = Call::new(request)?;
        call.reply(|state| call.search_offers(state))
    }

    async fn update_offer(&self, request: Request<UpdateOfferRequest>) -> Reply<Offer> {
        let call = Call::new(request)?;
        let id = call
            .commit(|state| {
                let old = call.find_managed_offer(state, &call.message.offer)?;
                let mut offer = old.clone();
                call.apply_terms(state, &mut offer, &call.message.terms.clone().unwrap_or_default())?;
                Ok(Action::PutOffer(PutOffer { old: Some(old.clone().into()), offer: Some(offer.into()) }))
            })
            .await?;
        call.reply_with_offer(&id)
    }

    async fn delete_offer(&self, request: Request<DeleteOfferRequest>) -> Reply<DeleteOfferResponse> {
        let call = Call::new(request)?;
        let id = call
            .commit(|state| {
                let offer = call.find_managed_offer(state, &call.message.offer)?;
                Ok(Action::DeleteOffer(offer.id.to_string()))
            })
            .await?;
        Ok(Response::new(DeleteOfferResponse { id }))
    }
}

impl Call<CreateOfferRequest> {
    fn plan_offer(&self, state: &State) -> Result<Action, Status> {
        let CreateOfferRequest { pool, gpu, .. } = &self.message;
        let catalogue = &state.fleet.catalogue;
        let mut offer = records::Offer {
            id: OfferId::from_entropy(self.leader.entropy()),
            pool_id: self.find_managed_pool(state, pool)?.id.clone(),
            gpu: catalogue.selector(gpu).ok_or_else(|| catalogue.unknown_model_error(gpu))?,
            time_zone: "UTC".to_owned(),
            ..records::Offer::default()
        };
        let mut terms = self.message.terms.clone().unwrap_or_default();
        // An offer with a schedule takes only spot VMs, so its spot floor can serve as its price.
        if terms.price_micros.is_none() && non_blank(terms.schedule()).is_some() {
            terms.price_micros = terms.spot_floor_micros;
        }
        if terms.price_micros.is_none() {
            return Err(Status::invalid_argument("an offer needs a --price, or with a --schedule a --spot-floor"));
        }
        self.apply_terms(state, &mut offer, &terms)?;
        check_not_only_test_gpus(state, &offer)?;
        Ok(Action::PutOffer(PutOffer { old: None, offer: Some(offer.into()) }))
    }
}

/// An offer may be made before its hosts have joined, but not if all the GPUs that it matches are emulated or
/// simulated.
fn check_not_only_test_gpus(state: &State, offer: &records::Offer) -> Result<(), Status> {
    let mut kinds = Vec::new();
    for host in state.hosts_in(state.market.find_pool(&offer.pool_id)?) {
        let gpus = host.inventory.gpus.iter().filter(|gpu| offer.specificity_for(host, gpu).is_some());
        kinds.extend(gpus.map(|gpu| gpu.kind()));
    }
    if kinds.is_empty() || kinds.contains(&Kind::Real) || state.settings().allow_test_offers {
        return Ok(());
    }
    Err(Status::failed_precondition(
        "those GPUs are emulated or simulated, and can be offered only if the controller has --allow-test-offers",
    ))
}

impl<T> Call<T> {
    fn find_visible_offer<'a>(
        &self,
        state: &'a State,
        id: &str,
    ) -> Result<(&'a records::Offer, &'a records::Pool), Status> {
        let missing = || not_found::<records::Offer>(id.trim());
        let offer = state.market.offers.get(&id.trim().into()).ok_or_else(missing)?;
        let pool = self.find_visible_pool(state, &offer.pool_id).map_err(|_| missing())?;
        Ok((offer, pool))
    }

    fn find_managed_offer<'a>(&self, state: &'a State, id: &str) -> Result<&'a records::Offer, Status> {
        let (offer, pool) = self.find_visible_offer(state, id)?;
        self.check_manages_pool(pool)?;
        Ok(offer)
    }

    fn reply_with_offer(&self, id: &str) -> Reply<Offer> {
        self.reply(|state| {
            let (offer, pool) = self.find_visible_offer(state, id)?;
            Ok(self.offer_view(state, pool, offer))
        })
    }

    /// Sets the terms that the request gives. An empty schedule or end removes it.
    fn apply_terms(&self, state: &State, offer: &mut records::Offer, terms: &OfferTerms) -> Result<(), Status> {
        apply_prices_and_schedule(offer, terms)?;
        let zone = time_zone(terms.time_zone.as_deref().map_or(&offer.time_zone, str::trim))?;
        offer.time_zone = zone.iana_name().unwrap_or("UTC").to_owned();
        if let Some(end) = &terms.end {
            offer.end_time_ms = non_blank(end).map(|end| parse_end(end, &zone, self.leader.now_ms())).transpose()?;
        }
        if let Some(Strings { values }) = &terms.only {
            if values.len() > MAX_ONLY_ENTRIES {
                return Err(invalid!("--only can name at most {MAX_ONLY_ENTRIES} hosts or GPUs").into());
            }
            offer.only =
                values.iter().map(|given| self.resolve_only_entry(state, offer, given)).collect::<Result<_, _>>()?;
        }
        Ok(())
    }

    /// Turns one value of `--only`, which names a host or a GPU, into `HOST_ID` or `HOST_ID/GPU_ID`.
    fn resolve_only_entry(&self, state: &State, offer: &records::Offer, given: &str) -> Result<String, Status> {
        let is_in_pool = |host: &records::Host| state.market.pool_of(host).id == offer.pool_id;
        let names_gpu = given.contains(['/', ':']);
        if !names_gpu {
            let host = self.find_visible_host(state, given)?;
            if !is_in_pool(host) {
                return Err(invalid!("the host {} is not in that pool", host.name()).into());
            }
            return Ok(host.id.to_string());
        }
        let (host, gpu) = state.fleet.find_gpu(given, is_in_pool)?;
        if !host.model_of(gpu).is_some_and(|model| model.matches(&offer.gpu)) {
            return Err(invalid!("{} is a {}, and the offer is of {}", quoted(given), gpu.model, offer.gpu).into());
        }
        Ok(format!("{}/{}", host.id, gpu.id))
    }
}

fn apply_prices_and_schedule(offer: &mut records::Offer, terms: &OfferTerms) -> Result<(), Invalid> {
    let check_price = |flag, given| money::checked(flag, given, MAX_PRICE);
    offer.price_micros = check_price("--price", terms.price_micros)?.unwrap_or(offer.price_micros);
    offer.spot_floor_micros = check_price("--spot-floor", terms.spot_floor_micros)?.or(offer.spot_floor_micros);
    offer.disk_price_micros = check_price("--disk-price", terms.disk_price_micros)?.unwrap_or(offer.disk_price_micros);
    if let Some(given) = &terms.schedule {
        offer.schedule = non_blank(given).map(String::from);
        if let Some(schedule) = &offer.schedule {
            Schedule::parse(schedule)?;
        }
    }
    if let Some(floor_micros) = offer.spot_floor_micros
        && floor_micros > offer.price_micros
    {
        if offer.schedule.is_none() || terms.price_micros.is_some() {
            return Err(invalid!("the --spot-floor must not be above the --price"));
        }
        // Nobody pays the on-demand price of an offer with a schedule, so that price just follows the floor.
        offer.price_micros = floor_micros;
    }
    Ok(())
}
