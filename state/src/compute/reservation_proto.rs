//! Converts [`Reservation`] from and to its stored message.

use crate::convert::{non_empty, or_empty};
use crate::{Reservation, proto};

impl From<proto::Reservation> for Reservation {
    fn from(message: proto::Reservation) -> Self {
        Self {
            id: message.id.into(),
            name: message.name,
            tenant_id: message.tenant_id.into(),
            user_id: non_empty(message.user_id),
            gpu: message.gpu.unwrap_or_default(),
            from_ms: message.from_ms,
            until_ms: message.until_ms,
            host_id: message.host_id.into(),
            gpus: message.gpus,
        }
    }
}

impl From<Reservation> for proto::Reservation {
    fn from(reservation: Reservation) -> Self {
        Self {
            id: reservation.id.into(),
            name: reservation.name,
            tenant_id: reservation.tenant_id.into(),
            user_id: or_empty(reservation.user_id),
            gpu: Some(reservation.gpu),
            from_ms: reservation.from_ms,
            until_ms: reservation.until_ms,
            host_id: reservation.host_id.into(),
            gpus: reservation.gpus,
        }
    }
}
