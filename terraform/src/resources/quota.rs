use gpucloud_api::v1::amounts::OfModel;
use gpucloud_api::v1::quota_service_client::QuotaServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use tonic::Status;

use super::{Calls, Declared, Update, declare, tenant};
use crate::job::{Job, Result};
use crate::kind::{COUNT, Kind, SIZE};
use crate::object;
use crate::schema::optional;
use crate::value::Object;

pub fn declared() -> Declared {
    let attributes = vec![
        optional("user", Kind::Reference, "Without one it is the whole tenant's, which only an operator sets.").fixed(),
        optional("gpus", COUNT, "In on-demand VMs."),
        optional("models", Kind::PerModel, "Likewise, by model or family, as `{ a100 = 4 }`."),
        optional("spot_gpus", COUNT, "In spot VMs."),
        optional("disk", SIZE, "Of root disks, volumes, snapshots and shares, such as `2T`."),
    ];
    let about = "How much a tenant or a user may have at once. What it leaves out is unlimited.";
    declare(("quota", tenant::EXAMPLE), about, attributes, Limits)
}

/// Its id is TENANT or TENANT/USER.
struct Limits;

fn user_in(meant: &Object) -> String {
    meant["id"].text().split_once('/').map_or("", |(_, user)| user).to_owned()
}

async fn get(job: &Job<'_>, user: &str) -> Result<Amounts> {
    let quotas = list!(job.client, QuotaServiceClient.list_quotas, ListQuotasRequest, quotas).await?;
    let missing = || Status::not_found(format!("the tenant {} has no user {user}", job.tenant));
    Ok(quotas.into_iter().find(|it| it.user == user).ok_or_else(missing)?.limits.unwrap_or_default())
}

/// Lifts all that `wanted` lacks.
async fn set(job: &Job<'_>, user: String, wanted: &Object) -> Result {
    let lifted = get(job, &user).await?.models.into_iter().map(|it| OfModel { gpus: None, ..it });
    let models = wanted["models"].entries().map(|(model, gpus)| OfModel { model: model.clone(), gpus: gpus.int() });
    let [gpus, spot_gpus, disk_mib] = ["gpus", "spot_gpus", "disk"].map(|it| wanted[it].int());
    let change = Some(QuotaChange {
        set: Some(Amounts { gpus, models: lifted.chain(models).collect(), spot_gpus, disk_mib }),
        lift_gpus: gpus.is_none(),
        lift_spot_gpus: spot_gpus.is_none(),
        lift_disk: disk_mib.is_none(),
    });
    match user.is_empty() {
        true => call!(job.client, QuotaServiceClient.set_tenant_quota, SetTenantQuotaRequest { change }).await?,
        false => call!(job.client, QuotaServiceClient.set_user_quota, SetUserQuotaRequest { user, change }).await?,
    };
    Ok(())
}

#[tonic::async_trait(?Send)]
impl Calls for Limits {
    async fn create(&self, job: &Job<'_>, wanted: &Object) -> Result<Object> {
        set(job, wanted.text("user"), wanted).await?;
        Ok(object! { "id": format!("{}/{}", job.tenant, wanted["user"].text()).trim_end_matches('/') })
    }

    async fn read(&self, job: &Job<'_>, meant: &Object) -> Result<Object> {
        let it = get(job, &user_in(meant)).await?;
        let models = Object::from_iter(it.models.into_iter().map(|it| (it.model, it.gpus.into())));
        Ok(
            object! { "user": user_in(meant), "gpus": it.gpus, "models": models, "spot_gpus": it.spot_gpus, "disk": it.disk_mib },
        )
    }

    async fn update(&self, job: &Job<'_>, update: &Update<'_>) -> Result {
        set(job, user_in(update.new), update.new).await
    }

    async fn delete(&self, job: &Job<'_>, meant: &Object) -> Result {
        set(job, user_in(meant), &Object::default()).await
    }

    fn locate(&self, id: &str) -> Object {
        object! { "tenant": id.split('/').next(), "id": id }
    }

    fn import_form(&self) -> &'static str {
        "TENANT[/USER]"
    }
}
