//! The resources `gpucloud_token` and `gpucloud_join_token`. The API returns a token's secret only when it is created.

use gpucloud_api::v1::join_token::Role;
use gpucloud_api::v1::join_token_service_client::JoinTokenServiceClient;
use gpucloud_api::v1::token_service_client::TokenServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use gpucloud_common::text::printable;

use super::{ResourceApi, ResourceType, api_enum_name, declare, not_found, pool, tenant};
use crate::kind::{Kind, TEXT};
use crate::object;
use crate::operation::{Operation, Result};
use crate::schema::{Attribute, optional, optional_computed, output};
use crate::value::Object;

fn token_attributes(inputs: impl IntoIterator<Item = Attribute>) -> Vec<Attribute> {
    let outputs = [
        output("token", TEXT, "The token itself, which is a secret. An import cannot read it.").sensitive(),
        output("expire_time", TEXT, "When the token expires. After that, the next apply creates a new token."),
    ];
    inputs.into_iter().map(Attribute::requires_replace).chain(outputs).collect()
}

pub fn token() -> ResourceType {
    let attributes = token_attributes([
        optional_computed(
            "user",
            Kind::Reference,
            "The user that the token signs in. Defaults to the provider's user.",
        ),
        optional(
            "ttl",
            Kind::Seconds(0..=u32::MAX),
            "How long the token works, or `0s` for no expiry. Defaults to `90d`.",
        )
        .unreadable(),
        optional(
            "note",
            Kind::Text(|text| Ok(printable(text).trim().to_owned())),
            "A note that says what the token is for.",
        ),
    ]);
    declare("token", "An API token, which signs a user in.", tenant::EXAMPLE, attributes, TokenApi)
}

pub fn join_token() -> ResourceType {
    let attributes = token_attributes([
        optional("role", Kind::Choice(&["host", "controller"]), "What a machine joins as.").default_value("host"),
        optional_computed("pool", Kind::Reference, "The pool that a host joins. Defaults to the operator's pool."),
        optional("ttl", Kind::Seconds(1..=365 * 86_400), "How long the token works. Defaults to `1h`.").unreadable(),
        optional("reusable", Kind::Bool, "Whether more than one machine may join with the token.").default_value(false),
    ]);
    let description = "A token with which a new host or controller joins the cloud.";
    declare("join_token", description, pool::EXAMPLE, attributes, JoinTokenApi)
}

struct TokenApi;

#[tonic::async_trait(?Send)]
impl ResourceApi for TokenApi {
    async fn create(&self, operation: &Operation<'_>, wanted: &Object) -> Result<Object> {
        let request = CreateTokenRequest {
            metrics_only: false,
            user: wanted.text("user"),
            ttl_s: wanted["ttl"].int(),
            note: wanted.text("note"),
        };
        let token = call!(operation.client, TokenServiceClient.create_token, request).await?;
        operation.warn(token.warnings);
        Ok(object! { "id": token.id, "token": token.token })
    }

    async fn read(&self, operation: &Operation<'_>, current: &Object) -> Result<Object> {
        // An operator lists the tokens of all tenants, because a tenant's list lacks those of an operator who is no
        // member.
        let tenant = if operation.session.is_operator { None } else { Some(operation.tenant.as_str()) };
        let client = operation.client.clone().in_tenant(tenant)?;
        let tokens = list!(client, TokenServiceClient.list_tokens, ListTokensRequest, tokens).await?;
        let token = tokens.into_iter().find(|token| token.id == current["id"].text()).ok_or_else(not_found)?;
        Ok(object! { "id": token.id, "user": token.user, "note": token.note, "expire_time": token.expire_time })
    }

    async fn delete(&self, operation: &Operation<'_>, current: &Object) -> Result {
        let request = RevokeTokenRequest { token: current.text("id") };
        call!(operation.client, TokenServiceClient.revoke_token, request).await.map(drop)
    }

    fn import_id_format(&self) -> &'static str {
        "[TENANT/]ID"
    }
}

struct JoinTokenApi;

#[tonic::async_trait(?Send)]
impl ResourceApi for JoinTokenApi {
    async fn create(&self, operation: &Operation<'_>, wanted: &Object) -> Result<Object> {
        let request = CreateJoinTokenRequest {
            role: Role::from_str_name(&api_enum_name(wanted, "role")).unwrap_or_default().into(),
            ttl_s: wanted["ttl"].int(),
            reusable: wanted.flag("reusable"),
            pool: wanted.text("pool"),
        };
        let token = call!(operation.client, JoinTokenServiceClient.create_join_token, request).await?;
        operation.warn(token.warnings);
        Ok(object! { "id": token.id, "token": token.token })
    }

    async fn read(&self, operation: &Operation<'_>, current: &Object) -> Result<Object> {
        let tokens =
            list!(operation.client, JoinTokenServiceClient.list_join_tokens, ListJoinTokensRequest, join_tokens)
                .await?;
        let token = tokens.into_iter().find(|token| token.id == current["id"].text()).ok_or_else(not_found)?;
        Ok(object! {
            "role": token.role().as_str_name().to_lowercase(),
            "id": token.id,
            "pool": token.pool,
            "reusable": token.reusable,
            "expire_time": token.expire_time,
        })
    }

    async fn delete(&self, operation: &Operation<'_>, current: &Object) -> Result {
        let request = DeleteJoinTokenRequest { join_token: current.text("id") };
        call!(operation.client, JoinTokenServiceClient.delete_join_token, request).await.map(drop)
    }

    fn import_id_format(&self) -> &'static str {
        "[TENANT/]ID"
    }
}
