//! Resolves the period of a billing statement, as a user writes it, to a range of time.

use std::ops::Range;

use gpucloud_common::period::{month_of, parse_days};
use gpucloud_common::{Invalid, invalid};

use crate::v1::Period;

impl Period {
    /// Returns the period in milliseconds since 1970.
    ///
    /// Without `last`, the period ends with the current month. Without `first`, it starts with the month in which it
    /// ends.
    pub fn resolve(&self, now_ms: i64) -> Result<Range<i64>, Invalid> {
        let end = if self.last.is_empty() { month_of(now_ms) } else { parse_days(&self.last)? }.end;
        let start = if self.first.is_empty() { month_of(end - 1) } else { parse_days(&self.first)? }.start;
        if start < end { Ok(start..end) } else { Err(invalid!("the period ends before it begins")) }
    }
}

#[cfg(test)]
mod tests {
    use gpucloud_common::period::date_of;
    use jiff::Timestamp;

    use super::*;

    #[test]
    fn a_period_includes_both_of_its_ends() {
        let now = "2028-02-10T12:00Z".parse::<Timestamp>().unwrap().as_millisecond();
        let shown = |first: &str, last: &str| {
            let period = Period { first: first.into(), last: last.into() }.resolve(now);
            period.map(|range| format!("{} {}", date_of(range.start), date_of(range.end))).unwrap_or_default()
        };
        assert_eq!(shown("", ""), "2028-02-01 2028-03-01");
        assert_eq!(shown("2027-12", "2028-01-15"), "2027-12-01 2028-01-16");
        assert_eq!(shown("", "2027-12"), "2027-12-01 2028-01-01");
        for first in ["2028-03", "2028-13", "2027-02-29", "03/04/2027", "2027-01-01T10:00"] {
            assert_eq!(shown(first, ""), "", "{first}");
        }
    }
}
