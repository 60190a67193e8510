//! Prints the reports of `doctor`, `selftest` and `plan`, as text or as JSON.

use std::io::{self, Write};

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Json,
}

impl Format {
    pub fn print(self, report: &impl Serialize, for_people: impl FnOnce() -> Vec<String>) -> Result<()> {
        let text = if self == Self::Json { serde_json::to_string_pretty(report)? } else { for_people().join("\n") };
        write_stdout(format!("{text}\n").as_bytes())
    }
}

/// A reader that has gone away, as `head` does, is not an error.
pub fn write_stdout(bytes: &[u8]) -> Result<()> {
    match io::stdout().write_all(bytes) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}
