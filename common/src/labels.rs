//! Labels, written KEY=VALUE. The operator gives them to hosts, and a VM can require them. A VM's tags are
//! written in the same way.

use crate::text::quoted;
use crate::{Invalid, invalid};

pub const MAX_LABELS: usize = 32;
/// Hosts with the same value for this key are close to each other.
pub const RACK: &str = "rack";
const MAX_PART_BYTES: usize = 63;

pub fn key_of(label: &str) -> &str {
    label.split('=').next().unwrap_or_default().trim()
}

/// Checks the labels, and returns them sorted, in lower case and without spaces.
pub fn normal_labels(given: &[String]) -> Result<Vec<String>, Invalid> {
    let is_part = |part: &str| {
        (1..=MAX_PART_BYTES).contains(&part.len())
            && part.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_./".contains(&b))
    };
    let normal = |label: &String| match label.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
        Some((key, value)) if is_part(key) && is_part(value) => Ok(format!("{key}={value}").to_ascii_lowercase()),
        _ => Err(invalid!(
            "{} is not a label: write KEY=VALUE, such as rack=r1, each of up to {MAX_PART_BYTES} letters, digits and -_./",
            quoted(label)
        )),
    };
    let mut labels = given.iter().map(normal).collect::<Result<Vec<_>, _>>()?;
    labels.sort();
    labels.dedup();
    match labels.windows(2).find(|pair| key_of(&pair[0]) == key_of(&pair[1])) {
        Some(pair) => Err(invalid!("{} and {} have the same key; give only one of them", pair[0], pair[1])),
        None if labels.len() > MAX_LABELS => Err(invalid!("there can be at most {MAX_LABELS} labels")),
        None => Ok(labels),
    }
}
