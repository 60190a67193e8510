//! The resource `gpucloud_tenant`. A tenant is created with only its name, and then updated with its settings.

use gpucloud_api::net::{check_interface_name, normalize_ranges};
use gpucloud_api::v1::tenant_service_client::TenantServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::call;

use super::{ResourceApi, ResourceType, Update, declare, limits};
use crate::kind::{Kind, NAME};
use crate::object;
use crate::operation::{Operation, Result};
use crate::schema::{optional, required};
use crate::value::Object;

pub const EXAMPLE: &str = include_str!("../../examples/team.tf");

pub fn resource_type() -> ResourceType {
    let bridge = Kind::Text(|name| check_interface_name(name).map(|()| name.to_owned()));
    let mut attributes = vec![
        required("name", NAME, "The tenant's name, which is unique in the cloud.").requires_replace(),
        optional(
            "requests_per_second",
            Kind::Int(1..=100_000),
            "The most API requests each second, for all of the tenant's users together.",
        )
        .default_value(100),
        optional("weight", Kind::Int(1..=1000), "The tenant's share of the queue, relative to other tenants.")
            .default_value(1),
        optional(
            "allowed_ranges",
            Kind::Texts(normalize_ranges),
            "The private address ranges that the tenant's VMs may reach.",
        ),
        optional("bridge", bridge, "A bridge on the hosts, on which the tenant's VMs get a second interface."),
    ];
    attributes.extend(limits::attributes());
    let description = "A team or a customer, isolated from other tenants. Its limits and \
                       timeouts are the maximum for each of its VMs.";
    declare("tenant", description, EXAMPLE, attributes, TenantApi)
}

struct TenantApi;

#[tonic::async_trait(?Send)]
impl ResourceApi for TenantApi {
    async fn create(&self, operation: &Operation<'_>, wanted: &Object) -> Result<Object> {
        let request = CreateTenantRequest { name: wanted.text("name") };
        Ok(object! { "id": call!(operation.client, TenantServiceClient.create_tenant, request).await?.id })
    }

    async fn finish_create(&self, operation: &Operation<'_>, wanted: &Object) -> Result {
        let request = UpdateTenantRequest {
            tenant: wanted.text("id"),
            requests_per_second: wanted["requests_per_second"].int(),
            allowed_ranges: Some(Strings { values: wanted["allowed_ranges"].texts() }),
            bridge: Some(wanted.text("bridge")),
            vm_limits: limits::io(wanted),
            weight: wanted["weight"].int(),
        };
        call!(operation.client, TenantServiceClient.update_tenant, request).await?;
        let client = operation.client.clone().in_tenant(Some(wanted["name"].text()))?;
        let request = SetTimeoutsRequest { timeouts: limits::timeouts(wanted) };
        call!(client, TenantServiceClient.set_timeouts, request).await.map(drop)
    }

    async fn read(&self, operation: &Operation<'_>, current: &Object) -> Result<Object> {
        let tenant =
            call!(operation.client, TenantServiceClient.get_tenant, GetTenantRequest { tenant: current.text("id") })
                .await?;
        let mut found = limits::to_object(tenant.vm_limits, tenant.timeouts);
        // The cloud shows the shorter of the operator's timeout and that of the tenant's admins, so only a longer
        // timeout is drift. An import, which has no name yet, takes what is shown.
        let is_import = current["name"].is_null();
        for name in limits::TIMEOUT_NAMES {
            if !is_import
                && let Some(shown) = found[name].int::<u32>()
                && current[name].int().is_none_or(|configured| shown <= configured)
            {
                found.remove(name);
            }
        }
        Ok(found.with(object! {
            "id": tenant.id,
            "name": tenant.name,
            "requests_per_second": tenant.requests_per_second,
            "weight": tenant.weight,
            "allowed_ranges": tenant.allowed_ranges,
            "bridge": tenant.bridge,
        }))
    }

    async fn update(&self, operation: &Operation<'_>, update: &Update<'_>) -> Result {
        self.finish_create(operation, update.new).await
    }

    async fn delete(&self, operation: &Operation<'_>, current: &Object) -> Result {
        let request = DeleteTenantRequest { tenant: current.text("id") };
        call!(operation.client, TenantServiceClient.delete_tenant, request).await.map(drop)
    }

    fn import_id_format(&self) -> &'static str {
        "NAME"
    }
}
