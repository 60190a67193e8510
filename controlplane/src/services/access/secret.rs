//! `SecretService`: values that VMs and jobs get as environment variables, and that the API never returns.

use gpucloud_api::timestamp;
use gpucloud_api::v1::secret_service_server::SecretService;
use gpucloud_api::v1::*;
use gpucloud_common::environment::{check_secret_name, check_secret_value};
use gpucloud_common::ids::SecretId;
use gpucloud_state::proto::command::Action;
use gpucloud_state::{self as records, WHOLE_TENANT, proto, secret_scope};
use tonic::{Request, Response, Status};

use crate::services::Api;
use crate::services::request::{Call, Reply, paginate_by_position};

#[tonic::async_trait]
impl SecretService for Api {
    async fn set_secret(&self, request: Request<SetSecretRequest>) -> Reply<Secret> {
        let mut call = Call::new(request)?;
        // The value is taken out, so that the request's stored fingerprint cannot be used to guess it.
        let value = std::mem::take(&mut call.message.value);
        let SetSecretRequest { name, shared, only_if_new, .. } = &call.message;
        let owner_id = call.owner_of_secret(*shared)?;
        check_secret_name(name)?;
        check_secret_value(&value)?;
        let secret = proto::Secret {
            id: SecretId::from_entropy(call.leader.entropy()).into(),
            name: name.clone(),
            tenant_id: call.tenant_id().to_string(),
            owner_id: owner_id.to_owned(),
            sealed_value: call.seal(value.as_bytes())?,
            update_time_ms: 0,
        };
        let id = call
            .commit(|state| {
                state.check_protocol(2, "a secret")?;
                Ok(Action::SetSecret(proto::SetSecret { secret: Some(secret), only_if_new: *only_if_new }))
            })
            .await?;
        call.reply(|state| Ok(secret_view(state.access.secrets.require(&id)?)))
    }

    async fn list_secrets(&self, request: Request<ListSecretsRequest>) -> Reply<ListSecretsResponse> {
        let call = Call::new(request)?;
        let scopes = [WHOLE_TENANT, call.user_id()].map(|user_id| secret_scope(call.tenant_id(), user_id));
        call.reply(|state| {
            let visible = scopes.iter().flat_map(|scope| state.access.secrets.in_scope(scope, ""));
            let (secrets, next_page_token) = paginate_by_position(&call.message.page, visible.map(secret_view));
            Ok(ListSecretsResponse { secrets, next_page_token })
        })
    }

    async fn delete_secret(&self, request: Request<DeleteSecretRequest>) -> Reply<DeleteSecretResponse> {
        let call = Call::new(request)?;
        let DeleteSecretRequest { secret, shared } = &call.message;
        let scope = secret_scope(call.tenant_id(), call.owner_of_secret(*shared)?);
        let id = call
            .commit(|state| match state.access.secrets.find(&scope, secret) {
                Ok(found) => Ok(Action::DeleteSecret(found.id.to_string())),
                Err(_) if state.access.secret_for(call.tenant_id(), None, secret).is_some() => {
                    Err(Status::not_found("that is a shared secret; an admin can delete it with --shared"))
                }
                Err(missing) => Err(missing.into()),
            })
            .await?;
        Ok(Response::new(DeleteSecretResponse { id }))
    }
}

impl<T> Call<T> {
    /// Returns the id of the user whose secrets the call changes, or [`WHOLE_TENANT`].
    fn owner_of_secret(&self, is_shared: bool) -> Result<&str, Status> {
        if !is_shared {
            Ok(self.user_id())
        } else if self.caller.is_admin() {
            Ok(WHOLE_TENANT)
        } else {
            Err(Status::permission_denied("a shared secret is for an admin to change; leave --shared out for your own"))
        }
    }
}

fn secret_view(secret: &records::Secret) -> Secret {
    Secret {
        id: secret.id.to_string(),
        name: secret.name.clone(),
        shared: secret.owner_id.is_none(),
        update_time: Some(timestamp(secret.update_time_ms)),
    }
}
