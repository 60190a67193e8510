//! Reads the .env files of `--env-file`.
//!
//! Tools disagree on what `$` means in such a file. Here it is always an ordinary character, as it is for Docker, because
//! passwords often have one. No message repeats a line, because any line may hold a secret.

use std::path::Path;

use gpucloud_common::environment::is_variable_name;
use gpucloud_common::{invalid, text};

use crate::error::Result;

/// Returns the variables as NAME=VALUE.
pub fn read(file: &Path) -> Result<Vec<String>> {
    let variables = parse(&text::read_file_or_stdin(file)?);
    variables.map_err(|(line, cause)| invalid!("{}, line {line}: {cause}", file.display()).into())
}

/// An error has the number of its line.
fn parse(content: &str) -> std::result::Result<Vec<String>, (usize, &'static str)> {
    let mut variables = Vec::new();
    let mut lines = (1..).zip(content.lines());
    while let Some((number, line)) = lines.next() {
        let line = line.trim_start();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let line = line.strip_prefix("export ").unwrap_or(line);
        let (name, rest) = line.split_once('=').ok_or((number, "write a variable as NAME=VALUE"))?;
        let name = name.trim();
        if !is_variable_name(name) {
            return Err((number, "a name can have only letters, digits and underscores"));
        }
        let value = match rest.trim_start().chars().next() {
            Some(quote @ ('"' | '\'')) => {
                let further_lines = lines.by_ref().map(|(_, line)| line);
                parse_quoted(quote, [&rest.trim_start()[1..]].into_iter().chain(further_lines))
                    .map_err(|cause| (number, cause))?
            }
            _ => without_comment(rest).trim().to_owned(),
        };
        variables.push(format!("{name}={value}"));
    }
    Ok(variables)
}

fn without_comment(text: &str) -> &str {
    let start = [" #", "\t#"].into_iter().filter_map(|mark| text.find(mark)).min();
    &text[..start.unwrap_or(text.len())]
}

/// Reads up to the closing quote, which may be on a later line. Only double quotes have escapes.
fn parse_quoted<'a>(quote: char, lines: impl Iterator<Item = &'a str>) -> std::result::Result<String, &'static str> {
    let mut value = String::new();
    for line in lines {
        let mut characters = line.chars();
        while let Some(character) = characters.next() {
            match character {
                _ if character == quote && without_comment(characters.as_str()).trim().is_empty() => return Ok(value),
                _ if character == quote => return Err("there is more text after the closing quote"),
                '\\' if quote == '"' => match characters.next() {
                    Some('n') => value.push('\n'),
                    Some(escaped @ ('"' | '\\' | '$')) => value.push(escaped),
                    other => value.extend(['\\'].into_iter().chain(other)),
                },
                _ => value.push(character),
            }
        }
        value.push('\n');
    }
    Err("the quote is never closed")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_read_as_people_write_them() {
        let file = "# a comment\r\n\r\nexport A = b c # why\r\nB=pa$$#word=\r\nC='x \"y\" \\n'\r\nD=\"1\\n\\\"2\r\n3\" # key\r\nE=";
        assert_eq!(parse(file).unwrap(), ["A=b c", "B=pa$$#word=", "C=x \"y\" \\n", "D=1\n\"2\n3", "E="]);
        for (file, line) in [("A=1\nhunter2", 2), ("A B=1", 1), ("\nA='x\nB=1", 2), ("A='x'y", 1)] {
            assert_eq!(parse(file).unwrap_err().0, line, "{file}");
        }
    }
}
