//! Checks of input that several resources share.

use gpucloud_common::text::printable;
use gpucloud_common::{Invalid, ids, invalid};

const MAX_TEXT_CHARS: usize = 200;

/// Checks the name that the user has given. If that is empty, this makes a name from `prefix` and the new object's id.
pub fn name_or_generated(noun: &str, given: &str, prefix: &str, entropy: [u8; 8]) -> Result<String, Invalid> {
    if given.is_empty() {
        // Four bytes would be too few: one in four tenants with 50,000 VMs would get some name twice.
        return Ok(format!("{prefix}-{}", hex::encode(&entropy[..6])));
    }
    ids::check_name(noun, given)?;
    Ok(given.to_owned())
}

/// Checks free text that other people will see. Returns the text without control characters or surrounding space.
pub fn check_short_text(flag: &str, given: &str) -> Result<String, Invalid> {
    let text = printable(given).trim().to_owned();
    if text.chars().count() > MAX_TEXT_CHARS {
        return Err(invalid!("{flag} can have {MAX_TEXT_CHARS} characters at most"));
    }
    Ok(text)
}

/// Reads an optional text field of a request, in which a blank text means that it was not given.
pub fn non_blank(text: &str) -> Option<&str> {
    let trimmed = text.trim();
    if trimmed.is_empty() { None } else { Some(trimmed) }
}
