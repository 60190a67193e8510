//! Reads CSV files as spreadsheets save them: with any usual separator, with title rows and empty rows, and with
//! headers in any case and order.

use std::ops::RangeInclusive;

use csv::{ReaderBuilder, StringRecord, Trim};
use gpucloud_common::text::quoted;
use gpucloud_common::{Invalid, invalid};

const MAX_LINE_BYTES: usize = 64 << 10;
const MAX_TITLE_ROWS: usize = 1000;

pub struct CsvTable<'a> {
    text: &'a str,
    /// The columns' names, without case, spaces and punctuation.
    header: Vec<String>,
    rows: Vec<StringRecord>,
}

#[derive(Clone, Copy)]
pub struct Row<'a> {
    sheet: &'a CsvTable<'a>,
    record: &'a StringRecord,
}

fn normalize_header(cell: &str) -> String {
    cell.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "")
}

/// Whether a row is neither empty nor a comment. A `#` alone does not make a comment, since `#12` can be a name.
fn holds_data(row: &StringRecord) -> bool {
    let first = row.get(0).unwrap_or_default();
    let filled = row.iter().filter(|cell| !cell.is_empty()).count();
    filled > 0 && !first.starts_with("# ") && !(filled == 1 && first.starts_with('#'))
}

impl<'a> CsvTable<'a> {
    /// The header is the first row that has all of the `required` columns.
    pub fn parse(text: &'a str, required: &[&str], max_rows: usize) -> Result<Self, Invalid> {
        if let Some(line) = text.lines().position(|line| line.len() > MAX_LINE_BYTES) {
            return Err(invalid!("line {} is longer than {} KiB", line + 1, MAX_LINE_BYTES >> 10));
        }
        let parse_with = |delimiter| {
            let mut builder = ReaderBuilder::new();
            builder.delimiter(delimiter).has_headers(false).flexible(true).trim(Trim::All);
            let mut rows = builder.from_reader(text.as_bytes()).into_records().flatten();
            let is_header = |cells: &Vec<String>| required.iter().all(|name| cells.contains(&normalize_header(name)));
            let header = rows
                .by_ref()
                .take(MAX_TITLE_ROWS + 1)
                .map(|row| row.iter().map(normalize_header).collect())
                .find(is_header)?;
            Some(Self { text, header, rows: rows.filter(holds_data).take(max_rows + 1).collect() })
        };
        let found = [b',', b';', b'\t', b'|'].into_iter().find_map(parse_with);
        match found {
            None => Err(invalid!("there is no header row with the columns {}", required.join(", "))),
            Some(sheet) if sheet.rows.len() > max_rows => Err(invalid!("it can have at most {max_rows} rows")),
            Some(sheet) => Ok(sheet),
        }
    }

    pub fn rows(&'a self) -> impl ExactSizeIterator<Item = Row<'a>> {
        self.rows.iter().map(|record| Row { sheet: self, record })
    }
}

impl<'a> Row<'a> {
    fn position(self, column: &str) -> Option<usize> {
        self.sheet.header.iter().position(|name| name.chars().eq(column.chars().filter(|c| *c != '_')))
    }

    /// Returns the cell in `column`. It is empty if the sheet has no such column.
    pub fn text(self, column: &str) -> &'a str {
        self.position(column).and_then(|position| self.record.get(position)).unwrap_or_default()
    }

    /// Makes an error that names the cell's line and column.
    pub fn error(self, column: &str, cause: impl std::fmt::Display) -> Invalid {
        // The csv crate gives a record's position before any empty lines that precede the record.
        let skipped = |start| self.sheet.text.bytes().skip(start).take_while(|byte| *byte == b'\n').count() as u64;
        let line = self.record.position().map_or(0, |position| position.line() + skipped(position.byte() as usize));
        invalid!("line {line}, column {}: {cause}", self.position(column).map_or(0, |position| position + 1))
    }

    /// Parses a whole number. `4,096` and `4.096` are refused, since each of them is a fraction in some countries.
    pub fn number<T: std::str::FromStr + PartialOrd + std::fmt::Display>(
        self,
        column: &str,
        range: RangeInclusive<T>,
    ) -> Result<T, Invalid> {
        let cell = self.text(column);
        let whole = [".0", ",0", ".00", ",00"].iter().find_map(|zeros| cell.strip_suffix(zeros)).unwrap_or(cell);
        whole.parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
            let shown = quoted(cell);
            let least = range.start();
            let most = range.end();
            self.error(
                column,
                format!("{column} is {shown}; it must be a whole number from {least} to {most}, in digits alone"),
            )
        })
    }

    /// Parses the cell with `read`, or returns `None` if the cell is empty.
    pub fn optional<T>(
        self,
        column: &str,
        read: impl FnOnce(Self, &str) -> Result<T, Invalid>,
    ) -> Result<Option<T>, Invalid> {
        if self.text(column).is_empty() {
            return Ok(None);
        }
        read(self, column).map(Some)
    }

    /// Parses a boolean, in any of the spellings that spreadsheets use. An empty cell is false.
    pub fn boolean(self, column: &str) -> Result<bool, Invalid> {
        match self.text(column).to_lowercase().as_str() {
            "true" | "yes" | "1" | "wahr" | "vrai" => Ok(true),
            "false" | "no" | "0" | "falsch" | "faux" | "" => Ok(false),
            _ => {
                Err(self.error(column, format!("{column} is {}; it must be true or false", quoted(self.text(column)))))
            }
        }
    }
}
