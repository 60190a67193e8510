use gpucloud_api::v1::amounts::OfModel;
use gpucloud_api::v1::quota_service_server::QuotaService;
use gpucloud_api::v1::*;
use gpucloud_common::{Invalid, invalid};
use gpucloud_state::store::SetQuota;
use gpucloud_state::store::command::Action;
use gpucloud_state::{State, WHOLE_TENANT, covers};
use prost::Message;
use tonic::{Request, Status};

use super::Api;
use super::call::{Call, Reply, paginate};

#[tonic::async_trait]
impl QuotaService for Api {
    async fn set_tenant_quota(&self, request: Request<SetTenantQuotaRequest>) -> Reply<Quota> {
        let call = self.call(request)?;
        call.set_quota(&call.message.change, |_| Ok(WHOLE_TENANT.to_owned())).await
    }

    async fn set_user_quota(&self, request: Request<SetUserQuotaRequest>) -> Reply<Quota> {
        let call = self.call(request)?;
        call.set_quota(&call.message.change, |state| Ok(call.find_user(state, &call.message.user)?.id.clone())).await
    }

    async fn list_quotas(&self, request: Request<ListQuotasRequest>) -> Reply<ListQuotasResponse> {
        let call = self.call(request)?;
        call.reply(|state| {
            let from = |first: &str| {
                let users = state.access.users.members(call.tenant(), first).map(|user| user.id.as_str());
                first.is_empty().then_some(WHOLE_TENANT).into_iter().chain(users).map(|id| call.quota_view(state, id))
            };
            let (quotas, next_page_token) = paginate(&call.message.page, from, |quota| quota.user.clone());
            Ok(ListQuotasResponse { quotas, next_page_token })
        })
    }
}

fn selector(state: &State, given: &str) -> Result<String, Invalid> {
    let selector = state.fleet.catalogue.selector(given).ok_or_else(|| state.fleet.catalogue.unknown(given))?;
    match state.fleet.catalogue.models().iter().any(|model| covers(&selector, &model.name)) {
        true => Ok(selector),
        false => Err(invalid!(
            "a quota goes by the words of a model's name, and none has those of {selector}; see `gcloudctl gpu models`"
        )),
    }
}

impl<T: Message> Call<T> {
    async fn set_quota(
        &self,
        change: &Option<QuotaChange>,
        user_id: impl FnOnce(&State) -> Result<String, Status>,
    ) -> Reply<Quota> {
        let user_id = self.commit(|state| {
            let (user_id, mut change) = (user_id(state)?, change.clone().unwrap_or_default());
            for limit in &mut change.set.get_or_insert_default().models {
                limit.model = selector(state, &limit.model)?;
            }
            Ok(Action::SetQuota(SetQuota { tenant_id: self.tenant().to_owned(), user_id, change: Some(change) }))
        });
        let user_id = user_id.await?;
        self.reply(|state| Ok(self.quota_view(state, &user_id)))
    }

    fn quota_view(&self, state: &State, user_id: &str) -> Quota {
        let limits = state
            .access
            .tenants
            .get(&self.caller.tenant)
            .and_then(|tenant| tenant.quotas.get(user_id))
            .cloned()
            .unwrap_or_default();
        let (usage, count) =
            (state.usages.of(self.tenant(), user_id), |sum: i64| Some(sum.try_into().unwrap_or(u32::MAX)));
        let used = Amounts {
            gpus: count(usage.on_demand("")),
            models: limits
                .models
                .iter()
                .map(|it| OfModel { model: it.model.clone(), gpus: count(usage.on_demand(&it.model)) })
                .collect(),
            spot_gpus: count(usage.spot_gpus),
            disk_mib: count(usage.disk_mib),
        };
        Quota {
            tenant: state.tenant_name(self.tenant()),
            user: state.access.users.get(&user_id.into()).map(|user| user.name.clone()).unwrap_or_default(),
            limits: Some(limits),
            used: Some(used),
            recent_gpu_hours: state.recent_gpu_ms(self.tenant(), user_id, self.leader.ambient.now_ms()) as f64 / 3.6e6,
        }
    }
}
