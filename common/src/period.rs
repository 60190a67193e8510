//! The days and months of the ledger, as ranges of Unix milliseconds. Billing always uses UTC.

use std::ops::Range;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;

use crate::text::quoted;

use crate::{Invalid, invalid};

pub const DAY_MS: i64 = 86_400_000;

pub fn date_of(unix_ms: i64) -> Date {
    TimeZone::UTC.to_datetime(Timestamp::from_millisecond(unix_ms).unwrap_or_default()).date()
}

fn days(first: Date, last: Date) -> Range<i64> {
    let start = |day: Date| day.duration_since(date_of(0)).as_secs() * 1000;
    start(first)..start(last) + DAY_MS
}

pub fn month_of(unix_ms: i64) -> Range<i64> {
    days(date_of(unix_ms).first_of_month(), date_of(unix_ms).last_of_month())
}

pub fn parse_month(text: &str) -> Result<Range<i64>, Invalid> {
    let month = text.trim();
    let first = match format!("{month}-01").parse::<Date>() {
        Ok(first) if month.len() == "2026-03".len() => first,
        _ => return Err(invalid!("{} is not a month: write it as 2026-03", quoted(text))),
    };
    Ok(days(first, first.last_of_month()))
}

pub fn parse_days(text: &str) -> Result<Range<i64>, Invalid> {
    if text.trim().len() == "2026-03-31".len()
        && let Ok(day) = text.trim().parse::<Date>()
    {
        return Ok(days(day, day));
    }
    parse_month(text)
        .map_err(|_| invalid!("{} is not a date or a month: write it as 2026-03-31 or 2026-03", quoted(text)))
}
