//! Converts [`Secret`] from and to its stored message.

use crate::convert::{non_empty, or_empty};
use crate::{Secret, proto, secret_scope};

impl From<proto::Secret> for Secret {
    fn from(message: proto::Secret) -> Self {
        Self {
            id: message.id.into(),
            scope: secret_scope(&message.tenant_id, &message.owner_id),
            name: message.name,
            tenant_id: message.tenant_id.into(),
            owner_id: non_empty(message.owner_id),
            sealed_value: message.sealed_value,
            update_time_ms: message.update_time_ms,
        }
    }
}

impl From<Secret> for proto::Secret {
    fn from(secret: Secret) -> Self {
        Self {
            id: secret.id.into(),
            name: secret.name,
            tenant_id: secret.tenant_id.into(),
            owner_id: or_empty(secret.owner_id),
            sealed_value: secret.sealed_value,
            update_time_ms: secret.update_time_ms,
        }
    }
}
