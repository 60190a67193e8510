//! API tokens and join tokens. Only the reply to their creation has their secrets.

use gpucloud_api::v1::join_token::Role;
use gpucloud_api::v1::join_token_service_client::JoinTokenServiceClient;
use gpucloud_api::v1::token_service_client::TokenServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use gpucloud_common::text::printable;

use super::{Calls, Declared, declare, gone, pool, shouted, tenant};
use crate::job::{Job, Result};
use crate::kind::{Kind, TEXT};
use crate::object;
use crate::schema::{Attribute, chosen, optional, output};
use crate::value::Object;

fn with_secret(inputs: impl IntoIterator<Item = Attribute>) -> Vec<Attribute> {
    let outputs = [
        output("token", TEXT, "The secret. An import lacks it.").sensitive(),
        output("expire_time", TEXT, "After this, the next apply makes a new one."),
    ];
    inputs.into_iter().map(Attribute::fixed).chain(outputs).collect()
}

pub fn token() -> Declared {
    let attributes = with_secret([
        chosen("user", Kind::Reference, "The provider's by default."),
        optional("ttl", Kind::Seconds(0..=u32::MAX), "`90d` by default, and `0s` for ever.").unreadable(),
        optional("note", Kind::Text(|text| Ok(printable(text).trim().to_owned())), "What it is for."),
    ]);
    declare(("token", tenant::EXAMPLE), "What a user signs in with.", attributes, ForUsers)
}

pub fn join_token() -> Declared {
    let attributes = with_secret([
        optional("role", Kind::Choice(&["host", "controller"]), "What a machine joins as.").or("host"),
        chosen("pool", Kind::Reference, "That a host joins. The operator's by default."),
        optional("ttl", Kind::Seconds(1..=365 * 86_400), "`1h` by default.").unreadable(),
        optional("reusable", Kind::Bool, "Whether more than one machine may join with it.").or(false),
    ]);
    declare(("join_token", pool::EXAMPLE), "What a machine joins the cloud with.", attributes, ForMachines)
}

struct ForUsers;

#[tonic::async_trait(?Send)]
impl Calls for ForUsers {
    async fn create(&self, job: &Job<'_>, wanted: &Object) -> Result<Object> {
        let request = CreateTokenRequest {
            metrics_only: false,
            user: wanted.text("user"),
            ttl_s: wanted["ttl"].int(),
            note: wanted.text("note"),
        };
        let made = call!(job.client, TokenServiceClient.create_token, request).await?;
        job.warn(made.warnings);
        Ok(object! { "id": made.id, "token": made.token })
    }

    async fn read(&self, job: &Job<'_>, meant: &Object) -> Result<Object> {
        // A tenant's list lacks the tokens of an operator who is no member of it.
        let client = job.client.clone().in_tenant(Some(job.tenant.as_str()).filter(|_| !job.session.is_operator))?;
        let tokens = list!(client, TokenServiceClient.list_tokens, ListTokensRequest, tokens).await?;
        let it = tokens.into_iter().find(|it| it.id == meant["id"].text()).ok_or_else(gone)?;
        Ok(object! { "id": it.id, "user": it.user, "note": it.note, "expire_time": it.expire_time })
    }

    async fn delete(&self, job: &Job<'_>, meant: &Object) -> Result {
        call!(job.client, TokenServiceClient.revoke_token, RevokeTokenRequest { token: meant.text("id") })
            .await
            .map(drop)
    }

    fn import_form(&self) -> &'static str {
        "[TENANT/]ID"
    }
}

struct ForMachines;

#[tonic::async_trait(?Send)]
impl Calls for ForMachines {
    async fn create(&self, job: &Job<'_>, wanted: &Object) -> Result<Object> {
        let request = CreateJoinTokenRequest {
            role: Role::from_str_name(&shouted(wanted, "role")).unwrap_or_default().into(),
            ttl_s: wanted["ttl"].int(),
            reusable: wanted.flag("reusable"),
            pool: wanted.text("pool"),
        };
        let made = call!(job.client, JoinTokenServiceClient.create_join_token, request).await?;
        job.warn(made.warnings);
        Ok(object! { "id": made.id, "token": made.token })
    }

    async fn read(&self, job: &Job<'_>, meant: &Object) -> Result<Object> {
        let tokens =
            list!(job.client, JoinTokenServiceClient.list_join_tokens, ListJoinTokensRequest, join_tokens).await?;
        let it = tokens.into_iter().find(|it| it.id == meant["id"].text()).ok_or_else(gone)?;
        Ok(object! {
            "role": it.role().as_str_name().to_lowercase(),
            "id": it.id,
            "pool": it.pool,
            "reusable": it.reusable,
            "expire_time": it.expire_time,
        })
    }

    async fn delete(&self, job: &Job<'_>, meant: &Object) -> Result {
        let request = DeleteJoinTokenRequest { join_token: meant.text("id") };
        call!(job.client, JoinTokenServiceClient.delete_join_token, request).await.map(drop)
    }

    fn import_form(&self) -> &'static str {
        "[TENANT/]ID"
    }
}
