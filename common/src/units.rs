//! Parses and formats sizes, rates, power and durations as people write them.

use std::time::Duration;

use crate::text::quoted;
use crate::{Invalid, invalid};

pub const GIB: u32 = 1024;
/// The kernel's limiter overflows not far above this.
pub const MAX_MBIT: u32 = 100_000;
pub const MAX_WATTS: u32 = 10_000_000;

/// Parses `64G`, `64GiB` or `1.5 tb` into MiB. All units are binary.
pub fn parse_mib(text: &str) -> Result<u32, Invalid> {
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) = lower.split_at(lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len()));
    let malformed = || invalid!("{} is not a size: give a number and a unit, such as 512M, 64G or 1T", quoted(text));
    let number: f64 = number.parse().map_err(|_| malformed())?;
    let shift = match unit.trim() {
        "" if number == 0.0 => 0,
        "k" | "kb" | "ki" | "kib" => -10,
        "m" | "mb" | "mi" | "mib" => 0,
        "g" | "gb" | "gi" | "gib" => 10,
        "t" | "tb" | "ti" | "tib" => 20,
        "p" | "pb" | "pi" | "pib" => 30,
        _ => return Err(malformed()),
    };
    let mib = (number * 2f64.powi(shift)).ceil();
    if mib > f64::from(u32::MAX) {
        return Err(invalid!("the size {} is too large; check its unit", quoted(text)));
    }
    Ok(mib as u32)
}

/// Parses `500mbit`, `1 Gbps` or `2.5gbit` into Mbit/s. Rates are decimal, and in bits.
pub fn parse_mbit(text: &str) -> Result<u32, Invalid> {
    let lower = text.trim().to_ascii_lowercase();
    let scaled = |(unit, scale): (&str, f64)| Some(lower.strip_suffix(unit)?.trim().parse::<f64>().ok()? * scale);
    let mbit = [("mbit", 1.0), ("mbps", 1.0), ("gbit", 1e3), ("gbps", 1e3)].into_iter().find_map(scaled);
    let whole = mbit.filter(|mbit| (1.0..=f64::from(MAX_MBIT)).contains(mbit)).map(|mbit| mbit as u32);
    whole.ok_or_else(|| invalid!("{} is not a rate from 1mbit to 100gbit, such as 500mbit", quoted(text)))
}

/// Parses `1800`, `1800W` or `1.8 kW`.
pub fn parse_watts(text: &str) -> Result<u32, Invalid> {
    let lower = text.trim().to_ascii_lowercase();
    let (number, scale) = lower.strip_suffix("kw").map_or((lower.trim_end_matches('w'), 1.0), |number| (number, 1e3));
    let watts = number.trim().parse::<f64>().ok().map(|number| (number * scale * 1e3).round() / 1e3);
    let whole = watts.filter(|watts| (0.0..=f64::from(MAX_WATTS)).contains(watts) && watts.fract() == 0.0);
    whole
        .map(|watts| watts as u32)
        .ok_or_else(|| invalid!("{} is not a power up to 10000kW, such as 1800W or 1.8kW", quoted(text)))
}

pub fn format_mib(mib: u32) -> String {
    let (scale, unit) = match mib {
        0..GIB => (1, 'M'),
        GIB..0x10_0000 => (GIB, 'G'),
        _ => (GIB * GIB, 'T'),
    };
    // Rounded down, so that an amount shown as free can be asked for.
    let tenths = u64::from(mib) * 10 / u64::from(scale);
    match tenths % 10 {
        0 => format!("{}{unit}", tenths / 10),
        fraction => format!("{}.{fraction}{unit}", tenths / 10),
    }
}

/// Rewrites Slurm's `DAYS-HOURS[:MINUTES[:SECONDS]]` with units.
fn from_slurm_time(text: &str) -> Option<String> {
    let (days, clock) = text.split_once('-')?;
    let numbers: Vec<_> = [days].into_iter().chain(clock.split(':')).collect();
    let is_number = |number: &&str| !number.is_empty() && number.bytes().all(|byte| byte.is_ascii_digit());
    if numbers.len() > 4 || !numbers.iter().all(is_number) {
        return None;
    }
    Some(numbers.iter().zip(['d', 'h', 'm', 's']).map(|(number, unit)| format!("{number}{unit}")).collect())
}

/// Parses `90s`, `2h`, `1h30m` or `7d`, and Slurm's `12:00:00` or `1-00:00:00`.
pub fn parse_duration(text: &str) -> Result<Duration, Invalid> {
    const TEN_YEARS: Duration = Duration::from_secs(3650 * 86_400);
    let with_units = from_slurm_time(text.trim()).unwrap_or_else(|| text.trim().to_ascii_lowercase());
    let span = with_units.parse::<jiff::Span>().ok();
    span.and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok())
        .and_then(|duration| Duration::try_from(duration).ok())
        .filter(|duration| *duration <= TEN_YEARS)
        .ok_or_else(|| invalid!("{} is not a duration: write it as 90s, 2h, 1h30m or 7d", quoted(text)))
}

/// Formats a duration with its two largest units, such as `1h30m`.
pub fn format_duration(duration: Duration) -> String {
    let s = duration.as_secs();
    let parts = [(s / 86_400, 'd'), (s / 3600 % 24, 'h'), (s / 60 % 60, 'm'), (s % 60, 's')];
    let leading = parts.into_iter().skip_while(|(amount, _)| *amount == 0).take(2);
    let text: String = leading.filter(|(amount, _)| *amount > 0).map(|(n, unit)| format!("{n}{unit}")).collect();
    if text.is_empty() { "0s".to_owned() } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_however_they_are_spelled() {
        for text in ["64G", "64GiB", "64 gb", " 65536m ", "0.0625T"] {
            assert_eq!(parse_mib(text), Ok(65_536), "{text}");
        }
        for text in ["", "64", "G", "-1G", "1e3G", "1,5G", "64 gigs", "99999999T"] {
            assert!(parse_mib(text).is_err(), "{text}");
        }
        assert_eq!([512, 1024, 2047, 1 << 20].map(format_mib), ["512M", "1G", "1.9G", "1T"]);
    }

    #[test]
    fn durations_round_trip() {
        for (text, seconds) in [("45s", 45), ("2h", 7200), ("1h30m", 5400), ("7d", 604_800), ("0s", 0)] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(seconds)));
            assert_eq!(format_duration(Duration::from_secs(seconds)), text);
        }
        for (slurm, seconds) in
            [("1-00:00:00", 86_400), ("2-12", 216_000), ("0-1:30", 5400), ("48:00:00", 172_800), ("1:00:05", 3605)]
        {
            assert_eq!(parse_duration(slurm), Ok(Duration::from_secs(seconds)), "{slurm}");
        }
        // Slurm reads `10:00` as ten minutes, and most people as ten hours.
        for text in ["10:00", "1-", "1-2:3:4:5", "", "90", "-5s", "soon", "99999999d"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
