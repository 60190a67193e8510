use gpucloud_api::client::is_loopback;
use gpucloud_api::ids::JoinTokenId;
use gpucloud_api::timestamp;
use gpucloud_api::token::{Token, sha256};
use gpucloud_api::v1::join_token::Role;
use gpucloud_api::v1::join_token_service_server::JoinTokenService;
use gpucloud_api::v1::*;
use tonic::{Request, Response, Status};

use super::Api;
use super::call::{Reply, paginate};
use crate::state::CLOUD;
use crate::state::store::{self, command::Action};

const DEFAULT_TTL_S: u32 = 3600;
const MAX_TTL_S: u32 = 365 * 86_400;

#[tonic::async_trait]
impl JoinTokenService for Api {
    async fn create_join_token(&self, request: Request<CreateJoinTokenRequest>) -> Reply<JoinToken> {
        let call = self.call(request)?;
        let (role, ttl_s) = (call.message.role(), call.message.ttl_s.unwrap_or(DEFAULT_TTL_S));
        if role == Role::Unspecified {
            return Err(Status::invalid_argument("the role must be CONTROLLER or HOST"));
        }
        if !(1..=MAX_TTL_S).contains(&ttl_s) {
            return Err(Status::invalid_argument("--ttl must be from 1s to 365d"));
        }
        // From the id, so that a retry at another controller returns the same secret although none is stored.
        let secret_of = |id: &str| self.core.identity.secrets.derive(id);
        let id = JoinTokenId::from_entropy(self.core.ambient.entropy()).to_string();
        let token = store::JoinToken {
            secret_sha256: sha256(&secret_of(&id)),
            id,
            role: role.into(),
            expire_time_ms: self.core.ambient.now_ms() + i64::from(ttl_s) * 1000,
            reusable: call.message.reusable,
            ..store::JoinToken::default()
        };
        let id = call.commit(|_| Ok(Action::CreateJoinToken(token))).await?;

        let endpoints = self.core.peers.endpoints();
        let warning = endpoints.iter().all(|endpoint| is_loopback(endpoint)).then(|| {
            format!(
                "this token carries only the loopback address {}, so it works on the controller's own machine alone. \
                 For other machines, restart the controller with --listen 0.0.0.0 --advertise ADDRESS and make a new \
                 token",
                endpoints[0]
            )
        });
        let token = Token { endpoints, ca_pin: self.core.authority.pin(), secret: secret_of(&id) };
        let (token, warnings) = (token.reveal_for_joining(role), warning.into_iter().collect());
        call.reply(|state| Ok(JoinToken { token, warnings, ..view(state.join_tokens.require(&id)?) }))
    }

    async fn list_join_tokens(&self, request: Request<ListJoinTokensRequest>) -> Reply<ListJoinTokensResponse> {
        let (call, now_ms) = (self.call(request)?, self.core.ambient.now_ms());
        call.reply(|state| {
            let from = |first: &str| {
                state.join_tokens.in_scope(CLOUD, first).filter(|token| token.expire_time_ms > now_ms).map(view)
            };
            let (join_tokens, next_page_token) = paginate(&call.message.page, from, |token| token.id.clone());
            Ok(ListJoinTokensResponse { join_tokens, next_page_token })
        })
    }

    async fn delete_join_token(&self, request: Request<DeleteJoinTokenRequest>) -> Reply<DeleteJoinTokenResponse> {
        let call = self.call(request)?;
        let wanted = &call.message.join_token;
        let id = call.commit(|state| Ok(Action::DeleteJoinToken(state.join_tokens.find(CLOUD, wanted)?.id.clone())));
        Ok(Response::new(DeleteJoinTokenResponse { id: id.await? }))
    }
}

fn view(token: &store::JoinToken) -> JoinToken {
    JoinToken {
        id: token.id.clone(),
        role: token.role,
        expire_time: Some(timestamp(token.expire_time_ms)),
        reusable: token.reusable,
        uses: token.uses,
        ..JoinToken::default()
    }
}
