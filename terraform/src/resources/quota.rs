//! The resource `gpucloud_quota`. Every tenant and user always has a quota, so creating this resource sets the limits,
//! and destroying it removes them.

use gpucloud_api::v1::amounts::OfModel;
use gpucloud_api::v1::quota_service_client::QuotaServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use tonic::Status;

use super::{ResourceApi, ResourceType, Update, declare, tenant};
use crate::kind::{COUNT, Kind, SIZE};
use crate::object;
use crate::operation::{Operation, Result};
use crate::schema::optional;
use crate::value::Object;

pub fn resource_type() -> ResourceType {
    let attributes = vec![
        optional(
            "user",
            Kind::Reference,
            "The user to limit. Without a user, the quota is the whole tenant's, which only an operator can set.",
        )
        .requires_replace(),
        optional("gpus", COUNT, "The most GPUs in on-demand VMs."),
        optional(
            "models",
            Kind::PerModel,
            "The most GPUs of each model or family in on-demand VMs, such as `{ a100 = 4 }`.",
        ),
        optional("spot_gpus", COUNT, "The most GPUs in spot VMs."),
        optional("disk", SIZE, "The most space in root disks, volumes, snapshots and shares together, such as `2T`."),
    ];
    let description = "Limits what a tenant or a user can have at once. Whatever is left out is unlimited.";
    declare("quota", description, tenant::EXAMPLE, attributes, QuotaApi)
}

/// A quota's id is TENANT or TENANT/USER.
struct QuotaApi;

fn user_from_id(current: &Object) -> String {
    current["id"].text().split_once('/').map_or("", |(_, user)| user).to_owned()
}

async fn get(operation: &Operation<'_>, user: &str) -> Result<Amounts> {
    let quotas = list!(operation.client, QuotaServiceClient.list_quotas, ListQuotasRequest, quotas).await?;
    let missing = || Status::not_found(format!("the tenant {} has no user {user}", operation.tenant));
    Ok(quotas.into_iter().find(|quota| quota.user == user).ok_or_else(missing)?.limits.unwrap_or_default())
}

/// Sets the limits in `wanted`, and removes all other limits.
async fn set(operation: &Operation<'_>, user: String, wanted: &Object) -> Result {
    let lifted = get(operation, &user).await?.models.into_iter().map(|limit| OfModel { gpus: None, ..limit });
    let models = wanted["models"].entries().map(|(model, gpus)| OfModel { model: model.clone(), gpus: gpus.int() });
    let [gpus, spot_gpus, disk_mib] = ["gpus", "spot_gpus", "disk"].map(|name| wanted[name].int());
    let change = Some(QuotaChange {
        set: Some(Amounts { gpus, models: lifted.chain(models).collect(), spot_gpus, disk_mib }),
        lift_gpus: gpus.is_none(),
        lift_spot_gpus: spot_gpus.is_none(),
        lift_disk: disk_mib.is_none(),
    });
    if user.is_empty() {
        call!(operation.client, QuotaServiceClient.set_tenant_quota, SetTenantQuotaRequest { change }).await?;
    } else {
        call!(operation.client, QuotaServiceClient.set_user_quota, SetUserQuotaRequest { user, change }).await?;
    }
    Ok(())
}

#[tonic::async_trait(?Send)]
impl ResourceApi for QuotaApi {
    async fn create(&self, operation: &Operation<'_>, wanted: &Object) -> Result<Object> {
        set(operation, wanted.text("user"), wanted).await?;
        Ok(object! { "id": format!("{}/{}", operation.tenant, wanted["user"].text()).trim_end_matches('/') })
    }

    async fn read(&self, operation: &Operation<'_>, current: &Object) -> Result<Object> {
        let limits = get(operation, &user_from_id(current)).await?;
        let models = Object::from_iter(limits.models.into_iter().map(|limit| (limit.model, limit.gpus.into())));
        Ok(object! {
            "user": user_from_id(current),
            "gpus": limits.gpus,
            "models": models,
            "spot_gpus": limits.spot_gpus,
            "disk": limits.disk_mib,
        })
    }

    async fn update(&self, operation: &Operation<'_>, update: &Update<'_>) -> Result {
        set(operation, user_from_id(update.new), update.new).await
    }

    async fn delete(&self, operation: &Operation<'_>, current: &Object) -> Result {
        set(operation, user_from_id(current), &Object::default()).await
    }

    fn parse_import_id(&self, id: &str) -> Object {
        object! { "tenant": id.split('/').next(), "id": id }
    }

    fn import_id_format(&self) -> &'static str {
        "TENANT[/USER]"
    }
}
