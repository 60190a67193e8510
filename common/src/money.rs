//! Money as people type and read it, and what use costs. An amount is a whole number of millionths.

use crate::text::quoted;

use crate::{Invalid, invalid};

pub const UNIT: i64 = 1_000_000;
pub const MAX_PRICE: i64 = 1_000_000 * UNIT;
pub const MAX_AMOUNT: i64 = 1_000_000_000 * UNIT;
/// 100%, in basis points. A basis point is a hundredth of a percent.
pub const ALL_BP: u32 = 10_000;
/// A disk's price is for this many seconds: a twelfth of a year, whatever the month.
pub const DISK_MONTH_S: u64 = 730 * 3600;
const DECIMALS: usize = 6;

/// Returns the digits of a whole number that may be written in groups of three.
fn strip_group_separators(text: &str, separator: char) -> Option<String> {
    let mut groups = text.split(separator);
    let first = groups.next()?;
    let is_regular = (1..=3).contains(&first.len()) && !first.starts_with('0') && groups.all(|group| group.len() == 3);
    if is_regular || !text.contains(separator) { Some(text.replace(separator, "")) } else { None }
}

/// Parses `0.40`, `$0.40`, `0,40` or `1,250.00`.
pub fn parse_money(text: &str) -> Result<i64, Invalid> {
    let shown = quoted(text);
    let number = text.trim().trim_matches(['$', '€', '£']).trim();
    if number.starts_with(['-', '−']) {
        return Err(invalid!("{shown} is negative, and an amount must be 0 or more"));
    }
    let is_mark = |mark: char| number.matches(mark).count() == 1;
    let (whole, fraction, separator) = match number.rsplit_once(['.', ',']) {
        Some((whole, fraction)) if number[whole.len()..].starts_with('.') && is_mark('.') => (whole, fraction, ','),
        Some((whole, fraction)) if is_mark(',') => (whole, fraction, '.'),
        _ => (number, "", if number.contains('.') { '.' } else { ',' }),
    };
    let is_digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    let malformed = || invalid!("{shown} is not an amount: write it as 0.40, $0.40 or 0,40");
    let whole = strip_group_separators(whole, separator)
        .filter(|digits| is_digits(digits) && is_digits(fraction))
        .ok_or_else(malformed)?;
    if whole.is_empty() && fraction.is_empty() {
        return Err(malformed());
    }
    if let Some(grouped) = strip_group_separators(number, ',').filter(|digits| is_mark(',') && is_digits(digits)) {
        return Err(invalid!("{shown} is ambiguous: write {grouped} or {whole}.{fraction}"));
    }
    if fraction.trim_end_matches('0').len() > DECIMALS {
        return Err(invalid!("{shown} has more than {DECIMALS} decimals"));
    }
    let micros = format!("{whole}{fraction:0<DECIMALS$.DECIMALS$}").parse().ok().filter(|micros| *micros <= MAX_AMOUNT);
    micros.ok_or_else(|| invalid!("{shown} is too large: an amount can be at most {}", MAX_AMOUNT / UNIT))
}

/// Checks the range of an amount that arrives as a number. `what` names it in the error.
pub fn checked(what: &str, micros: Option<i64>, most: i64) -> Result<Option<i64>, Invalid> {
    match micros {
        Some(given) if !(0..=most).contains(&given) => Err(invalid!("{what} must be from 0 to {}", most / UNIT)),
        _ => Ok(micros),
    }
}

/// Parses `10%` or `2.5` into hundredths of a percent.
pub fn parse_percent(text: &str) -> Result<u32, Invalid> {
    let micros = parse_money(text.trim().trim_end_matches('%')).ok();
    let exact = micros.filter(|micros| *micros <= 100 * UNIT && micros % (UNIT / 100) == 0);
    let malformed = || invalid!("{} is not a percentage from 0 to 100, such as 2.5%", quoted(text));
    exact.map(|micros| (micros / (UNIT / 100)) as u32).ok_or_else(malformed)
}

/// Formats an amount exactly, with at least two decimals.
pub fn decimal(micros: i64) -> String {
    let sign = if micros < 0 { "-" } else { "" };
    let unit = UNIT.unsigned_abs();
    let fraction = format!("{:0DECIMALS$}", micros.unsigned_abs() % unit);
    format!("{sign}{}.{:0<2}", micros.unsigned_abs() / unit, fraction.trim_end_matches('0'))
}

pub fn format_money(micros: i64, currency: &str) -> String {
    format!("{} {currency}", decimal(micros))
}

/// Returns `micros` times a fraction, rounded down.
pub fn scaled(micros: i64, numerator: u64, denominator: u64) -> i64 {
    (i128::from(micros) * i128::from(numerator) / i128::from(denominator)).try_into().unwrap_or(i64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_price_is_the_same_however_it_is_written() {
        for text in ["0.40", "$0.40", "0,40", ".4", "0,400", " 0,40 € ", "0.4000000"] {
            assert_eq!(parse_money(text), Ok(400_000), "{text}");
        }
        for text in ["1250", "1,250.00", "1.250,00", "1250,000", "1250."] {
            assert_eq!(parse_money(text), Ok(1250 * UNIT), "{text}");
        }
        assert_eq!(parse_money("1,000,000"), parse_money("1.000.000"));
        assert_eq!(parse_money("1.250"), Ok(1_250_000));
        assert_eq!([0, 400_000, -1, 12 * UNIT].map(decimal), ["0.00", "0.40", "-0.000001", "12.00"]);
        assert_eq!(["10%", "2,5", "100"].map(parse_percent), [Ok(1000), Ok(250), Ok(ALL_BP)]);
    }

    #[test]
    fn what_is_not_plainly_an_amount_is_refused() {
        for (texts, cause) in [
            (&["1,000", "$12,500"][..], "ambiguous"),
            (&["-1", "-$0.40", "$-0.40", "−1"], "negative"),
            (&["", "$", ".", "1e3", "NaN", "1,00,0", "1.2.3", "1,2.5", "+1", "1 000", "٤"], "not an amount"),
            (&["0.0000001"], "decimals"),
            (&["1000000001", "99999999999999999999999"], "too large"),
        ] {
            for text in texts {
                assert!(parse_money(text).is_err_and(|refusal| refusal.0.contains(cause)), "{text}");
            }
        }
    }
}
