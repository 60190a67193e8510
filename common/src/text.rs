//! Reads text files in the encodings that editors save, and makes untrusted text safe to print.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::{Invalid, invalid};

const MAX_FILE_BYTES: u64 = 16 << 20;

/// Reads a file that a person may have edited. See [`decode`].
pub fn read_file(path: &Path) -> Result<String, Invalid> {
    Ok(decode(&read_bytes(path)?))
}

fn read_bytes(path: &Path) -> Result<Vec<u8>, Invalid> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| invalid!("cannot read {}: {error}", path.display()))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(invalid!("{} is larger than the limit of 16 MiB; is it the right file?", path.display()));
    }
    Ok(bytes)
}

/// Like [`read_file`], but reads stdin if the path is `-`.
pub fn read_file_or_stdin(path: &Path) -> Result<String, Invalid> {
    Ok(decode(&read_bytes_or_stdin(path)?))
}

/// Like [`read_file_or_stdin`], for a file that may not be text.
pub fn read_bytes_or_stdin(path: &Path) -> Result<Vec<u8>, Invalid> {
    read_bytes(if path == Path::new("-") { Path::new("/dev/stdin") } else { path })
}

pub fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T, Invalid> {
    let text = read_file(path)?;
    // The parser's own rendering quotes the line, which may hold a token.
    toml::from_str(&text).map_err(|error| {
        let line = error.span().map_or(1, |span| 1 + text.bytes().take(span.start).filter(|b| *b == b'\n').count());
        invalid!("{}, line {line}: {}", path.display(), error.message().trim())
    })
}

/// Decodes UTF-8, or UTF-16 with a byte order mark, into text with plain spaces, `\n` line ends and no mark.
pub fn decode(bytes: &[u8]) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    text.replace(['\u{feff}', '\u{200b}'], "").replace('\u{a0}', " ").replace("\r\n", "\n").replace('\r', "\n")
}

/// Quotes input for an error message, escaped and cut short.
pub fn quoted(text: &str) -> String {
    const MAX_CHARS: usize = 70;
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// Drops escape sequences and control characters other than newline and tab, so that a guest's text cannot drive a
/// terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        if c == '\x1b' {
            match chars.next() {
                Some('[') => _ = chars.find(|c| !(' '..='?').contains(c)),
                // This kind of sequence sets a window's title, for example. A control character ends it.
                Some(']') => while chars.next_if(|c| !c.is_control()).is_some() {},
                _ => {}
            }
        } else if !c.is_control() || c == '\n' || c == '\t' {
            shown.push(c);
        }
    }
    shown
}

/// Returns the first `max_chars` characters of the [`printable`] text.
pub fn bounded(text: &str, max_chars: usize) -> String {
    printable(text).chars().take(max_chars).collect()
}

/// Returns a line such as "train is QUEUED: no room".
pub fn describe(name: &str, state: &str, reason: &str) -> String {
    format!("{name} is {state}{}{}", if reason.is_empty() { "" } else { ": " }, printable(reason))
}

/// Returns a key by which `sweep-2` sorts before `sweep-10`.
pub fn natural_sort_key(name: &str) -> Vec<u8> {
    let mut key = Vec::new();
    for part in name.as_bytes().chunk_by(|left, right| left.is_ascii_digit() == right.is_ascii_digit()) {
        if part[0].is_ascii_digit() {
            key.extend([b'0', part.len().try_into().unwrap_or(u8::MAX)]);
        }
        key.extend(part);
    }
    key
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decodes_what_windows_editors_save() {
        assert_eq!(decode(b"\xef\xbb\xbfa\r\nb\r"), "a\nb\n");
        assert_eq!(decode(b"\xff\xfea\0\r\0\n\0"), "a\n");
        assert_eq!(decode(b"\xfe\xff\0a"), "a");
    }

    #[test]
    fn printable_text_cannot_drive_a_terminal() {
        assert_eq!(printable("\x1b[1;31mred\x1b[0m\r\n\x1b]0;title\x07\u{9b}"), "red\n");
    }
}
