//! Prints results and asks for confirmation. Data goes to stdout, as a table or as the API's JSON. Questions, progress
//! and hints go to stderr, so that scripts can read stdout.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use clap::{Args, ValueEnum};
use comfy_table::{Table, presets};
use gpucloud_api::Timestamp;
use gpucloud_api::v1::StartEstimate;
use gpucloud_common::text::printable;
use gpucloud_common::units::{format_duration, format_mib};
use serde::Serialize;

use crate::error::{Exit, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Json,
}

#[derive(Clone, Copy, Args)]
#[command(next_help_heading = "Output")]
pub struct Output {
    /// How to print data
    #[arg(short = 'o', long = "output", global = true, default_value = "table")]
    format: Format,
    /// Do not ask for confirmation, for example before deleting
    #[arg(short, long, global = true)]
    yes: bool,
}

/// Labels and their values.
pub type Fields = Vec<(&'static str, String)>;

/// How a resource is printed as a table.
pub trait Show: Serialize {
    /// Returns the resource's row in a list.
    fn row(&self) -> Fields;

    /// Returns the fields that are printed when the resource is shown alone. Empty values are left out.
    fn details(&self) -> Fields {
        self.row()
    }
}

pub fn write(bytes: &[u8]) -> Result {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes)?;
    Ok(stdout.flush()?)
}

fn write_table(rows: impl Iterator<Item = Vec<String>>) -> Result {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    table.add_rows(rows.map(|row| row.into_iter().map(|cell| printable(&cell).replace(['\n', '\t'], " "))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    write(format!("{}\n", table.trim_fmt()).as_bytes())
}

impl Output {
    pub fn is_json(self) -> bool {
        self.format == Format::Json
    }

    /// Prints `value` with `-o json`, and otherwise calls `print_text`.
    pub fn print_json_or<T: Serialize + ?Sized>(self, value: &T, print_text: impl FnOnce() -> Result) -> Result {
        if !self.is_json() {
            return print_text();
        }
        write(format!("{}\n", serde_json::to_string_pretty(value).map_err(io::Error::other)?).as_bytes())
    }

    /// Prints `value` with `-o json`, and otherwise nothing.
    pub fn print_if_json<T: Serialize + ?Sized>(self, value: &T) -> Result {
        self.print_json_or(value, || Ok(()))
    }

    pub fn print_one(self, item: &impl Show) -> Result {
        let filled = item.details().into_iter().filter(|(_, value)| !value.is_empty());
        self.print_json_or(item, || write_table(filled.map(|(label, value)| vec![format!("{label}:"), value])))
    }

    /// Prints a table, or `if_empty` on stderr when there are no items.
    pub fn print_list(self, items: &[impl Show], if_empty: &str) -> Result {
        self.print_json_or(items, || {
            let Some(first) = items.first() else {
                eprintln!("{if_empty}");
                return Ok(());
            };
            let header = first.row().iter().map(|(label, _)| label.to_uppercase()).collect();
            let to_cell = |(_, value): (_, String)| if value.is_empty() { "-".to_owned() } else { value };
            let rows = items.iter().map(|item| item.row().into_iter().map(to_cell).collect());
            write_table([header].into_iter().chain(rows))
        })
    }

    /// Asks the user to confirm, unless `--yes` was given. `action` completes the sentence "This will ...".
    pub fn confirm(self, action: &str) -> Result {
        if self.yes {
            return Ok(());
        }
        if !io::stdin().is_terminal() {
            return Err(Exit::Usage.because(format!(
                "this would {action}, and there is no terminal to ask for confirmation; add -y to confirm"
            )));
        }
        eprint!("This will {action}. Continue? [y/N] ");
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => Err(Exit::Failed.because("cancelled; nothing was changed")),
        }
    }
}

/// Prints warnings from the cloud, without any control characters in them.
pub fn print_warnings(warnings: &[String]) {
    for warning in warnings {
        eprintln!("warning: {}", printable(warning));
    }
}

pub fn yes_or_no(is_true: bool) -> String {
    if is_true { "yes" } else { "no" }.to_owned()
}

/// Formats a size, or returns an empty text for 0, which the API uses for an unknown size.
pub fn size_or_blank(mib: u32) -> String {
    if mib == 0 { String::new() } else { format_mib(mib) }
}

pub fn format_age(time: Option<Timestamp>) -> String {
    let Some(time) = time else { return String::new() };
    let seconds = jiff::Timestamp::now().as_second() - time.seconds;
    format_duration(Duration::from_secs(seconds.try_into().unwrap_or(0)))
}

pub fn format_time(time: Option<Timestamp>) -> String {
    time.and_then(|time| jiff::Timestamp::from_second(time.seconds).ok())
        .map(|time| time.to_string())
        .unwrap_or_default()
}

pub fn format_estimate(estimate: &Option<StartEstimate>) -> String {
    match estimate {
        None => String::new(),
        Some(StartEstimate { time: None, why_none }) => format!("no estimate: {why_none}"),
        Some(StartEstimate { time: Some(time), .. }) => {
            let wait_s = (time.seconds - jiff::Timestamp::now().as_second()).try_into().unwrap_or(0);
            format!("{} (in {})", format_time(Some(*time)), format_duration(Duration::from_secs(wait_s)))
        }
    }
}
