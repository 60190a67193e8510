//! API tokens. Only their secrets' hashes are stored.

use gpucloud_api::link::AddOperatorTokenRequest;
use gpucloud_common::Rejection;
use gpucloud_common::hash::sha256;
use gpucloud_common::ids::TokenId;

use crate::store::{ApiToken, CreateSession, ReplaceSecret};
use crate::table::object;
use crate::{Applied, CLOUD, Object, State, Topic};

const MAX_TOKENS_PER_USER: usize = 100;
/// Links count too. A further one ends the oldest.
const MAX_SESSIONS_PER_TOKEN: usize = 20;

object!(ApiToken, TokenId, "token", "token list", |it| (&it.id, &it.user_id));

impl ApiToken {
    pub fn has_expired(&self, now_ms: i64) -> bool {
        self.expire_time_ms != 0 && self.expire_time_ms <= now_ms
    }
}

impl State {
    pub(crate) fn create_token(&mut self, token: ApiToken) -> Applied {
        self.access.users.require(&token.user_id)?;
        let now_ms = self.now_ms;
        // Counted apart, so that one tenant's admin cannot use up a user's allowance in another.
        let is_alike = |other: &&ApiToken| {
            other.tenant_id == token.tenant_id && other.root_id.is_empty() && !other.has_expired(now_ms)
        };
        if self.access.tokens.in_scope(&token.user_id, "").filter(is_alike).count() >= MAX_TOKENS_PER_USER {
            return Err(Rejection::exhausted(format!(
                "a user can have at most {MAX_TOKENS_PER_USER} tokens; remove one with `gcloudctl token revoke`"
            )));
        }
        self.drop_tokens(&token.user_id, |old| old.has_expired(now_ms));
        let id = token.id.clone();
        self.put_token(ApiToken { create_time_ms: now_ms, ..token });
        Ok(id)
    }

    pub(crate) fn create_session(&mut self, CreateSession { token, link_id }: CreateSession) -> Applied {
        let (token, now_ms) = (token.unwrap_or_default(), self.now_ms);
        if [&token.root_id, &link_id].iter().any(|id| !id.is_empty() && self.access.tokens.require(id).is_err()) {
            return Err(Rejection::unauthenticated("the link has been used, or its token has been revoked"));
        }
        self.drop_tokens(&token.user_id, |old| old.id == link_id || old.has_expired(now_ms));
        let siblings = || self.access.tokens.in_scope(&token.user_id, "").filter(|old| old.root_id == token.root_id);
        let oldest =
            siblings().min_by_key(|old| old.create_time_ms).filter(|_| siblings().count() >= MAX_SESSIONS_PER_TOKEN);
        if let Some(id) = oldest.map(|old| old.id.clone()) {
            self.revoke_token(&id)?;
        }
        let id = token.id.clone();
        self.put_token(ApiToken { create_time_ms: now_ms, ..token });
        Ok(id)
    }

    pub(crate) fn revoke_token(&mut self, id: &str) -> Applied {
        let user_id = self.access.tokens.require(id)?.user_id.clone();
        self.drop_tokens(&user_id, |token| token.id == id || token.root_id == id);
        Ok(id.to_owned())
    }

    /// For the operator `admin`, or for another if that one is gone.
    pub(crate) fn add_operator_token(&mut self, request: AddOperatorTokenRequest) -> Applied {
        let founder = self.access.users.find(CLOUD, "admin").into_iter();
        let operator = founder.chain(self.access.users.in_scope(CLOUD, "")).find(|user| user.operator);
        let user_id = operator.ok_or_else(|| Rejection::wrong_state("the cloud has no operator"))?.id.clone();
        self.drop_tokens(&user_id, |_| request.replaces_all);
        let token = ApiToken { secret_sha256: request.secret_sha256, user_id: user_id.clone(), ..ApiToken::default() };
        let controller_number = if self.runs_protocol(2) { request.controller_number } else { 0 };
        self.put_token(ApiToken { create_time_ms: self.now_ms, controller_number, ..token });
        Ok(user_id)
    }

    pub(crate) fn replace_secret(&mut self, ReplaceSecret { token_id, secret_sha256 }: ReplaceSecret) -> Applied {
        if let Some(token) = self.fleet.join_tokens.get_mut(&(&token_id).into()) {
            token.secret_sha256 = secret_sha256;
            return Ok(token_id);
        }
        let token = self.access.tokens.require(&token_id)?.clone();
        self.access.token_ids.remove(&token.secret_sha256);
        self.put_token(ApiToken { secret_sha256, ..token });
        Ok(token_id)
    }

    pub(crate) fn put_token(&mut self, mut token: ApiToken) {
        if token.id.is_empty() {
            let entropy = *sha256(&token.secret_sha256).first_chunk().expect("a digest has 32 bytes");
            token.id = TokenId::from_entropy(entropy).to_string();
        }
        self.access.token_ids.insert(token.secret_sha256.clone(), token.id());
        self.access.tokens.put(token);
    }

    fn drop_tokens(&mut self, user_id: &str, goes: impl Fn(&ApiToken) -> bool) {
        for token in self.access.tokens.in_scope(user_id, "").filter(|token| goes(token)).cloned().collect::<Vec<_>>() {
            self.access.tokens.remove(&token.id());
            self.access.token_ids.remove(&token.secret_sha256);
            self.changes.push(Topic::Access(user_id.into()));
        }
    }

    /// The tokens and SSH keys that are confined to a tenant, or else all the others.
    pub(crate) fn drop_credentials(&mut self, user_id: &str, tenant_id: Option<&str>) {
        self.drop_tokens(user_id, |token| tenant_id.is_none_or(|id| id == token.tenant_id));
        let keyring = crate::keyring(user_id, tenant_id);
        for id in self.access.ssh_keys.in_scope(&keyring, "").map(Object::id).collect::<Vec<_>>() {
            self.access.ssh_keys.remove(&id);
        }
    }

    pub fn token_with_secret(&self, secret: &[u8]) -> Option<&ApiToken> {
        self.access.tokens.get(self.access.token_ids.get(&sha256(secret))?)
    }
}
