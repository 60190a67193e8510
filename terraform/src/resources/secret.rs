//! The resource `gpucloud_secret`.

use gpucloud_api::v1::secret_service_client::SecretServiceClient;
use gpucloud_api::v1::{DeleteSecretRequest, ListSecretsRequest, Secret, SetSecretRequest};
use gpucloud_client::{call, list};
use gpucloud_common::environment::{check_secret_name, check_secret_value};

use super::{ResourceApi, ResourceType, Update, declare, not_found};
use crate::kind::Kind;
use crate::object;
use crate::operation::{Operation, Result};
use crate::schema::{optional, required};
use crate::value::Object;

pub fn resource_type() -> ResourceType {
    let name = Kind::Text(|text| check_secret_name(text).map(|()| text.to_owned()));
    let value = Kind::Text(|text| check_secret_value(text).map(|()| text.to_owned()));
    let attributes = vec![
        required("name", name, "The name of the environment variable, such as `HF_TOKEN`.").requires_replace(),
        required("value", value, "The value. The cloud never returns it, but Terraform's state holds it.")
            .sensitive()
            .unreadable(),
        optional(
            "shared",
            Kind::Bool,
            "Whether every member of the tenant can use the secret, and not only its owner.",
        )
        .default_value(false)
        .requires_replace(),
    ];
    let description = "A value that VMs and jobs get as an environment variable, from their next boot on.";
    declare("secret", description, include_str!("../../examples/secret.tf"), attributes, SecretApi)
}

struct SecretApi;

async fn set(operation: &Operation<'_>, wanted: &Object, only_if_new: bool) -> Result<Secret> {
    let request = SetSecretRequest {
        name: wanted.text("name"),
        value: wanted.text("value"),
        shared: wanted.flag("shared"),
        only_if_new,
    };
    call!(operation.client, SecretServiceClient.set_secret, request).await
}

#[tonic::async_trait(?Send)]
impl ResourceApi for SecretApi {
    async fn create(&self, operation: &Operation<'_>, wanted: &Object) -> Result<Object> {
        Ok(object! { "id": set(operation, wanted, true).await?.id })
    }

    /// The user's own secret is listed after a shared secret of the same name, and an import takes the user's.
    async fn read(&self, operation: &Operation<'_>, current: &Object) -> Result<Object> {
        let secrets = list!(operation.client, SecretServiceClient.list_secrets, ListSecretsRequest, secrets).await?;
        let is_wanted = |secret: &Secret| [&secret.id, &secret.name].contains(&&current.text("id"));
        let secret = secrets.into_iter().rfind(is_wanted).ok_or_else(not_found)?;
        Ok(object! { "id": secret.id, "name": secret.name, "shared": secret.shared })
    }

    async fn update(&self, operation: &Operation<'_>, Update { new, .. }: &Update<'_>) -> Result {
        set(operation, new, false).await.map(drop)
    }

    async fn delete(&self, operation: &Operation<'_>, current: &Object) -> Result {
        let request = DeleteSecretRequest { secret: current.text("id"), shared: current.flag("shared") };
        call!(operation.client, SecretServiceClient.delete_secret, request).await.map(drop)
    }
}
