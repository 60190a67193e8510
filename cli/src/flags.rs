//! Conventions that the flags of many commands share.
//!
//! An update sends only the flags that were given, so a setting is cleared by giving its flag the word `none`.

use gpucloud_common::money::parse_money;
use gpucloud_common::{Invalid, invalid};

fn is_none(text: &str) -> bool {
    text.trim().eq_ignore_ascii_case("none")
}

/// Removes the word `none`, which stands for an empty list.
pub fn without_none(mut values: Vec<String>) -> Vec<String> {
    values.retain(|value| !is_none(value));
    values
}

/// Turns the word `none` into an empty text, which clears a setting in the API.
pub fn empty_if_none(value: String) -> String {
    if is_none(&value) { String::new() } else { value }
}

/// Parses a limit, and ignores a trailing `/s`. The word `none` becomes 0, which removes a limit in the API.
pub fn parse_or_none(text: &str, parse: fn(&str) -> Result<u32, Invalid>) -> Result<u32, Invalid> {
    if is_none(text) { Ok(0) } else { parse(text.trim().trim_end_matches("/s")) }
}

pub fn parse_count(text: &str) -> Result<u32, Invalid> {
    text.parse().map_err(|_| invalid!("expected a whole number, or none"))
}

/// A budget or a highest price, in millionths of the currency. `None` removes the limit.
#[derive(Clone, Copy)]
pub struct MoneyLimit(pub Option<i64>);

pub fn parse_money_limit(text: &str) -> Result<MoneyLimit, Invalid> {
    if is_none(text) { Ok(MoneyLimit(None)) } else { Ok(MoneyLimit(Some(parse_money(text)?))) }
}

/// Combines two opposite flags, such as --public and --private. Returns `None` if neither was given.
pub fn switch(on: bool, off: bool) -> Option<bool> {
    if on || off { Some(on) } else { None }
}

/// Returns `None` for settings of which no flag was given.
pub fn unless_default<T: Default + PartialEq>(settings: T) -> Option<T> {
    if settings == T::default() { None } else { Some(settings) }
}
