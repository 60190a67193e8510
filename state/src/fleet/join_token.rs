//! The tokens with which machines join.

use gpucloud_api::v1::join_token::Role;
use gpucloud_common::Rejection;
use gpucloud_common::hash::sha256;
use gpucloud_common::ids::JoinTokenId;

use crate::store::JoinToken;
use crate::table::object;
use crate::{Applied, CLOUD, Object, State};

const MAX_TOKENS: usize = 1000;
const MAX_PER_PROVIDERS_POOL: usize = 20;

object!(JoinToken, JoinTokenId, "join token", "join-token list", |it| (&it.id, CLOUD));

fn refusal(cause: &str) -> Rejection {
    Rejection::unauthenticated(format!("the join token {cause}; make a new one with `gcloudctl join-token create`"))
}

impl JoinToken {
    /// The machine that spent it may use it again, since the answer may have been lost.
    fn admits(&self, role: Role, key: &[u8], now_ms: i64) -> Result<(), Rejection> {
        match self {
            _ if self.role() != role => Err(refusal("is for another role")),
            _ if now_ms >= self.expire_time_ms => Err(refusal("has expired")),
            Self { reusable: false, uses: 1.., last_key, .. } if last_key != key => Err(refusal("has been used")),
            _ => Ok(()),
        }
    }
}

impl State {
    /// The id of the token with that secret, if it lets that machine in.
    pub fn join_token_for(&self, secret: &[u8], role: Role, key: &[u8], now_ms: i64) -> Result<String, Rejection> {
        let digest = sha256(secret);
        let token = self.fleet.join_tokens.all().find(|token| token.secret_sha256 == digest);
        let token = token.ok_or_else(|| refusal("has expired or been deleted"))?;
        token.admits(role, key, now_ms).map(|()| token.id.clone())
    }

    pub(crate) fn spend_join_token(&mut self, id: &str, role: Role, key: &[u8]) -> Result<(), Rejection> {
        let token = self.fleet.join_tokens.require(id).map_err(|_| refusal("has been deleted"))?.clone();
        token.admits(role, key, self.now_ms)?;
        let uses = token.uses.saturating_add((token.last_key != key).into());
        self.fleet.join_tokens.put(JoinToken { uses, last_key: key.to_vec(), ..token });
        Ok(())
    }

    pub(crate) fn create_join_token(&mut self, token: JoinToken) -> Applied {
        let expired = self.fleet.join_tokens.all().filter(|token| token.expire_time_ms <= self.now_ms);
        for id in expired.map(Object::id).collect::<Vec<_>>() {
            self.fleet.join_tokens.remove(&id);
        }
        let most = match token.pool_id.as_str() {
            "" => MAX_TOKENS,
            pool_id => self.pool(pool_id).map(|_| MAX_PER_PROVIDERS_POOL)?,
        };
        if self.fleet.join_tokens.all().filter(|other| other.pool_id == token.pool_id).count() >= most {
            return Err(Rejection::exhausted(format!(
                "there can be at most {most} join tokens for this pool; delete some, or use one that is --reusable"
            )));
        }
        let id = token.id.clone();
        self.fleet.join_tokens.put(token);
        Ok(id)
    }

    pub(crate) fn delete_join_token(&mut self, id: &str) -> Applied {
        self.fleet.join_tokens.require(id)?;
        self.fleet.join_tokens.remove(&id.into());
        Ok(id.to_owned())
    }
}
