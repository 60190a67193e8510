//! The tokens with which controllers and hosts join the cloud.

use gpucloud_api::v1::join_token::Role as JoinRole;
use gpucloud_common::Rejection;
use gpucloud_common::hash::sha256;
use gpucloud_common::ids::{JoinTokenId, PoolId};

use crate::table::impl_object;
use crate::{Applied, CLOUD, Fleet, State};

const MAX_FOR_OPERATOR: usize = 1000;
const MAX_PER_PROVIDERS_POOL: usize = 20;

/// A secret with which a new controller or host joins the cloud.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct JoinToken {
    pub id: JoinTokenId,
    pub role: JoinRole,
    pub secret_sha256: Vec<u8>,
    pub expire_time_ms: i64,
    pub reusable: bool,
    pub uses: u32,
    /// The public key of the machine that used the token last.
    pub last_key: Vec<u8>,
    /// The provider's pool that hosts join. Without one they join the operator's pool.
    pub pool_id: Option<PoolId>,
}

impl_object!(JoinToken, JoinTokenId, "join token", "join-token list", |token| (&token.id, CLOUD));

fn refusal(cause: &str) -> Rejection {
    Rejection::unauthenticated(format!("the join token {cause}; make a new one with `gcloudctl join-token create`"))
}

impl JoinToken {
    /// The machine that used a token may use it again, because the reply may have been lost.
    fn check_admits(&self, role: JoinRole, key: &[u8], now_ms: i64) -> Result<(), Rejection> {
        if self.role != role {
            return Err(refusal("is for another role"));
        }
        if now_ms >= self.expire_time_ms {
            return Err(refusal("has expired"));
        }
        if !self.reusable && self.uses > 0 && self.last_key != key {
            return Err(refusal("has been used"));
        }
        Ok(())
    }
}

impl Fleet {
    /// Returns the id of the token with that secret, if the token admits the machine with that key.
    pub fn find_join_token(&self, secret: &[u8], role: JoinRole, key: &[u8], now_ms: i64) -> Result<String, Rejection> {
        let digest = sha256(secret);
        let token = self.join_tokens.all().find(|token| token.secret_sha256 == digest);
        let token = token.ok_or_else(|| refusal("has expired or been deleted"))?;
        token.check_admits(role, key, now_ms)?;
        Ok(token.id.to_string())
    }

    pub(crate) fn use_join_token(
        &mut self,
        id: &str,
        role: JoinRole,
        key: &[u8],
        now_ms: i64,
    ) -> Result<(), Rejection> {
        let token = self.join_tokens.get_mut(&id.into()).ok_or_else(|| refusal("has been deleted"))?;
        token.check_admits(role, key, now_ms)?;
        if token.last_key != key {
            token.uses = token.uses.saturating_add(1);
            token.last_key = key.to_vec();
        }
        Ok(())
    }

    pub(crate) fn delete_join_token(&mut self, id: &str) -> Applied {
        self.join_tokens.require(id)?;
        self.join_tokens.remove(&id.into());
        Ok(id.to_owned())
    }
}

impl State {
    pub(crate) fn create_join_token(&mut self, token: JoinToken) -> Applied {
        self.fleet.join_tokens.remove_where(|old| old.expire_time_ms <= self.now_ms);
        let most = match &token.pool_id {
            None => MAX_FOR_OPERATOR,
            Some(pool_id) => self.market.find_pool(pool_id).map(|_| MAX_PER_PROVIDERS_POOL)?,
        };
        if self.fleet.join_tokens.all().filter(|other| other.pool_id == token.pool_id).count() >= most {
            return Err(Rejection::exhausted(format!(
                "there can be at most {most} join tokens for this pool; delete some, or use one that is --reusable"
            )));
        }
        let id = token.id.to_string();
        self.fleet.join_tokens.put(token);
        Ok(id)
    }
}
