//! The widgets that pages are built from: tables, badges, gauges and form fields. maud escapes every value in them.

use std::time::Duration;

use gpucloud_api::v1::gpu::Kind;
use gpucloud_api::{Timestamp, unix_ms};
use gpucloud_common::text::printable;
use gpucloud_common::units::format_duration;
use maud::{Markup, Render, html};

const MAX_ROWS: usize = 500;

/// Makes a table row. Each cell can be text, a number or markup.
#[macro_export]
macro_rules! cells {
    ($($cell:expr),* $(,)?) => { [$(maud::html! { ($cell) }),*] };
}

/// Renders a table of at most [`MAX_ROWS`] rows. Without rows it shows `if_empty`, which should say what to do next.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [Markup; N]>,
    if_empty: impl Render,
) -> Markup {
    let mut rows = rows.into_iter();
    let shown = Vec::from_iter(rows.by_ref().take(MAX_ROWS));
    html! {
        @if shown.is_empty() {
            div.empty { (if_empty) }
        } @else {
            div.table { table {
                thead { tr {
                    @for heading in headings { @if heading.is_empty() { td {} } @else { th scope="col" { (heading) } } }
                } }
                tbody {
                    @for row in shown {
                        tr { @for (heading, cell) in headings.iter().zip(row) { td data-head=(heading) { (cell) } } }
                    }
                }
            } }
            @if rows.next().is_some() {
                p.note { "These are the first " (MAX_ROWS) " rows. gcloudctl lists them all." }
            }
        }
    }
}

/// Renders text, with the parts between backticks as code.
pub fn prose(text: &str) -> Markup {
    html! {
        @for (index, part) in printable(text).split('`').enumerate() {
            @if index % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}

pub fn plural(count: u32, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Renders a sentence and a command to run, for an empty table.
pub fn advice(text: &str, to_run: &str) -> Markup {
    html! { p { (prose(text)) } (copyable_command(to_run)) }
}

/// Renders a command with a button that copies it.
pub fn copyable_command(text: &str) -> Markup {
    html! { div.command { code { (text) } button type="button" data-copy aria-label={ "Copy " (text) } { "Copy" } } }
}

/// Renders a list of labels and values, and leaves out empty values.
pub fn facts<const N: usize>(names: [&str; N], values: [Markup; N]) -> Markup {
    html! {
        dl.facts {
            @for (name, value) in names.iter().zip(values) {
                @if !value.0.is_empty() { div { dt { (name) } dd { (value) } } }
            }
        }
    }
}

/// Renders a headline number, with a label above it and a note below.
pub fn figure(name: &str, value: impl Render, note: impl Render) -> Markup {
    html! { div.figure { span { (name) } b { (value) } small { (note) } } }
}

/// Renders any of the API's states as a coloured badge.
pub fn badge(state: &str) -> Markup {
    let tone = match state {
        "RUNNING" | "READY" | "SUCCEEDED" | "FREE" | "ATTACHED" | "AVAILABLE" | "LEADER" | "OPEN" => "good",
        "FAILED" | "UNKNOWN" | "UNREACHABLE" | "QUARANTINED" | "UNAUTHORIZED" | "INCOMPATIBLE" | "PROBLEM" => "bad",
        "STOPPED" | "SUSPENDED" | "CANCELLED" | "ASSIGNED" | "FOLLOWER" | "CLOSED" | "RECLAIMED" => "plain",
        _ => "busy",
    };
    html! { span class={ "badge " (tone) } { (state.to_lowercase().replace('_', " ")) } }
}

pub fn state_badge(state: &str, reason: &str) -> Markup {
    html! { (badge(state)) (small_note(reason)) }
}

pub fn small_note(text: &str) -> Markup {
    html! { @if !text.is_empty() { small { (prose(text)) } } }
}

pub fn tag(applies: bool, text: &str) -> Markup {
    html! { @if applies { " " span.tag { (text) } } }
}

/// Renders a tag for a GPU that is emulated or simulated.
pub fn gpu_kind_tag(kind: Kind) -> Markup {
    tag(matches!(kind, Kind::Emulated | Kind::Simulated), &kind.as_str_name().to_lowercase())
}

/// Renders "USED of LIMIT" with a bar. Without a limit, only the use is shown.
pub fn gauge(used: u32, limit: Option<u32>, show: fn(u32) -> String) -> Markup {
    html! {
        @if let Some(limit) = limit {
            span.gauge {
                meter max=(limit.max(1)) high=(f64::from(limit) * 0.9) optimum="0" value=(used) {}
                (show(used)) " of " (show(limit))
            }
        } @else { (show(used)) }
    }
}

pub fn format_count(number: u32) -> String {
    number.to_string()
}

pub fn format_duration_s(seconds: u32) -> String {
    format_duration(Duration::from_secs(seconds.into()))
}

fn seconds_until(time: Timestamp) -> i64 {
    (unix_ms(time) - jiff::Timestamp::now().as_millisecond()) / 1000
}

pub fn format_time(time: Option<Timestamp>) -> String {
    let time = time.and_then(|time| jiff::Timestamp::from_second(time.seconds).ok());
    time.map(|time| time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()).unwrap_or_default()
}

/// Renders a time as "in 5m" or "2h ago". It is rounded to minutes, so that a refresh seldom finds the page changed.
pub fn relative_time(time: Option<Timestamp>) -> Markup {
    let Some(seconds) = time.map(seconds_until) else { return html! {} };
    let span = format_duration(Duration::from_secs(seconds.unsigned_abs() / 60 * 60));
    html! {
        time title=(format_time(time)) {
            @match seconds {
                60.. => { "in " (span) },
                1..60 => "within a minute",
                -59..=0 => "just now",
                _ => { (span) " ago" },
            }
        }
    }
}

/// Renders the time that is left. The script counts it down between refreshes, so the browser's clock does not matter.
pub fn countdown(time: Timestamp) -> Markup {
    let left = seconds_until(time).max(0);
    html! { b.countdown data-left=(left) { (left / 60) ":" (format!("{:02}", left % 60)) } }
}

/// Renders one of the API's messages as a sentence, with a capital letter and a full stop.
pub fn sentence(message: &str) -> Markup {
    let mut chars = message.trim_end_matches('.').chars();
    prose(&chars.next().map(|first| format!("{}{}.", first.to_uppercase(), chars.as_str())).unwrap_or_default())
}

pub fn text_input(label: &str, name: &str, example: &str, is_required: bool) -> Markup {
    html! {
        label {
            (label)
            input name=(name) placeholder=(example) required[is_required] autocomplete="off" spellcheck="false";
        }
    }
}

/// Quotes a text as one word for a shell.
pub fn shell_quote(text: &str) -> String {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:/=@,".contains(&byte));
    if is_plain && !text.is_empty() { text.to_owned() } else { format!("'{}'", printable(text).replace('\'', r"'\''")) }
}
