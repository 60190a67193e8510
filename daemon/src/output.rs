//! How `doctor`, `selftest` and `plan` print their reports.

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
        write(format!("{text}\n").as_bytes())
    }
}

pub fn write(bytes: &[u8]) -> Result<()> {
    match io::stdout().write_all(bytes) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}
