//! Tells whether an offer is open for new rentals, given its end date and its weekly schedule.

use std::fmt;

use gpucloud_common::Invalid;
use gpucloud_common::schedule::{Schedule, time_zone};
use gpucloud_state::Offer;
use jiff::Timestamp;

/// Why no rental can begin now. As text, it completes a sentence that begins "the offer".
#[derive(Debug)]
pub enum OfferClosed<'a> {
    Ended,
    OutsideSchedule { schedule: &'a str, time_zone: &'a str },
    BadSchedule(Invalid),
}

impl fmt::Display for OfferClosed<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Ended => write!(formatter, "has ended; `gcloudctl offer list` shows the current offers"),
            Self::OutsideSchedule { schedule, time_zone } => {
                write!(formatter, "is closed now, and open {schedule} in {time_zone}")
            }
            Self::BadSchedule(cause) => write!(formatter, "has a schedule that its provider must correct: {cause}"),
        }
    }
}

/// Returns when the offer's schedule next closes, or `None` if it never does.
///
/// An offer that ends or closes within `spot_notice_s` already counts as closed, since a new VM could not get its
/// notice.
pub fn next_close_time_ms(offer: &Offer, now_ms: i64, spot_notice_s: u32) -> Result<Option<i64>, OfferClosed<'_>> {
    let earliest_end_ms = now_ms + i64::from(spot_notice_s) * 1000;
    if offer.has_ended(earliest_end_ms) {
        return Err(OfferClosed::Ended);
    }
    let Some(schedule_text) = &offer.schedule else { return Ok(None) };
    let schedule = Schedule::parse(schedule_text).map_err(OfferClosed::BadSchedule)?;
    let zone = time_zone(&offer.time_zone).map_err(OfferClosed::BadSchedule)?;
    let now = Timestamp::from_millisecond(now_ms).unwrap_or_default();
    let close_time_ms = schedule.closes(&zone, now).map(Timestamp::as_millisecond);
    if close_time_ms.is_some_and(|time_ms| time_ms <= earliest_end_ms) {
        return Err(OfferClosed::OutsideSchedule { schedule: schedule_text, time_zone: &offer.time_zone });
    }
    Ok(close_time_ms)
}
