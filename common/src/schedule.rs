//! Weekly schedules and end dates, as providers write them in their own time zones.

use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use crate::text::quoted;
use crate::{Invalid, invalid};

const DAY: usize = 24 * 60;
const WEEK: usize = 7 * DAY;
const MAX_CHARS: usize = 200;
const DAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

/// For each minute of the week from Monday on, whether the offer is open. Minutes go by the provider's wall clock.
pub struct Schedule(Vec<bool>);

fn parse_day(word: &str) -> Option<usize> {
    DAYS.iter().position(|name| word.len() >= 3 && name.starts_with(word))
}

fn parse_days(word: &str) -> Option<Vec<usize>> {
    let (first, last) = match word {
        "daily" => (0, 6),
        "weekdays" => (0, 4),
        "weekend" | "weekends" => (5, 6),
        _ => word
            .split_once('-')
            .map_or(parse_day(word).zip(parse_day(word)), |(first, last)| parse_day(first).zip(parse_day(last)))?,
    };
    Some((first..=first + (last + 7 - first) % 7).map(|day| day % 7).collect())
}

fn parse_minute(text: &str) -> Option<usize> {
    let (hours, minutes) = text.split_once(':').unwrap_or((text, "00"));
    if minutes.len() != 2 {
        return None;
    }
    let hours = hours.parse::<u8>().ok()?;
    let minutes = minutes.parse::<u8>().ok()?;
    Some(usize::from(hours) * 60 + usize::from(minutes)).filter(|total| minutes < 60 && *total <= DAY)
}

/// Returns a range's start and length in minutes. A range that ends before it starts continues into the next day.
fn parse_hours(word: &str) -> Option<(usize, usize)> {
    let (from, to) = word.split_once('-').and_then(|(from, to)| parse_minute(from).zip(parse_minute(to)))?;
    if from == to || from >= DAY {
        return None;
    }
    Some((from, if to > from { to - from } else { to + DAY - from }))
}

impl Schedule {
    /// Parses `mon-fri 18:00-08:00; sat,sun`.
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        if text.chars().count() > MAX_CHARS {
            return Err(invalid!("a schedule can have at most {MAX_CHARS} characters"));
        }
        let mut open = vec![false; WEEK];
        let plain = text.to_lowercase().replace('–', "-").replace(" - ", "-");
        let malformed = |word: &str| {
            invalid!("{} is not part of a schedule: write one as \"mon-fri 18:00-08:00; sat,sun\"", quoted(word))
        };
        for part in plain.split(';').filter(|part| !part.trim().is_empty()) {
            let mut on = Vec::new();
            let mut during = Vec::new();
            for word in part.split([' ', ',']).filter(|word| !word.is_empty()) {
                match (parse_days(word), parse_hours(word)) {
                    (Some(more), _) if during.is_empty() => on.extend(more),
                    (Some(_), _) => {
                        return Err(invalid!("in a schedule the days come first; put a ; before {}", quoted(word)));
                    }
                    (_, more) => during.push(more.ok_or_else(|| malformed(word))?),
                }
            }
            if on.is_empty() && during.is_empty() {
                return Err(malformed(part));
            }
            for day in if on.is_empty() { Vec::from_iter(0..7) } else { on } {
                for (from, length) in if during.is_empty() { &[(0, DAY)] } else { &during[..] } {
                    (0..*length).for_each(|passed| open[(day * DAY + from + passed) % WEEK] = true);
                }
            }
        }
        if open.contains(&true) { Ok(Self(open)) } else { Err(malformed(text)) }
    }

    /// Returns the first moment from `now` on at which the schedule is closed, or `None` if it never closes.
    pub fn closes(&self, zone: &TimeZone, now: Timestamp) -> Option<Timestamp> {
        let mut at = now;
        loop {
            let local = zone.to_datetime(at);
            let [day, hour, minute] =
                [local.weekday().to_monday_zero_offset(), local.hour(), local.minute()].map(|part| part as usize);
            let left = (0..WEEK).find(|ahead| !self.0[(day * DAY + hour * 60 + minute + ahead) % WEEK])?;
            if left == 0 {
                return Some(at);
            }
            let passed = SignedDuration::new(local.second().into(), local.subsec_nanosecond());
            let end = at.checked_add(SignedDuration::from_mins(left as i64) - passed).ok()?;
            // Daylight saving may change the wall clock before then.
            at = zone.following(at).next().map_or(end, |change| change.timestamp().min(end));
        }
    }
}

pub fn time_zone(name: &str) -> Result<TimeZone, Invalid> {
    let found = if name.is_empty() { Ok(TimeZone::UTC) } else { TimeZone::get(name) };
    found.map_err(|_| invalid!("{} is not a time zone: write one as Europe/Berlin or UTC", quoted(name)))
}

/// Parses an end date into Unix milliseconds. A date without a time lasts until the end of that day.
pub fn parse_end(text: &str, zone: &TimeZone, now_ms: i64) -> Result<i64, Invalid> {
    let local = match text.parse::<Date>() {
        Ok(date) if text.len() == "2026-03-31".len() => date.tomorrow().ok().map(DateTime::from),
        _ => text.parse::<DateTime>().ok(),
    };
    let end = text.parse::<Timestamp>().ok().or_else(|| zone.to_timestamp(local?).ok());
    match end.map(Timestamp::as_millisecond) {
        Some(end_ms) if end_ms > now_ms => Ok(end_ms),
        Some(_) => Err(invalid!("the end date {} is in the past", quoted(text))),
        None => Err(invalid!("{} is not an end date: write it as 2026-03-31 or \"2026-03-31 18:00\"", quoted(text))),
    }
}

/// Parses a point in time into Unix milliseconds: `now`, `+2h`, a time with its offset, or a date or a time in `zone`.
pub fn parse_time(text: &str, zone: &TimeZone, now_ms: i64) -> Result<i64, Invalid> {
    let text = text.trim();
    if text == "now" {
        return Ok(now_ms);
    }
    if let Some(duration) = text.strip_prefix('+') {
        return Ok(now_ms + crate::units::parse_duration(duration)?.as_millis() as i64);
    }
    let time = text.parse::<Timestamp>().ok().or_else(|| zone.to_timestamp(text.parse().ok()?).ok());
    time.map(Timestamp::as_millisecond).ok_or_else(|| {
        invalid!("{} is not a time: write it as now, +2h, 2026-03-31 or \"2026-03-31 18:00\"", quoted(text))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn closes(schedule: &str, now: &str) -> String {
        let closes =
            Schedule::parse(schedule).unwrap().closes(&time_zone("Europe/Berlin").unwrap(), now.parse().unwrap());
        closes.map_or("never".to_owned(), |time| time.to_string())
    }

    #[test]
    fn a_schedule_follows_the_providers_wall_clock() {
        let nights = "Mon-Fri 18:00 - 8; sat, sun";
        assert_eq!(closes(nights, "2027-01-04T11:00:00Z"), "2027-01-04T11:00:00Z", "Monday noon is closed");
        assert_eq!(closes(nights, "2027-01-04T17:00:30Z"), "2027-01-05T07:00:00Z");
        assert_eq!(
            closes(nights, "2027-01-08T20:00:00Z"),
            "2027-01-10T23:00:00Z",
            "Friday night runs into the weekend"
        );
        // The clocks go forward on 28 March at 02:00, and back on 31 October at 03:00.
        assert_eq!(closes("22:00-06:00", "2027-03-27T21:00:00Z"), "2027-03-28T04:00:00Z");
        assert_eq!(closes("22:00-06:00", "2027-10-30T20:00:00Z"), "2027-10-31T05:00:00Z");
        assert_eq!(closes("22:00-02:30", "2027-03-27T21:00:00Z"), "2027-03-28T01:00:00Z", "02:30 is skipped");
        assert_eq!(closes("02:30-06:00", "2027-10-31T00:45:00Z"), "2027-10-31T01:00:00Z", "it is 02:00 again");
        assert_eq!(closes("fri-thu 0:00-24:00", "2027-01-04T11:00:00Z"), "never");
    }

    #[test]
    fn what_is_not_plainly_a_schedule_or_an_end_is_refused() {
        for text in [";", ",", "mo", "mon 25:00-08:00", "mon 8:5-9", "8-8", "6pm-8am", "mon 18-8, sat", "mon 18:00"] {
            assert!(Schedule::parse(text).is_err(), "{text}");
        }
        let zone = time_zone("Europe/Berlin").unwrap();
        let ms = |time: &str| time.parse::<Timestamp>().unwrap().as_millisecond();
        let end = |text| parse_end(text, &zone, ms("2027-06-01T10:00:00Z"));
        for text in ["2027-06-01", "2027-06-02 00:00", "2027-06-01T22:00:00Z"] {
            assert_eq!(end(text), Ok(ms("2027-06-01T22:00:00Z")), "{text}");
        }
        for (text, cause) in [("2027-05-31", "past"), ("2027-06-01 11:59", "past"), ("06/07/2027", "not an end")] {
            assert!(end(text).is_err_and(|refusal| refusal.0.contains(cause)), "{text}");
        }
    }
}
