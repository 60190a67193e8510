//! Converts [`Rental`] from and to its stored message.

use crate::convert::non_zero;
use crate::{Rental, proto};

impl From<proto::Rental> for Rental {
    fn from(message: proto::Rental) -> Self {
        Self {
            id: message.id.into(),
            pool_id: message.pool_id.into(),
            offer_id: message.offer_id.into(),
            price_micros: message.price_micros,
            bid_micros: message.bid_micros,
            disk_price_micros: message.disk_price_micros,
            fee_bp: message.fee_bp,
            end_time_ms: non_zero(message.end_time_ms),
            is_live: message.is_live,
        }
    }
}

impl From<Rental> for proto::Rental {
    fn from(rental: Rental) -> Self {
        Self {
            id: rental.id.into(),
            pool_id: rental.pool_id.into(),
            offer_id: rental.offer_id.into(),
            price_micros: rental.price_micros,
            bid_micros: rental.bid_micros,
            disk_price_micros: rental.disk_price_micros,
            fee_bp: rental.fee_bp,
            end_time_ms: rental.end_time_ms.unwrap_or(0),
            is_live: rental.is_live,
        }
    }
}
