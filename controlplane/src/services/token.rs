use gpucloud_api::v1::api_token::Kind;
use gpucloud_api::v1::token_service_server::TokenService;
use gpucloud_api::v1::*;
use gpucloud_client::is_loopback;
use gpucloud_client::token::Token;
use gpucloud_common::ids::TokenId;
use gpucloud_common::text::{printable, quoted};
use gpucloud_state::store::command::Action;
use gpucloud_state::{CLOUD, State, not_found, store};
use prost::Message;
use tonic::{Request, Response, Status};

use super::Api;
use super::call::{Call, Reply, paginate};

const DEFAULT_TTL_S: u32 = 90 * 86_400;
const SESSION_MS: i64 = 12 * 3_600_000;
const LINK_MS: i64 = 5 * 60_000;
const MAX_NOTE_CHARS: usize = 100;

#[tonic::async_trait]
impl TokenService for Api {
    async fn create_token(&self, request: Request<CreateTokenRequest>) -> Reply<ApiToken> {
        let call = self.call(request)?;
        let note = printable(&call.message.note).trim().to_owned();
        if note.chars().count() > MAX_NOTE_CHARS {
            return Err(Status::invalid_argument(format!("--note can have at most {MAX_NOTE_CHARS} characters")));
        }

        let id = call.commit(|state| {
            let (user, id) = (call.recipient(state)?, TokenId::from_entropy(self.core.ambient.entropy()).to_string());
            if call.message.metrics_only && !(user.operator && call.caller.is_operator()) {
                return Err(Status::invalid_argument("--metrics-only is for an operator's token"));
            }
            // An admin must not reach a user's other tenants through a token made for that user.
            let is_for_another = user.id != call.user() && !call.caller.is_operator();
            let is_confined = call.caller.is_confined || (is_for_another && user.home_tenant_id == CLOUD);
            Ok(Action::CreateToken(store::ApiToken {
                secret_sha256: call.leader.new_secrets.make(),
                id,
                user_id: user.id.clone(),
                tenant_id: if is_confined { call.tenant() } else { "" }.to_owned(),
                expire_time_ms: call.expiry(state, self.core.ambient.now_ms())?,
                note,
                kind: if call.message.metrics_only { Kind::Metrics } else { Kind::Unspecified }.into(),
                ..store::ApiToken::default()
            }))
        });
        let id = id.await?;

        let endpoints = self.core.peers.endpoints();
        let warning = endpoints.iter().all(|endpoint| is_loopback(endpoint)).then(|| {
            format!("this token carries only the loopback address {}, so elsewhere it needs --endpoint", endpoints[0])
        });
        // A receipt is its user's, so another of that user's tokens could replay the request.
        let made = self
            .core
            .read(|state| state.access.tokens.require(&id).ok().filter(|made| call.may_see(state, made)).cloned());
        let made = made.ok_or_else(|| not_found::<store::ApiToken>(&id))?;
        let secret = call.secret_of_new_token(&id, &made.secret_sha256).await?;
        let token = crate::secrets::keys::token_for(&self.core.keys().member, endpoints, secret).reveal();
        call.reply(|state| {
            Ok(ApiToken { token, warnings: warning.into_iter().collect(), ..call.token_view(state, &made) })
        })
    }

    async fn create_session(&self, request: Request<CreateSessionRequest>) -> Reply<ApiToken> {
        let call = self.call(request)?;
        let (kind, lifetime_ms) =
            if call.message.as_link { (Kind::Link, LINK_MS) } else { (Kind::Session, SESSION_MS) };
        let root_id = self.core.read(|state| call.root(state).map(|root| root.id.clone()))?;
        let id = call.commit(|state| {
            let (used, root) =
                (state.access.tokens.require(call.caller.token.as_str())?, state.access.tokens.require(&root_id)?);
            let (id, end_ms) = (
                TokenId::from_entropy(self.core.ambient.entropy()).to_string(),
                self.core.ambient.now_ms() + lifetime_ms,
            );
            let token = Some(store::ApiToken {
                secret_sha256: call.leader.new_secrets.make(),
                controller_number: 0,
                id,
                expire_time_ms: if root.has_expired(end_ms) { root.expire_time_ms } else { end_ms },
                note: format!("console, from {root_id}"),
                kind: kind.into(),
                root_id: root_id.clone(),
                ..root.clone()
            });
            let link_id = if used.kind() == Kind::Link { used.id.clone() } else { String::new() };
            Ok(Action::CreateSession(store::CreateSession { token, link_id }))
        });
        let id = id.await?;
        // A receipt is its user's, so another of that user's tokens could replay the request.
        let made = self
            .core
            .read(|state| state.access.tokens.require(&id).ok().filter(|made| made.root_id == root_id).cloned());
        let made = made.ok_or_else(|| not_found::<store::ApiToken>(&id))?;
        let secret = call.secret_of_new_token(&id, &made.secret_sha256).await?;
        // It goes into a URL or a cookie, so it is as short as can be, and ends with its secret.
        let token = Token { ca_pin: self.core.keys().authority.pin(), secret, ..Token::default() }.reveal();
        call.reply(|state| Ok(ApiToken { token, ..call.token_view(state, &made) }))
    }

    async fn list_tokens(&self, request: Request<ListTokensRequest>) -> Reply<ListTokensResponse> {
        let (call, now_ms) = (self.call(request)?, self.core.ambient.now_ms());
        call.reply(|state| {
            let users: Vec<_> = match call.caller.sees_whole_cloud() {
                true => state.access.users.all().collect(),
                false => state.access.users.members(call.tenant(), "").collect(),
            };
            let mut all: Vec<_> =
                users.into_iter().flat_map(|user| state.access.tokens.in_scope(&user.id, "")).collect();
            all.retain(|token| !token.has_expired(now_ms) && call.may_see(state, token));
            all.sort_by_key(|token| &token.id);
            let from = |first: &str| all[all.partition_point(|token| token.id.as_str() < first)..].iter();
            let (page, next_page_token) = paginate(&call.message.page, from, |token| token.id.clone());
            let tokens = page.into_iter().map(|token| call.token_view(state, token)).collect();
            Ok(ListTokensResponse { tokens, next_page_token })
        })
    }

    async fn revoke_token(&self, request: Request<RevokeTokenRequest>) -> Reply<RevokeTokenResponse> {
        let call = self.call(request)?;
        let wanted = call.message.token.trim();
        if wanted.parse::<Token>().is_ok() {
            return Err(Status::invalid_argument("give the token's id, which `gcloudctl token list` shows"));
        }
        let id = call.commit(|state| {
            let token = state.access.tokens.get(&wanted.into()).filter(|token| call.may_see(state, token));
            Ok(Action::RevokeToken(token.ok_or_else(|| not_found::<store::ApiToken>(wanted))?.id.clone()))
        });
        Ok(Response::new(RevokeTokenResponse { id: id.await? }))
    }
}

impl Call<CreateTokenRequest> {
    fn recipient<'a>(&self, state: &'a State) -> Result<&'a store::User, Status> {
        let (own, name) = (state.access.users.require(self.user())?, self.message.user.trim());
        if ["", &own.id].contains(&name) || (name == own.name && self.find_user(state, name).is_err()) {
            return Ok(own);
        }
        let user = self.find_user(state, name).or_else(|missing| {
            // An operator need not name the tenant.
            let may_look = self.caller.sees_whole_cloud();
            let namesakes = state.access.users.all().filter(|user| may_look && (user.name == name || user.id == name));
            match namesakes.collect::<Vec<_>>()[..] {
                [] => Err(missing),
                [one] => Ok(one),
                _ => {
                    Err(Status::invalid_argument(format!("several tenants have a user {}; add --tenant", quoted(name))))
                }
            }
        })?;
        if user.id != own.id {
            self.check_may_manage(user)?;
            if !self.caller.is_admin() {
                return Err(Status::permission_denied("only an admin can make a token for another user"));
            }
        }
        Ok(user)
    }

    /// 0 for never.
    fn expiry(&self, state: &State, now_ms: i64) -> Result<i64, Status> {
        let ttl_s = self.message.ttl_s.unwrap_or(DEFAULT_TTL_S);
        let wanted = if ttl_s == 0 { 0 } else { now_ms + i64::from(ttl_s) * 1000 };
        let own = self.root(state)?.expire_time_ms;
        match self.message.ttl_s {
            _ if self.caller.is_admin() || own == 0 || (1..=own).contains(&wanted) => Ok(wanted),
            None => Ok(own),
            Some(_) => Err(Status::permission_denied("only an admin can make a token that outlasts the one in use")),
        }
    }
}

impl<T: Message> Call<T> {
    /// Only the leader that made a token knows its secret. A caller who never got that leader's reply gets another secret.
    pub(super) async fn secret_of_new_token(&self, id: &str, secret_sha256: &[u8]) -> Result<Vec<u8>, Status> {
        let new_secrets = &self.leader.new_secrets;
        let mut secret_sha256 = secret_sha256.to_vec();
        if new_secrets.with_hash(&secret_sha256).is_none()
            && self.caller.is_retry
            && self.leader.read(|state| state.runs_protocol(2))
        {
            secret_sha256 = new_secrets.make();
            let replace = store::ReplaceSecret { token_id: id.to_owned(), secret_sha256: secret_sha256.clone() };
            self.leader.commit(None, Action::ReplaceSecret(replace)).await?;
        }
        new_secrets.with_hash(&secret_sha256).ok_or_else(|| {
            Status::failed_precondition(format!(
                "this request has made the token {id} already, and it is not shown again"
            ))
        })
    }

    /// The token in use, or for a session the one that it stems from.
    fn root<'a>(&self, state: &'a State) -> Result<&'a store::ApiToken, Status> {
        let used = state.access.tokens.require(self.caller.token.as_str())?;
        if used.root_id.is_empty() { Ok(used) } else { Ok(state.access.tokens.require(&used.root_id)?) }
    }

    /// An admin sees the tokens that work in its tenant alone.
    fn may_see(&self, state: &State, token: &store::ApiToken) -> bool {
        let home =
            state.access.users.require(&token.user_id).ok().filter(|user| !user.operator).map(|user| &user.tenant_ids);
        let is_only_here = match token.tenant_id.as_str() {
            "" => home.is_some_and(|tenants| tenants == &[self.tenant()]),
            only => only == self.tenant(),
        };
        let is_own = token.user_id == self.user();
        self.caller.is_operator()
            || (is_own && !self.caller.is_confined)
            || (is_only_here && (is_own || self.caller.is_admin()))
    }

    fn token_view(&self, state: &State, token: &store::ApiToken) -> ApiToken {
        let time = gpucloud_api::timestamp_if_set;
        ApiToken {
            id: token.id.clone(),
            user: state.access.users.require(&token.user_id).map(|user| user.name.clone()).unwrap_or_default(),
            note: token.note.clone(),
            create_time: time(token.create_time_ms),
            expire_time: time(token.expire_time_ms),
            kind: token.kind,
            current: token.id == self.caller.token.as_str(),
            ..ApiToken::default()
        }
    }
}
