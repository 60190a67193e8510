//! Reads CSV files as spreadsheets save them: with any usual separator, with title rows and empty rows, and with
//! headers in any case and order.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use csv::{ReaderBuilder, StringRecord, Trim};
use gpucloud_common::text::{bounded, quoted};
use gpucloud_common::{Invalid, invalid};

const MAX_LINE_BYTES: usize = 64 << 10;
const MAX_TITLE_ROWS: usize = 1000;

pub struct CsvTable<'a> {
    text: &'a str,
    delimiter: u8,
    /// The header row as it was written.
    titles: StringRecord,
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

/// A column that a file may have.
pub struct OptionalColumn {
    pub name: &'static str,
    /// An unknown column with this in its name is probably meant to be this column.
    pub keyword: &'static str,
}

fn records(text: &str, delimiter: u8) -> impl Iterator<Item = StringRecord> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).trim(Trim::All);
    builder.from_reader(text.as_bytes()).into_records().flatten()
}

/// Returns the delimiter and the index of the first row that has all of the `required` columns.
fn find_header(text: &str, required: &[&str]) -> Result<(u8, usize), Invalid> {
    let mut fewest_missing = required.to_vec();
    for delimiter in [b',', b';', b'\t', b'|'] {
        for (index, row) in records(text, delimiter).take(MAX_TITLE_ROWS + 1).enumerate() {
            let cells: Vec<_> = row.iter().map(normalize_header).collect();
            let mut missing = required.to_vec();
            missing.retain(|name| !cells.contains(&normalize_header(name)));
            if missing.is_empty() {
                return Ok((delimiter, index));
            }
            if missing.len() < fewest_missing.len() {
                fewest_missing = missing;
            }
        }
    }
    Err(match &fewest_missing[..] {
        missing if missing == required => invalid!("there is no header row with the columns {}", required.join(", ")),
        [column] => invalid!("the header row lacks the column {column}"),
        missing => invalid!("the header row lacks the columns {}", missing.join(", ")),
    })
}

impl<'a> CsvTable<'a> {
    /// The header is the first row that has all of the `required` columns.
    pub fn parse(text: &'a str, required: &[&str], max_rows: usize) -> Result<Self, Invalid> {
        if let Some(line) = text.lines().position(|line| line.len() > MAX_LINE_BYTES) {
            return Err(invalid!("line {} is longer than {} KiB", line + 1, MAX_LINE_BYTES >> 10));
        }
        let (delimiter, header_index) = find_header(text, required)?;
        let mut rows = records(text, delimiter).skip(header_index);
        let titles = rows.next().expect("the header has been found");
        let header = titles.iter().map(normalize_header).collect();
        let sheet =
            Self { text, delimiter, titles, header, rows: rows.filter(holds_data).take(max_rows + 1).collect() };
        if sheet.rows.len() > max_rows {
            return Err(invalid!("it can have at most {max_rows} rows"));
        }
        Ok(sheet)
    }

    /// Refuses cells that no column of these would read or, if they seem harmless, names their columns on stderr.
    pub fn check_columns(&self, required: &[&str], optional: &[OptionalColumn]) -> Result<(), Invalid> {
        self.check_row_lengths()?;
        let unused = self.find_unused_columns(required, optional)?;
        if !unused.is_empty() {
            eprintln!("note: these columns are not used: {}", bounded(&unused.join(", "), 500));
        }
        Ok(())
    }

    /// A separator in an unquoted cell, as in `524,288`, moves the rest of its row into the wrong columns.
    fn check_row_lengths(&self) -> Result<(), Invalid> {
        let is_too_long = |row: &Row| row.record.iter().skip(self.header.len()).any(|cell| !cell.is_empty());
        let Some(row) = self.rows().find(is_too_long) else { return Ok(()) };
        Err(invalid!(
            "line {} has more cells than the header row; put a cell that contains {:?} in quotes, or name its column",
            row.line(),
            char::from(self.delimiter)
        ))
    }

    /// Fails if leaving a column out would probably give a wrong result.
    fn find_unused_columns(&self, required: &[&str], optional: &[OptionalColumn]) -> Result<Vec<String>, Invalid> {
        let known = required.iter().copied().chain(optional.iter().map(|column| column.name));
        let known: Vec<_> = known.map(normalize_header).collect();
        let mut absent: Vec<_> = optional.iter().collect();
        absent.retain(|column| !self.header.contains(&normalize_header(column.name)));
        let filled: BTreeSet<_> =
            self.rows.iter().flat_map(|row| (0..row.len()).filter(|index| !row[*index].is_empty())).collect();
        let mut unused = Vec::new();
        for (index, name) in self.header.iter().enumerate().filter(|(index, _)| filled.contains(index)) {
            let title = quoted(&self.titles[index]);
            if known.contains(name) {
                if self.header[..index].contains(name) {
                    return Err(invalid!("it has the column {title} twice; delete one of them"));
                }
            } else if let Some(meant) = absent.iter().find(|column| name.contains(column.keyword)) {
                return Err(invalid!("the column {title} is unknown; rename it to {}, or delete it", meant.name));
            } else {
                unused.push(title);
            }
        }
        Ok(unused)
    }

    /// A file with commas between its cells comes from a country where a comma does not begin a fraction. Otherwise
    /// `4,096` could be one, and `4.096` always could.
    fn without_digit_groups(&self, number: &str) -> String {
        let is_separator =
            |character| " '’\u{202f}".contains(character) || (character == ',' && self.delimiter == b',');
        let groups: Vec<_> = number.split(is_separator).collect();
        let is_grouped = (1..=3).contains(&groups[0].len()) && groups[1..].iter().all(|group| group.len() == 3);
        if is_grouped { groups.concat() } else { number.to_owned() }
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

    fn line(self) -> u64 {
        // The csv crate gives a record's position before any empty lines that precede the record.
        let skipped = |start| self.sheet.text.bytes().skip(start).take_while(|byte| *byte == b'\n').count() as u64;
        self.record.position().map_or(0, |position| position.line() + skipped(position.byte() as usize))
    }

    /// Makes an error that names the cell's line and column.
    pub fn error(self, column: &str, cause: impl std::fmt::Display) -> Invalid {
        invalid!("line {}, column {}: {cause}", self.line(), self.position(column).map_or(0, |position| position + 1))
    }

    /// Parses a whole number.
    pub fn number<T: std::str::FromStr + PartialOrd + std::fmt::Display>(
        self,
        column: &str,
        range: RangeInclusive<T>,
    ) -> Result<T, Invalid> {
        let cell = self.text(column);
        let whole = [".0", ",0", ".00", ",00"].iter().find_map(|zeros| cell.strip_suffix(zeros)).unwrap_or(cell);
        self.sheet.without_digit_groups(whole).parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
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
