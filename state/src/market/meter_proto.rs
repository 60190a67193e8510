//! Converts [`Meter`] from and to its stored message, which keeps the charge inside an otherwise empty ledger row.

use gpucloud_api::v1::LedgerEntry;

use crate::convert::{non_empty, or_empty};
use crate::proto::LedgerRow;
use crate::{Meter, proto};

impl From<proto::Meter> for Meter {
    fn from(message: proto::Meter) -> Self {
        let item = message.item.unwrap_or_default();
        Self {
            charge: item.entry.and_then(|entry| entry.charge).unwrap_or_default(),
            pool_id: item.pool_id.into(),
            watts: item.watts,
            host_id: message.host_id.into(),
            provider_id: non_empty(message.provider_id),
            fee_bp: message.fee_bp,
            begin_ms: message.begin_ms,
            until_ms: message.until_ms,
            since_ms: message.since_ms,
            is_paused: message.is_paused,
            counted_ms: message.counted_ms,
            posted_s: message.posted_s,
            open: message.open,
            grace: message.grace,
        }
    }
}

impl From<Meter> for proto::Meter {
    fn from(meter: Meter) -> Self {
        let entry = Some(LedgerEntry { charge: Some(meter.charge), ..LedgerEntry::default() });
        Self {
            item: Some(LedgerRow { entry, pool_id: meter.pool_id.into(), fee_micros: 0, watts: meter.watts }),
            host_id: meter.host_id.into(),
            provider_id: or_empty(meter.provider_id),
            fee_bp: meter.fee_bp,
            begin_ms: meter.begin_ms,
            until_ms: meter.until_ms,
            since_ms: meter.since_ms,
            is_paused: meter.is_paused,
            counted_ms: meter.counted_ms,
            posted_s: meter.posted_s,
            open: meter.open,
            grace: meter.grace,
        }
    }
}
