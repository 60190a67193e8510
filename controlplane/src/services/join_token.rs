use gpucloud_api::timestamp;
use gpucloud_api::v1::join_token::Role;
use gpucloud_api::v1::join_token_service_server::JoinTokenService;
use gpucloud_api::v1::*;
use gpucloud_client::is_loopback;
use gpucloud_common::ids::JoinTokenId;
use gpucloud_state::store::command::Action;
use gpucloud_state::{CLOUD, DEFAULT_POOL, State, not_found, store};
use tonic::{Request, Response, Status};

use super::Api;
use super::call::{Call, Reply, paginate};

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
        let pool = Some(call.message.pool.trim()).filter(|name| !name.is_empty());
        if role == Role::Controller && pool.is_some() {
            return Err(Status::invalid_argument("--pool is for hosts; a controller is in no pool"));
        }
        if pool.is_none() && !call.caller.is_operator() {
            return Err(Status::permission_denied(
                "only an operator can do this; an admin can add hosts to a --pool of its tenant's",
            ));
        }

        let id = JoinTokenId::from_entropy(self.core.ambient.entropy()).to_string();
        let token = store::JoinToken {
            secret_sha256: call.leader.new_secrets.make(),
            id,
            role: role.into(),
            expire_time_ms: self.core.ambient.now_ms() + i64::from(ttl_s) * 1000,
            reusable: call.message.reusable,
            ..store::JoinToken::default()
        };
        let id = call.commit(|state| {
            let pool = call.own_pool(state, pool.unwrap_or(DEFAULT_POOL))?;
            let pool_id = if pool.is_operators() { String::new() } else { pool.id.clone() };
            Ok(Action::CreateJoinToken(store::JoinToken { pool_id, ..token }))
        });
        let id = id.await?;

        let endpoints = self.core.peers.endpoints();
        let warning = endpoints.iter().all(|endpoint| is_loopback(endpoint)).then(|| {
            format!(
                "this token carries only the loopback address {}, so it works on the controller's own machine alone. \
                 For other machines, restart the controller with --listen 0.0.0.0 --advertise ADDRESS and make a new \
                 token",
                endpoints[0]
            )
        });
        let made = self.core.read(|state| state.fleet.join_tokens.require(&id).cloned())?;
        let token = crate::secrets::keys::token_for(
            &self.core.keys().member,
            endpoints,
            call.secret_of_new_token(&id, &made.secret_sha256).await?,
        );
        let (token, warnings) = (token.reveal_for_joining(role), warning.into_iter().collect());
        call.reply(|state| Ok(JoinToken { token, warnings, ..view(state, state.fleet.join_tokens.require(&id)?) }))
    }

    async fn list_join_tokens(&self, request: Request<ListJoinTokensRequest>) -> Reply<ListJoinTokensResponse> {
        let (call, now_ms) = (self.call(request)?, self.core.ambient.now_ms());
        call.reply(|state| {
            let from = |first: &str| {
                let tokens =
                    state.fleet.join_tokens.in_scope(CLOUD, first).filter(|token| token.expire_time_ms > now_ms);
                tokens.filter(|token| call.has_issued(state, token)).map(|token| view(state, token))
            };
            let (join_tokens, next_page_token) = paginate(&call.message.page, from, |token| token.id.clone());
            Ok(ListJoinTokensResponse { join_tokens, next_page_token })
        })
    }

    async fn delete_join_token(&self, request: Request<DeleteJoinTokenRequest>) -> Reply<DeleteJoinTokenResponse> {
        let call = self.call(request)?;
        let wanted = &call.message.join_token;
        let id = call.commit(|state| {
            let own = Some(state.fleet.join_tokens.find(CLOUD, wanted)?).filter(|token| call.has_issued(state, token));
            Ok(Action::DeleteJoinToken(own.ok_or_else(|| not_found::<store::JoinToken>(wanted.trim()))?.id.clone()))
        });
        Ok(Response::new(DeleteJoinTokenResponse { id: id.await? }))
    }
}

impl<T> Call<T> {
    fn has_issued(&self, state: &State, token: &store::JoinToken) -> bool {
        self.caller.is_operator() || state.pool(&token.pool_id).is_ok_and(|pool| self.manages(pool))
    }
}

fn view(state: &State, token: &store::JoinToken) -> JoinToken {
    let pool = state.pool(&token.pool_id).map_or(DEFAULT_POOL, |pool| &pool.name);
    JoinToken {
        pool: if token.role() == Role::Host { pool.to_owned() } else { String::new() },
        id: token.id.clone(),
        role: token.role,
        expire_time: Some(timestamp(token.expire_time_ms)),
        reusable: token.reusable,
        uses: token.uses,
        ..JoinToken::default()
    }
}
