//! Converts [`JoinToken`] from and to its stored message.

use crate::convert::{enum_or_default, non_empty, or_empty};
use crate::{JoinToken, proto};

impl From<proto::JoinToken> for JoinToken {
    fn from(message: proto::JoinToken) -> Self {
        Self {
            id: message.id.into(),
            role: enum_or_default(message.role),
            secret_sha256: message.secret_sha256,
            expire_time_ms: message.expire_time_ms,
            reusable: message.reusable,
            uses: message.uses,
            last_key: message.last_key,
            pool_id: non_empty(message.pool_id),
        }
    }
}

impl From<JoinToken> for proto::JoinToken {
    fn from(token: JoinToken) -> Self {
        Self {
            id: token.id.into(),
            role: token.role.into(),
            secret_sha256: token.secret_sha256,
            expire_time_ms: token.expire_time_ms,
            reusable: token.reusable,
            uses: token.uses,
            last_key: token.last_key,
            pool_id: or_empty(token.pool_id),
        }
    }
}
