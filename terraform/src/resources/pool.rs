//! The resource `gpucloud_pool`: a group of hosts with one owner.

use gpucloud_api::v1::pool::Visibility;
use gpucloud_api::v1::pool_service_client::PoolServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::call;
use gpucloud_common::money::MAX_AMOUNT;

use super::{ResourceApi, ResourceType, Update, declare};
use crate::kind::{Kind, NAME, PRICE};
use crate::object;
use crate::operation::{Operation, Result};
use crate::schema::{optional, required};
use crate::value::Object;

pub const EXAMPLE: &str = include_str!("../../examples/offer.tf");

pub fn resource_type() -> ResourceType {
    let attributes = vec![
        required("name", NAME, "The pool's name, which is unique in the cloud.").requires_replace(),
        optional("public", Kind::Bool, "Whether every tenant may rent the pool's GPUs.").default_value(false),
        optional(
            "shared_with",
            Kind::set_of(Kind::Reference),
            "The tenants that may rent the pool's GPUs although it is not public.",
        ),
        optional("tariff", PRICE, "What the pool's owner pays for a kWh of electricity, for the earnings report.")
            .default_value(0),
        optional(
            "hardware_cost",
            Kind::Money(MAX_AMOUNT),
            "What the owner paid for the pool's machines, for the earnings report.",
        )
        .default_value(0),
    ];
    let description = "A group of hosts with one owner, who can rent out their GPUs. A pool \
                       can be destroyed only when it has no hosts.";
    declare("pool", description, EXAMPLE, attributes, PoolApi)
}

fn settings(wanted: &Object) -> PoolSettings {
    PoolSettings {
        public: Some(wanted.flag("public")),
        shared_with: Some(Strings { values: wanted["shared_with"].texts() }),
        tariff_micros: wanted["tariff"].int(),
        hardware_cost_micros: wanted["hardware_cost"].int(),
    }
}

struct PoolApi;

#[tonic::async_trait(?Send)]
impl ResourceApi for PoolApi {
    async fn create(&self, operation: &Operation<'_>, wanted: &Object) -> Result<Object> {
        let request = CreatePoolRequest { name: wanted.text("name"), settings: Some(settings(wanted)) };
        Ok(object! { "id": call!(operation.client, PoolServiceClient.create_pool, request).await?.id })
    }

    async fn read(&self, operation: &Operation<'_>, current: &Object) -> Result<Object> {
        let pool =
            call!(operation.client, PoolServiceClient.get_pool, GetPoolRequest { pool: current.text("id") }).await?;
        Ok(object! {
            "tenant": if pool.provider.is_empty() { &operation.tenant } else { &pool.provider }.as_str(),
            "public": pool.visibility() == Visibility::Public,
            "id": pool.id,
            "name": pool.name,
            "shared_with": pool.shared_with,
            "tariff": pool.tariff_micros,
            "hardware_cost": pool.hardware_cost_micros,
        })
    }

    async fn update(&self, operation: &Operation<'_>, update: &Update<'_>) -> Result {
        let mut settings = settings(update.new);
        // The list is sent only when it changes, because the operator's pool refuses any list, even an empty one.
        if !update.changes_any(&["shared_with"]) {
            settings.shared_with = None;
        }
        let request = UpdatePoolRequest { pool: update.new.text("id"), settings: Some(settings), readmit: false };
        call!(operation.client, PoolServiceClient.update_pool, request).await.map(drop)
    }

    async fn delete(&self, operation: &Operation<'_>, current: &Object) -> Result {
        call!(operation.client, PoolServiceClient.delete_pool, DeletePoolRequest { pool: current.text("id") })
            .await
            .map(drop)
    }
}
