//! The indexes of a job array, written as in Slurm: `0-99`, `1,3,5-9:2` or `0-99%8`.

use std::collections::BTreeSet;
use std::str::FromStr;

use crate::text::quoted;
use crate::{Invalid, invalid};

pub const MAX_TASKS: usize = 20_000;
/// Slurm has the same limit.
const MAX_INDEX: u32 = 4_000_000;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ArraySpec {
    /// The indexes are in ascending order, and there is at least one.
    pub indexes: Vec<u32>,
    /// How many tasks can be active at once.
    pub limit: Option<u32>,
}

impl FromStr for ArraySpec {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let malformed = || invalid!("{} is not a list of indexes: write it as 0-99, 1,3,5-9:2 or 0-99%8", quoted(text));
        let number = |digits: &str| digits.trim().parse::<u32>().map_err(|_| malformed());
        let (ranges, limit) = match text.split_once('%') {
            Some((ranges, limit)) => (ranges, Some(number(limit.trim_end_matches(']'))?)),
            None => (text, None),
        };
        if limit == Some(0) {
            return Err(invalid!("with %0, no task of the array could run; give at least %1"));
        }
        let mut indexes = BTreeSet::new();
        let mut listed = 0;
        for range in ranges.trim().trim_start_matches('[').trim_end_matches(']').split(',') {
            let (bounds, step) = range.split_once(':').unwrap_or((range, "1"));
            let (first, last) = bounds.split_once('-').unwrap_or((bounds, bounds));
            let first = number(first)?;
            let last = number(last)?;
            let step = number(step)?;
            if first > last || step == 0 {
                return Err(malformed());
            }
            if last > MAX_INDEX {
                return Err(invalid!("an array's index can be at most {MAX_INDEX}"));
            }
            listed += ((last - first) / step) as usize + 1;
            if listed > MAX_TASKS {
                return Err(invalid!("an array can have at most {MAX_TASKS} tasks; let each task do more work"));
            }
            indexes.extend((first..=last).step_by(step as usize));
        }
        Ok(Self { indexes: indexes.into_iter().collect(), limit })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_steps_and_limits_are_read_as_slurm_reads_them() {
        for (text, indexes, limit) in [
            ("0-3", &[0, 1, 2, 3][..], None),
            ("9, 1,5-10:2%8", &[1, 5, 7, 9], Some(8)),
            ("[7]", &[7], None),
            ("[1-2%1]", &[1, 2], Some(1)),
        ] {
            assert_eq!(text.parse(), Ok(ArraySpec { indexes: indexes.to_vec(), limit }));
        }
        for text in ["", "3-1", "1-", "-1", "a", "0-9:0", "0-9%", "0-9%0", "0-20000", "4000001", "1,,2"] {
            assert!(text.parse::<ArraySpec>().is_err(), "{text}");
        }
    }
}
