//! Runs nvidia-smi for the modules that set up and scrub NVIDIA cards.

use std::io;

use crate::tools::tool_output;

/// [`smi`], or a test's replacement for it.
pub type Smi<'a> = &'a dyn Fn(&[&str]) -> io::Result<String>;

pub fn smi(arguments: &[&str]) -> io::Result<String> {
    tool_output("nvidia-smi", arguments)
}

/// Returns a row for each GPU, with commas between the fields.
pub fn query(smi: Smi, fields: &str) -> io::Result<Vec<String>> {
    let table = smi(&[&format!("--query-gpu={fields}"), "--format=csv,noheader"])?;
    Ok(table.lines().map(|row| row.trim().to_owned()).filter(|row| !row.is_empty()).collect())
}
