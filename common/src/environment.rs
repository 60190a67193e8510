//! The rules for the environment variables and the secrets that VMs get.

use std::ops::RangeInclusive;

use crate::text::quoted;
use crate::{Invalid, invalid};

/// A shorter value could not be masked without ruining the log.
pub const SECRET_BYTES: RangeInclusive<usize> = 4..=32 << 10;
/// An env file also has settings such as `DEBUG=1`, so only its values of this length or more are masked.
pub const MIN_MASKED_VARIABLE_BYTES: usize = 8;
const MAX_SECRETS_PER_VM: usize = 32;
const MAX_NAME_BYTES: usize = 128;

/// Whether a shell accepts this as the name of a variable.
pub fn is_variable_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && !name.starts_with(|first: char| first.is_ascii_digit())
        && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
}

pub fn check_secret_name(name: &str) -> Result<(), Invalid> {
    // The user has probably typed the value too, so the message must not repeat the text.
    if name.contains('=') {
        return Err(invalid!("give only the secret's name; `gcloudctl secret set NAME` reads its value from stdin"));
    }
    if is_variable_name(name) {
        return Ok(());
    }
    Err(invalid!(
        "{} is not a secret's name: use up to {MAX_NAME_BYTES} letters, digits and underscores, such as HF_TOKEN",
        quoted(name)
    ))
}

pub fn check_secret_value(value: &str) -> Result<(), Invalid> {
    if !SECRET_BYTES.contains(&value.len()) {
        let max_kib = SECRET_BYTES.end() >> 10;
        return Err(invalid!("a secret's value must have from {} bytes to {max_kib} KiB", SECRET_BYTES.start()));
    }
    if value.contains('\0') {
        return Err(invalid!("a secret's value cannot hold a zero byte; encode it with base64 first"));
    }
    Ok(())
}

/// Checks the names of a VM's secrets, and returns them sorted.
pub fn secret_names(given: &[String]) -> Result<Vec<String>, Invalid> {
    let mut names: Vec<_> = given.iter().map(|name| name.trim().to_owned()).collect();
    names.iter().try_for_each(|name| check_secret_name(name))?;
    names.sort();
    names.dedup();
    if names.len() > MAX_SECRETS_PER_VM {
        return Err(invalid!("a VM can have at most {MAX_SECRETS_PER_VM} secrets"));
    }
    Ok(names)
}

/// Joins variables as orders carry them, with a zero byte after each.
pub fn join_variables(variables: &[String]) -> Vec<u8> {
    variables.iter().flat_map(|variable| variable.bytes().chain([0])).collect()
}

pub fn split_variables(joined: &[u8]) -> Vec<String> {
    String::from_utf8_lossy(joined).split_terminator('\0').map(String::from).collect()
}

/// Returns the texts that must not appear in the logs of a VM with these `secrets` values and NAME=VALUE `variables`.
/// A value of several lines is also masked line by line, because a program may print it with other line ends.
pub fn texts_to_mask(secrets: &[String], variables: &[String]) -> Vec<String> {
    let is_long = |text: &&str| text.len() >= MIN_MASKED_VARIABLE_BYTES;
    let values = variables.iter().filter_map(|variable| Some(variable.split_once('=')?.1)).filter(is_long);
    let whole: Vec<&str> = secrets.iter().map(String::as_str).chain(values).collect();
    let lines = whole.iter().flat_map(|value| value.lines()).map(str::trim).filter(is_long);
    let mut texts: Vec<String> = lines.chain(whole.iter().copied()).map(String::from).collect();
    texts.sort();
    texts.dedup();
    texts
}

/// Checks a path in a job's working directory, and returns it without `.` and extra slashes. The directory itself is
/// the empty path.
pub fn path_in_workdir(path: &str) -> Result<String, Invalid> {
    let parts: Vec<_> = path.split('/').filter(|part| !["", "."].contains(part)).collect();
    if path.starts_with(['/', '~']) || parts.contains(&"..") || path.contains('\0') || path.len() > 1024 {
        return Err(invalid!("{} is not a path inside a job's working directory, such as results", quoted(path)));
    }
    Ok(parts.join("/"))
}
