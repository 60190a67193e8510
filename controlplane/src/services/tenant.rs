use gpucloud_api::net::{check_interface_name, normal_ranges};
use gpucloud_api::v1::tenant_service_server::TenantService;
use gpucloud_api::v1::*;
use gpucloud_common::ids::{self, TenantId};
use gpucloud_state::store::command::Action;
use gpucloud_state::{CLOUD, State, not_found, store};
use tonic::{Request, Response, Status};

use super::Api;
use super::call::{Call, Reply, paginate};

const MAX_REQUESTS_PER_SECOND: u32 = 100_000;
const MAX_WEIGHT: u32 = 1000;

#[tonic::async_trait]
impl TenantService for Api {
    async fn create_tenant(&self, request: Request<CreateTenantRequest>) -> Reply<Tenant> {
        let call = self.call(request)?;
        ids::check_name("tenant", &call.message.name)?;
        let id = TenantId::from_entropy(self.core.ambient.entropy()).to_string();
        let tenant = store::Tenant { id, name: call.message.name.clone(), ..store::Tenant::default() };
        let id = call.commit(|_| Ok(Action::CreateTenant(tenant))).await?;
        call.reply_with_tenant(&id)
    }

    async fn list_tenants(&self, request: Request<ListTenantsRequest>) -> Reply<ListTenantsResponse> {
        let call = self.call(request)?;
        call.reply(|state| {
            let from =
                |first: &str| state.access.tenants.in_scope(CLOUD, first).filter_map(|it| call.tenant_view(state, it));
            let (tenants, next_page_token) = paginate(&call.message.page, from, |tenant| tenant.name.clone());
            Ok(ListTenantsResponse { tenants, next_page_token })
        })
    }

    async fn get_tenant(&self, request: Request<GetTenantRequest>) -> Reply<Tenant> {
        let call = self.call(request)?;
        let wanted = Some(call.message.tenant.trim()).filter(|name| !name.is_empty()).unwrap_or(call.tenant());
        call.reply_with_tenant(wanted)
    }

    async fn update_tenant(&self, request: Request<UpdateTenantRequest>) -> Reply<Tenant> {
        let call = self.call(request)?;
        let mut update = call.message.clone();
        if update.requests_per_second.is_some_and(|rate| !(1..=MAX_REQUESTS_PER_SECOND).contains(&rate)) {
            return Err(Status::invalid_argument(format!("--rate must be from 1 to {MAX_REQUESTS_PER_SECOND}")));
        }
        if let Some(ranges) = &mut update.allowed_ranges {
            ranges.values = normal_ranges(&ranges.values)?;
        }
        if update.weight.is_some_and(|weight| !(1..=MAX_WEIGHT).contains(&weight)) {
            return Err(Status::invalid_argument(format!("--weight must be from 1 to {MAX_WEIGHT}")));
        }
        super::vm_spec::checked_limits(update.vm_limits)?;
        update.bridge.iter().filter(|name| !name.is_empty()).try_for_each(|name| check_interface_name(name))?;
        let id = call.commit(|state| {
            let tenant = state.access.tenants.find(CLOUD, &update.tenant)?.id.clone();
            Ok(Action::UpdateTenant(UpdateTenantRequest { tenant, ..update }))
        });
        let id = id.await?;
        call.reply_with_tenant(&id)
    }

    async fn set_timeouts(&self, request: Request<SetTimeoutsRequest>) -> Reply<Tenant> {
        let call = self.call(request)?;
        let (tenant_id, timeouts) =
            (call.tenant().to_owned(), super::vm_spec::checked_timeouts(call.message.timeouts)?);
        let set = store::SetTimeouts { tenant_id, timeouts, by_operator: call.caller.is_operator() };
        call.reply_with_tenant(&call.commit(|_| Ok(Action::SetTimeouts(set))).await?)
    }

    async fn delete_tenant(&self, request: Request<DeleteTenantRequest>) -> Reply<DeleteTenantResponse> {
        let call = self.call(request)?;
        let id = call.commit(|state| {
            Ok(Action::DeleteTenant(state.access.tenants.find(CLOUD, &call.message.tenant)?.id.clone()))
        });
        Ok(Response::new(DeleteTenantResponse { id: id.await? }))
    }
}

impl<T> Call<T> {
    fn reply_with_tenant(&self, name: &str) -> Reply<Tenant> {
        self.reply(|state| {
            let own = state.access.tenants.find(CLOUD, name).ok().and_then(|tenant| self.tenant_view(state, tenant));
            Ok(own.ok_or_else(|| not_found::<store::Tenant>(name))?)
        })
    }

    /// `None` if the caller may not act in it.
    fn tenant_view(&self, state: &State, tenant: &store::Tenant) -> Option<Tenant> {
        Some(Tenant {
            role: self.caller.role_in(state, &tenant.id)?.into(),
            id: tenant.id.clone(),
            name: tenant.name.clone(),
            requests_per_second: tenant.rate(),
            allowed_ranges: tenant.allowed_ranges.clone(),
            bridge: tenant.bridge.clone(),
            timeouts: Some(tenant.timeouts()),
            weight: tenant.queue_weight(),
            vm_limits: Some(tenant.vm_limits.unwrap_or_default()),
        })
    }
}
