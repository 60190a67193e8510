//! Converts [`ApiToken`] from and to its stored message.

use crate::convert::{enum_or_default, non_empty, non_zero, or_empty};
use crate::{ApiToken, proto};

impl From<proto::ApiToken> for ApiToken {
    fn from(message: proto::ApiToken) -> Self {
        Self {
            id: message.id.into(),
            user_id: message.user_id.into(),
            secret_sha256: message.secret_sha256,
            tenant_id: non_empty(message.tenant_id),
            create_time_ms: message.create_time_ms,
            expire_time_ms: non_zero(message.expire_time_ms),
            note: message.note,
            kind: enum_or_default(message.kind),
            root_id: non_empty(message.root_id),
            controller_number: non_zero(message.controller_number),
        }
    }
}

impl From<ApiToken> for proto::ApiToken {
    fn from(token: ApiToken) -> Self {
        Self {
            id: token.id.into(),
            user_id: token.user_id.into(),
            secret_sha256: token.secret_sha256,
            tenant_id: or_empty(token.tenant_id),
            create_time_ms: token.create_time_ms,
            expire_time_ms: token.expire_time_ms.unwrap_or(0),
            note: token.note,
            kind: token.kind.into(),
            root_id: or_empty(token.root_id),
            controller_number: token.controller_number.unwrap_or(0),
        }
    }
}
