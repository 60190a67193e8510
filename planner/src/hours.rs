//! When an offer is open.

use gpucloud_common::schedule::{Schedule, time_zone};
use gpucloud_state::store::Offer;
use jiff::Timestamp;

/// When its schedule next closes, or 0. It fails, with the end of a sentence, if no rental can begin now.
pub fn close_time_ms(offer: &Offer, now_ms: i64, notice_s: u32) -> Result<i64, String> {
    let earliest_ms = now_ms + i64::from(notice_s) * 1000;
    if offer.has_ended(earliest_ms) {
        return Err("has ended".to_owned());
    }
    if offer.schedule.is_empty() {
        return Ok(0);
    }
    let (schedule, zone) = (Schedule::parse(&offer.schedule), time_zone(&offer.time_zone));
    let now = Timestamp::from_millisecond(now_ms).unwrap_or_default();
    let closes = schedule.and_then(|it| Ok(it.closes(&zone?, now))).map_err(|cause| format!("is faulty: {cause}"))?;
    match closes.map(Timestamp::as_millisecond) {
        Some(close_ms) if close_ms <= earliest_ms => {
            Err(format!("is closed now, and open {} in {}", offer.schedule, offer.time_zone))
        }
        close_ms => Ok(close_ms.unwrap_or(0)),
    }
}
