use gpucloud_api::timestamp;
use gpucloud_api::v1::pool::Visibility;
use gpucloud_api::v1::pool_service_server::PoolService;
use gpucloud_api::v1::*;
use gpucloud_common::ids::{self, PoolId};
use gpucloud_common::invalid;
use gpucloud_common::money::{MAX_AMOUNT, MAX_PRICE, checked};
use gpucloud_common::text::quoted;
use gpucloud_planner::listing::survey;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::{self, EndRental};
use gpucloud_state::{CLOUD, Object, State};
use tonic::{Request, Response, Status};

use super::Api;
use super::call::{Call, Reply, paginate, short_text};

const MAX_SHARED_WITH: usize = 100;
const MAX_PROBLEMS: usize = 100;

#[tonic::async_trait]
impl PoolService for Api {
    async fn create_pool(&self, request: Request<CreatePoolRequest>) -> Reply<Pool> {
        let call = self.call(request)?;
        let (id, name) = (PoolId::from_entropy(self.core.ambient.entropy()).to_string(), call.message.name.clone());
        ids::check_name("pool", &name)?;
        let new = store::Pool { id, name, tenant_id: call.tenant().to_owned(), ..store::Pool::default() };
        call.reply_with_pool(
            &call.commit(|state| changed(state, new, &call.message.settings).map(Action::CreatePool)).await?,
        )
    }

    async fn get_pool(&self, request: Request<GetPoolRequest>) -> Reply<Pool> {
        let call = self.call(request)?;
        call.reply_with_pool(&call.message.pool)
    }

    async fn list_pools(&self, request: Request<ListPoolsRequest>) -> Reply<ListPoolsResponse> {
        let call = self.call(request)?;
        call.reply(|state| {
            let mut seen: Vec<_> = state.all_pools().filter(|pool| call.sees_pool(pool)).collect();
            seen.sort_by_key(|pool| &pool.name);
            let from = |first: &str| seen.split_off(seen.partition_point(|pool| *pool.name < *first)).into_iter();
            let (page, next_page_token) = paginate(&call.message.page, from, |pool| pool.name.clone());
            Ok(ListPoolsResponse {
                pools: page.into_iter().map(|it| call.pool_view(state, it)).collect(),
                next_page_token,
            })
        })
    }

    async fn update_pool(&self, request: Request<UpdatePoolRequest>) -> Reply<Pool> {
        let call = self.call(request)?;
        let id = call.commit(|state| {
            let old = call.own_pool(state, &call.message.pool)?;
            let mut pool = changed(state, old.clone(), &call.message.settings)?;
            pool.barred_tenant_ids.retain(|_| !call.message.readmit);
            Ok(Action::UpdatePool(store::UpdatePool { old: Some(old.clone()), pool: Some(pool) }))
        });
        call.reply_with_pool(&id.await?)
    }

    async fn delete_pool(&self, request: Request<DeletePoolRequest>) -> Reply<DeletePoolResponse> {
        let call = self.call(request)?;
        let id = call.commit(|state| Ok(Action::DeletePool(call.own_pool(state, &call.message.pool)?.id.clone())));
        Ok(Response::new(DeletePoolResponse { id: id.await? }))
    }

    async fn list_rentals(&self, request: Request<ListRentalsRequest>) -> Reply<ListRentalsResponse> {
        let call = self.call(request)?;
        call.reply(|state| {
            let mut all: Vec<_> = rentals(state, call.own_pool(state, &call.message.pool)?).map(|(_, it)| it).collect();
            all.sort_by(|a, b| a.id.cmp(&b.id));
            let from = |first: &str| all.split_off(all.partition_point(|it| *it.id < *first)).into_iter();
            let (rentals, next_page_token) = paginate(&call.message.page, from, |rental| rental.id.clone());
            Ok(ListRentalsResponse { rentals, next_page_token })
        })
    }

    async fn evict_rental(&self, request: Request<EvictRentalRequest>) -> Reply<Rental> {
        let call = self.call(request)?;
        let (wanted, reason) = (call.message.rental.trim(), short_text("--reason", &call.message.reason)?);
        let find = |state: &State| {
            let found = rentals(state, call.own_pool(state, &call.message.pool)?).find(|(_, it)| it.id == wanted);
            let missing = || format!("the pool has no rental {}; `gcloudctl pool rentals` shows them", quoted(wanted));
            found.map(|(vm, rental)| (vm.id.clone(), rental)).ok_or_else(|| Status::not_found(missing()))
        };
        let id = call.commit(|state| {
            call.own_pool(state, &call.message.pool)?;
            if reason.is_empty() {
                return Err(Status::invalid_argument("an eviction needs a --reason, which the renter will see"));
            }
            Ok(Action::EndRental(EndRental {
                vm_id: find(state)?.0,
                rental_id: wanted.to_owned(),
                reason,
                is_eviction: true,
            }))
        });
        let id = id.await?;
        // One that had not started is gone at once.
        call.reply(|state| Ok(find(state).map_or(Rental { id, is_ending: true, ..Rental::default() }, |(_, it)| it)))
    }

    async fn get_earnings(&self, request: Request<GetEarningsRequest>) -> Reply<Earnings> {
        self.call(request)?.earnings().await.map(Response::new)
    }
}

fn changed(state: &State, mut pool: store::Pool, settings: &Option<PoolSettings>) -> Result<store::Pool, Status> {
    let PoolSettings { public, shared_with, tariff_micros, hardware_cost_micros } =
        settings.clone().unwrap_or_default();
    if pool.is_operators() && (public == Some(false) || shared_with.is_some()) {
        Err(invalid!("the operator's pool is open to every tenant; quotas and offers limit its use"))?;
    }
    if let Some(Strings { values: names }) = shared_with {
        if names.len() > MAX_SHARED_WITH {
            Err(invalid!("a pool can be shared with at most {MAX_SHARED_WITH} tenants; make it --public"))?;
        }
        let id_of = |name: &String| state.access.tenants.find(CLOUD, name).map(|tenant| tenant.id.clone());
        let missing = |name| Status::not_found(format!("there is no tenant {}", quoted(name)));
        pool.shared_tenant_ids = names.iter().map(|it| id_of(it).map_err(|_| missing(it))).collect::<Result<_, _>>()?;
        pool.shared_tenant_ids.sort();
        pool.shared_tenant_ids.dedup();
    }
    Ok(store::Pool {
        public: public.unwrap_or(pool.public),
        tariff_micros: checked("--tariff", tariff_micros, MAX_PRICE)?.unwrap_or(pool.tariff_micros),
        hardware_cost_micros: checked("--hardware-cost", hardware_cost_micros, MAX_AMOUNT)?
            .unwrap_or(pool.hardware_cost_micros),
        ..pool
    })
}

/// They tell nothing of who rents.
fn rentals<'a>(state: &'a State, pool: &'a store::Pool) -> impl Iterator<Item = (&'a store::Vm, Rental)> {
    state.hosts_in(pool).flat_map(|host| state.renters_on(host)).map(|(vm, rental)| {
        let view = Rental {
            id: rental.id.clone(),
            host: state.host_name(&vm.host_id).to_owned(),
            model: vm.gpu_model.clone(),
            gpus: vm.gpus.clone(),
            spot: vm.spec().spot,
            price_micros: rental.price_micros,
            seconds: state.market.meters.get(&vm.id, false).map_or(0, |meter| (meter.counted_ms / 1000) as u32),
            end_time: gpucloud_api::timestamp_if_set(rental.end_time_ms),
            is_ending: vm.is_leaving(),
            currency: state.currency().to_owned(),
        };
        (vm, view)
    })
}

impl<T> Call<T> {
    fn reply_with_pool(&self, name: &str) -> Reply<Pool> {
        self.reply(|state| Ok(self.pool_view(state, self.seen_pool(state, name)?)))
    }

    fn pool_view(&self, state: &State, pool: &store::Pool) -> Pool {
        let visibility = match pool.shared_tenant_ids[..] {
            _ if pool.public => Visibility::Public,
            [] => Visibility::Private,
            _ => Visibility::Shared,
        };
        let for_all = Pool {
            id: pool.id.clone(),
            name: pool.name.clone(),
            provider: state.tenant_name(&pool.tenant_id),
            visibility: visibility.into(),
            hosts: state.hosts_in(pool).count() as u32,
            gpus: state.hosts_in(pool).map(|host| host.inventory().gpus.len() as u32).sum(),
            create_time: (!pool.is_operators()).then(|| timestamp(pool.create_time_ms)),
            ..Pool::default()
        };
        if !self.manages(pool) {
            return for_all;
        }
        let mut shared_with: Vec<_> = pool
            .shared_tenant_ids
            .iter()
            .filter_map(|id| Some(state.access.tenants.get(&id.into())?.name().to_owned()))
            .collect();
        shared_with.sort();
        let mut problems: Vec<_> = survey(state, pool).problems.into_iter().map(|(_, problem)| problem).collect();
        problems.dedup();
        problems.truncate(MAX_PROBLEMS);
        Pool {
            shared_with,
            barred_tenants: pool.barred_tenant_ids.len() as u32,
            tariff_micros: pool.tariff_micros,
            hardware_cost_micros: pool.hardware_cost_micros,
            problems,
            ..for_all
        }
    }
}
