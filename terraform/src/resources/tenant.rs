use gpucloud_api::net::{check_interface_name, normal_ranges};
use gpucloud_api::v1::tenant_service_client::TenantServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::call;

use super::{Calls, Declared, Update, declare, limits};
use crate::job::{Job, Result};
use crate::kind::{Kind, NAME};
use crate::object;
use crate::schema::{optional, required};
use crate::value::Object;

pub const EXAMPLE: &str = include_str!("../../examples/team.tf");

pub fn declared() -> Declared {
    let bridge = Kind::Text(|name| check_interface_name(name).map(|()| name.to_owned()));
    let mut attributes = vec![
        required("name", NAME, "Unique in the cloud.").fixed(),
        optional("requests_per_second", Kind::Int(1..=100_000), "Of all its users together.").or(100),
        optional("weight", Kind::Int(1..=1000), "Its part of the queue's turns.").or(1),
        optional("allowed_ranges", Kind::Texts(normal_ranges), "The private ranges that its VMs may reach."),
        optional("bridge", bridge, "The hosts' bridge on which its VMs get a second interface."),
    ];
    attributes.extend(limits::attributes());
    let about = "A group that shares hosts with others, and nothing else. Its limits are the most for each of its VMs.";
    declare(("tenant", EXAMPLE), about, attributes, Group)
}

struct Group;

#[tonic::async_trait(?Send)]
impl Calls for Group {
    async fn create(&self, job: &Job<'_>, wanted: &Object) -> Result<Object> {
        let request = CreateTenantRequest { name: wanted.text("name") };
        Ok(object! { "id": call!(job.client, TenantServiceClient.create_tenant, request).await?.id })
    }

    async fn complete(&self, job: &Job<'_>, wanted: &Object) -> Result {
        let request = UpdateTenantRequest {
            tenant: wanted.text("id"),
            requests_per_second: wanted["requests_per_second"].int(),
            allowed_ranges: Some(Strings { values: wanted["allowed_ranges"].texts() }),
            bridge: Some(wanted.text("bridge")),
            vm_limits: limits::io(wanted),
            weight: wanted["weight"].int(),
        };
        call!(job.client, TenantServiceClient.update_tenant, request).await?;
        let within = job.client.clone().in_tenant(Some(wanted["name"].text()))?;
        call!(within, TenantServiceClient.set_timeouts, SetTimeoutsRequest { timeouts: limits::timeouts(wanted) })
            .await
            .map(drop)
    }

    async fn read(&self, job: &Job<'_>, meant: &Object) -> Result<Object> {
        let it =
            call!(job.client, TenantServiceClient.get_tenant, GetTenantRequest { tenant: meant.text("id") }).await?;
        let mut found = limits::meaning(it.vm_limits, it.timeouts);
        // The cloud shows the lesser of ours and its admins', so only a longer one is drift. An import takes what is shown.
        for name in limits::TIMEOUT_NAMES.into_iter().filter(|_| !meant["name"].is_null()) {
            if found[name].int::<u32>().is_some_and(|shown| meant[name].int().is_none_or(|ours| shown <= ours)) {
                found.remove(name);
            }
        }
        Ok(found.with(object! {
            "id": it.id,
            "name": it.name,
            "requests_per_second": it.requests_per_second,
            "weight": it.weight,
            "allowed_ranges": it.allowed_ranges,
            "bridge": it.bridge,
        }))
    }

    async fn update(&self, job: &Job<'_>, update: &Update<'_>) -> Result {
        self.complete(job, update.new).await
    }

    async fn delete(&self, job: &Job<'_>, meant: &Object) -> Result {
        call!(job.client, TenantServiceClient.delete_tenant, DeleteTenantRequest { tenant: meant.text("id") })
            .await
            .map(drop)
    }

    fn import_form(&self) -> &'static str {
        "NAME"
    }
}
