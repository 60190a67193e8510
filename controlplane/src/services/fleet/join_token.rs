//! `JoinTokenService`: the secrets with which new controllers and hosts join. `internal/node.rs` redeems them.

use gpucloud_api::timestamp;
use gpucloud_api::v1::join_token::Role;
use gpucloud_api::v1::join_token_service_server::JoinTokenService;
use gpucloud_api::v1::*;
use gpucloud_client::is_loopback;
use gpucloud_common::ids::JoinTokenId;
use gpucloud_state::proto::command::Action;
use gpucloud_state::{self as records, CLOUD, DEFAULT_POOL, State, not_found};
use tonic::{Request, Response, Status};

use crate::secrets::cloud_keys::make_token;
use crate::services::Api;
use crate::services::request::{Call, Reply, non_blank, paginate};

const DEFAULT_TTL_S: u32 = 3600;
const MAX_TTL_S: u32 = 365 * 86_400;

#[tonic::async_trait]
impl JoinTokenService for Api {
    async fn create_join_token(&self, request: Request<CreateJoinTokenRequest>) -> Reply<JoinToken> {
        let call = Call::new(request)?;
        call.check_join_token_request()?;
        let id = call.commit(|state| call.plan_join_token(state)).await?;

        let created = call.read(|state| state.fleet.join_tokens.require(&id).cloned())?;
        let secret = call.secret_of_new_token(&id, &created.secret_sha256).await?;
        let endpoints = call.leader.peers.endpoints();
        let mut warnings = Vec::new();
        if endpoints.iter().all(|endpoint| is_loopback(endpoint)) {
            warnings.push(format!(
                "this token carries only the loopback address {}, so it works on the controller's own machine alone. \
                 For other machines, restart the controller with --listen 0.0.0.0 --advertise ADDRESS and make a new \
                 token",
                endpoints[0]
            ));
        }
        let token = make_token(&call.leader.keys().member, endpoints, secret).reveal_for_joining(call.message.role());
        call.reply(|state| {
            let view = join_token_view(state, state.fleet.join_tokens.require(&id)?);
            Ok(JoinToken { token, warnings, ..view })
        })
    }

    async fn list_join_tokens(&self, request: Request<ListJoinTokensRequest>) -> Reply<ListJoinTokensResponse> {
        let call = Call::new(request)?;
        let now_ms = call.leader.now_ms();
        call.reply(|state| {
            let list_from = |first: &str| {
                let tokens = state.fleet.join_tokens.in_scope(CLOUD, first);
                tokens
                    .filter(|token| token.expire_time_ms > now_ms && call.manages_join_token(state, token))
                    .map(|token| join_token_view(state, token))
            };
            let (join_tokens, next_page_token) = paginate(&call.message.page, list_from, |token| token.id.clone());
            Ok(ListJoinTokensResponse { join_tokens, next_page_token })
        })
    }

    async fn delete_join_token(&self, request: Request<DeleteJoinTokenRequest>) -> Reply<DeleteJoinTokenResponse> {
        let call = Call::new(request)?;
        let wanted = &call.message.join_token;
        let id = call
            .commit(|state| {
                let token = state.fleet.join_tokens.find(CLOUD, wanted)?;
                if !call.manages_join_token(state, token) {
                    return Err(not_found::<records::JoinToken>(wanted.trim()).into());
                }
                Ok(Action::DeleteJoinToken(token.id.to_string()))
            })
            .await?;
        Ok(Response::new(DeleteJoinTokenResponse { id }))
    }
}

impl Call<CreateJoinTokenRequest> {
    fn ttl_s(&self) -> u32 {
        self.message.ttl_s.unwrap_or(DEFAULT_TTL_S)
    }

    fn check_join_token_request(&self) -> Result<(), Status> {
        let role = self.message.role();
        let names_pool = non_blank(&self.message.pool).is_some();
        if role == Role::Unspecified {
            return Err(Status::invalid_argument("the role must be CONTROLLER or HOST"));
        }
        if !(1..=MAX_TTL_S).contains(&self.ttl_s()) {
            return Err(Status::invalid_argument("--ttl must be from 1s to 365d"));
        }
        if role == Role::Controller && names_pool {
            return Err(Status::invalid_argument("--pool is for hosts; a controller is in no pool"));
        }
        if !names_pool && !self.caller.is_operator() {
            return Err(Status::permission_denied(
                "only an operator can do this; an admin can add hosts to one of the tenant's own pools with --pool",
            ));
        }
        Ok(())
    }

    fn plan_join_token(&self, state: &State) -> Result<Action, Status> {
        let pool = self.find_managed_pool(state, non_blank(&self.message.pool).unwrap_or(DEFAULT_POOL))?;
        let token = records::JoinToken {
            id: JoinTokenId::from_entropy(self.leader.entropy()),
            secret_sha256: self.leader.token_secrets.generate(),
            role: self.message.role(),
            pool_id: if pool.is_operators() { None } else { Some(pool.id.clone()) },
            expire_time_ms: self.leader.now_ms() + i64::from(self.ttl_s()) * 1000,
            reusable: self.message.reusable,
            ..records::JoinToken::default()
        };
        Ok(Action::CreateJoinToken(token.into()))
    }
}

impl<T> Call<T> {
    fn manages_join_token(&self, state: &State, token: &records::JoinToken) -> bool {
        self.caller.is_operator() || providers_pool(state, token).is_some_and(|pool| self.manages_pool(pool))
    }
}

/// The provider's pool that the token adds hosts to. A token for the operator's pool, or for a controller, has none.
fn providers_pool<'a>(state: &'a State, token: &records::JoinToken) -> Option<&'a records::Pool> {
    state.market.find_pool(token.pool_id.as_ref()?).ok()
}

fn join_token_view(state: &State, token: &records::JoinToken) -> JoinToken {
    let pool_name = providers_pool(state, token).map_or(DEFAULT_POOL, |pool| &pool.name);
    JoinToken {
        id: token.id.to_string(),
        role: token.role.into(),
        pool: if token.role == Role::Host { pool_name.to_owned() } else { String::new() },
        expire_time: Some(timestamp(token.expire_time_ms)),
        reusable: token.reusable,
        uses: token.uses,
        ..JoinToken::default()
    }
}
