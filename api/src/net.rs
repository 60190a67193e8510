//! Address ranges and published ports as people type them.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use crate::text::quoted;
use crate::{Invalid, invalid};

/// An IPv4 network.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Range {
    first: Ipv4Addr,
    prefix_length: u32,
}

impl FromStr for Range {
    type Err = Invalid;

    /// An address alone is a range of one.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (address, length) = text.trim().split_once('/').unwrap_or((text.trim(), "32"));
        let parts = address.parse::<Ipv4Addr>().ok().zip(length.parse().ok().filter(|length| *length <= 32));
        let (address, prefix_length) = parts.ok_or_else(|| {
            invalid!("{} is not an IPv4 address or range: write it as 192.0.2.7 or 192.168.1.0/24", quoted(text))
        })?;
        let first = Ipv4Addr::from_bits(address.to_bits() & u32::MAX.checked_shl(32 - prefix_length).unwrap_or(0));
        let range = Self { first, prefix_length };
        // It could mean the one address or its whole network.
        (first == address).then_some(range).ok_or_else(|| {
            invalid!("{} is not the start of a range: write {address} for that address, or {range}", quoted(text))
        })
    }
}

impl fmt::Display for Range {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.first, self.prefix_length)
    }
}

pub const MAX_RANGES: usize = 32;

/// Checked, spelled one way and in order.
pub fn normal_ranges(texts: &[String]) -> Result<Vec<String>, Invalid> {
    if texts.len() > MAX_RANGES {
        return Err(invalid!("give at most {MAX_RANGES} address ranges"));
    }
    let ranges: Result<std::collections::BTreeSet<Range>, _> = texts.iter().map(|text| text.parse()).collect();
    Ok(ranges?.iter().map(Range::to_string).collect())
}

/// Those that are safe in a command or a firewall rule.
pub fn check_interface_name(name: &str) -> Result<(), Invalid> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    match is_plain && (1..=15).contains(&name.len()) && name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        true => Ok(()),
        false => Err(invalid!("{} is not the name of a bridge, such as br0", quoted(name))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_spelled_one_way_and_never_guessed() {
        let texts = [" 10.0.0.0/8", "192.0.2.7", "0.0.0.0/0", "192.0.2.7/32"].map(String::from);
        assert_eq!(normal_ranges(&texts).unwrap(), ["0.0.0.0/0", "10.0.0.0/8", "192.0.2.7/32"]);
        for text in ["", "10.0.0.0/33", "10.0.0/8", "::1", "10.0.0.0/8 accept", "lan", "192.168.1.5/24"] {
            assert!(text.parse::<Range>().is_err(), "{text}");
        }
    }
}
