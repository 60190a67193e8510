//! Data goes to stdout, as a table or as the API's JSON. Questions go to stderr.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use clap::{Args, ValueEnum};
use comfy_table::{Table, presets};
use gpucloud_api::Timestamp;
use gpucloud_common::text::printable;
use gpucloud_common::units::format_duration;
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
    /// Do not ask before deleting
    #[arg(short, long, global = true)]
    yes: bool,
}

/// Labels and their values.
pub type Fields = Vec<(&'static str, String)>;

/// How a resource appears to people.
pub trait Show: Serialize {
    /// Its row in a list.
    fn row(&self) -> Fields;

    /// All of it, when it is shown alone. Empty values are left out.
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
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    write(format!("{}\n", table.trim_fmt()).as_bytes())
}

impl Output {
    pub fn is_json(self) -> bool {
        self.format == Format::Json
    }

    /// Prints `value` as JSON if that was asked for, and calls `for_people` if not.
    pub fn json_or<T: Serialize + ?Sized>(self, value: &T, for_people: impl FnOnce() -> Result) -> Result {
        if !self.is_json() {
            return for_people();
        }
        write(format!("{}\n", serde_json::to_string_pretty(value).map_err(io::Error::other)?).as_bytes())
    }

    pub fn one(self, item: &impl Show) -> Result {
        let filled = item.details().into_iter().filter(|(_, value)| !value.is_empty());
        self.json_or(item, || write_table(filled.map(|(label, value)| vec![format!("{label}:"), value])))
    }

    pub fn list(self, items: &[impl Show], if_empty: &str) -> Result {
        self.json_or(items, || {
            let Some(first) = items.first() else {
                eprintln!("{if_empty}");
                return Ok(());
            };
            let header = first.row().iter().map(|(label, _)| label.to_uppercase()).collect();
            let cell = |(_, value): (_, String)| if value.is_empty() { "-".to_owned() } else { value };
            write_table([header].into_iter().chain(items.iter().map(|item| item.row().into_iter().map(cell).collect())))
        })
    }

    /// `action` completes "This will ...".
    pub fn confirm(self, action: &str) -> Result {
        if self.yes {
            return Ok(());
        }
        if !io::stdin().is_terminal() {
            return Err(Exit::Usage.because(format!("this would {action}, and there is no terminal to ask; add -y")));
        }
        eprint!("This will {action}. Go on? [y/N] ");
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => Err(Exit::Failed.because("cancelled; nothing was changed")),
        }
    }
}

pub fn age(time: Option<Timestamp>) -> String {
    let seconds = time.map(|time| jiff::Timestamp::now().as_second() - time.seconds);
    seconds.map(|seconds| format_duration(Duration::from_secs(seconds.try_into().unwrap_or(0)))).unwrap_or_default()
}

pub fn time(time: Option<Timestamp>) -> String {
    time.and_then(|time| jiff::Timestamp::from_second(time.seconds).ok())
        .map(|time| time.to_string())
        .unwrap_or_default()
}
