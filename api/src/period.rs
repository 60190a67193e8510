//! The days and months of the books, which go by UTC.

use std::ops::Range;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;

use crate::text::quoted;
use crate::v1::Period;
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
    let first = format!("{}-01", text.trim()).parse::<Date>().ok().filter(|_| text.trim().len() == "2026-03".len());
    let first = first.ok_or_else(|| invalid!("{} is not a month: write it as 2026-03", quoted(text)))?;
    Ok(days(first, first.last_of_month()))
}

fn parse_days(text: &str) -> Result<Range<i64>, Invalid> {
    let day = text.trim().parse::<Date>().ok().filter(|_| text.trim().len() == "2026-03-31".len());
    let found = day.map(|day| days(day, day)).or(parse_month(text).ok());
    found.ok_or_else(|| invalid!("{} is not a date or a month: write it as 2026-03-31 or 2026-03", quoted(text)))
}

impl Period {
    pub fn resolve(&self, now_ms: i64) -> Result<Range<i64>, Invalid> {
        let end = if self.last.is_empty() { month_of(now_ms) } else { parse_days(&self.last)? }.end;
        let start = if self.first.is_empty() { month_of(end - 1) } else { parse_days(&self.first)? }.start;
        if start < end { Ok(start..end) } else { Err(invalid!("the period ends before it begins")) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_includes_both_of_its_ends() {
        let now = "2028-02-10T12:00Z".parse::<Timestamp>().unwrap().as_millisecond();
        let shown = |first: &str, last: &str| {
            let period = Period { first: first.into(), last: last.into() }.resolve(now);
            period.map(|it| format!("{} {}", date_of(it.start), date_of(it.end))).unwrap_or_default()
        };
        assert_eq!(shown("", ""), "2028-02-01 2028-03-01");
        assert_eq!(shown("2027-12", "2028-01-15"), "2027-12-01 2028-01-16");
        assert_eq!(shown("", "2027-12"), "2027-12-01 2028-01-01");
        for first in ["2028-03", "2028-13", "2027-02-29", "03/04/2027", "2027-01-01T10:00"] {
            assert_eq!(shown(first, ""), "", "{first}");
        }
    }
}
