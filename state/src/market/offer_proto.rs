//! Converts [`Offer`] from and to its stored message.

use crate::convert::{non_empty, non_zero, or_empty};
use crate::{Offer, proto};

impl From<proto::Offer> for Offer {
    fn from(message: proto::Offer) -> Self {
        Self {
            id: message.id.into(),
            pool_id: message.pool_id.into(),
            gpu: message.gpu,
            only: message.only,
            price_micros: message.price_micros,
            spot_floor_micros: message.spot_floor_micros,
            disk_price_micros: message.disk_price_micros,
            schedule: non_empty(message.schedule),
            time_zone: message.time_zone,
            end_time_ms: non_zero(message.end_time_ms),
        }
    }
}

impl From<Offer> for proto::Offer {
    fn from(offer: Offer) -> Self {
        Self {
            id: offer.id.into(),
            pool_id: offer.pool_id.into(),
            gpu: offer.gpu,
            only: offer.only,
            price_micros: offer.price_micros,
            spot_floor_micros: offer.spot_floor_micros,
            disk_price_micros: offer.disk_price_micros,
            schedule: or_empty(offer.schedule),
            time_zone: offer.time_zone,
            end_time_ms: offer.end_time_ms.unwrap_or(0),
        }
    }
}
