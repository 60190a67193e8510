use gpucloud_api::v1::pool::Visibility;
use gpucloud_api::v1::pool_service_client::PoolServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::call;
use gpucloud_common::money::MAX_AMOUNT;

use super::{Calls, Declared, Update, declare};
use crate::job::{Job, Result};
use crate::kind::{Kind, NAME, PRICE};
use crate::object;
use crate::schema::{optional, required};
use crate::value::Object;

pub const EXAMPLE: &str = include_str!("../../examples/offer.tf");

pub fn declared() -> Declared {
    let attributes = vec![
        required("name", NAME, "Unique in the cloud.").fixed(),
        optional("public", Kind::Bool, "Whether every tenant may rent in it.").or(false),
        optional(
            "shared_with",
            Kind::set_of(Kind::Reference),
            "The tenants that may rent in it although it is not public.",
        ),
        optional("tariff", PRICE, "What a kWh costs its provider.").or(0),
        optional("hardware_cost", Kind::Money(MAX_AMOUNT), "What its hosts have cost.").or(0),
    ];
    declare(
        ("pool", EXAMPLE),
        "The hosts of one provider. It can be destroyed only while it has none.",
        attributes,
        Hosts,
    )
}

fn settings(wanted: &Object) -> PoolSettings {
    PoolSettings {
        public: Some(wanted.flag("public")),
        shared_with: Some(Strings { values: wanted["shared_with"].texts() }),
        tariff_micros: wanted["tariff"].int(),
        hardware_cost_micros: wanted["hardware_cost"].int(),
    }
}

struct Hosts;

#[tonic::async_trait(?Send)]
impl Calls for Hosts {
    async fn create(&self, job: &Job<'_>, wanted: &Object) -> Result<Object> {
        let request = CreatePoolRequest { name: wanted.text("name"), settings: Some(settings(wanted)) };
        Ok(object! { "id": call!(job.client, PoolServiceClient.create_pool, request).await?.id })
    }

    async fn read(&self, job: &Job<'_>, meant: &Object) -> Result<Object> {
        let it = call!(job.client, PoolServiceClient.get_pool, GetPoolRequest { pool: meant.text("id") }).await?;
        Ok(object! {
            "tenant": if it.provider.is_empty() { &job.tenant } else { &it.provider }.as_str(),
            "public": it.visibility() == Visibility::Public,
            "id": it.id,
            "name": it.name,
            "shared_with": it.shared_with,
            "tariff": it.tariff_micros,
            "hardware_cost": it.hardware_cost_micros,
        })
    }

    async fn update(&self, job: &Job<'_>, update: &Update<'_>) -> Result {
        let mut settings = settings(update.new);
        // The operator's pool takes no such list, not even an empty one.
        settings.shared_with.take_if(|_| !update.has(&["shared_with"]));
        let request = UpdatePoolRequest { pool: update.new.text("id"), settings: Some(settings), readmit: false };
        call!(job.client, PoolServiceClient.update_pool, request).await.map(drop)
    }

    async fn delete(&self, job: &Job<'_>, meant: &Object) -> Result {
        call!(job.client, PoolServiceClient.delete_pool, DeletePoolRequest { pool: meant.text("id") }).await.map(drop)
    }
}
