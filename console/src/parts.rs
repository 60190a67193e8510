//! The pieces that pages are made of. maud escapes all that goes into them.

use std::time::Duration;

use gpucloud_api::v1::gpu::Kind;
use gpucloud_api::{Timestamp, unix_ms};
use gpucloud_common::text::printable;
use gpucloud_common::units::format_duration;
use maud::{Markup, Render, html};

const MAX_ROWS: usize = 500;

/// `cells![a, b]`: each is text, a number or markup.
#[macro_export]
macro_rules! cells {
    ($($cell:expr),* $(,)?) => { [$(maud::html! { ($cell) }),*] };
}

/// `if_empty` says what to do next.
pub fn table<const N: usize>(
    heads: [&str; N],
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
                thead { tr { @for head in heads { @if head.is_empty() { td {} } @else { th scope="col" { (head) } } } } }
                tbody { @for row in shown { tr { @for (head, cell) in heads.iter().zip(row) { td data-head=(head) { (cell) } } } } }
            } }
            @if rows.next().is_some() { p.note { "These are the first " (MAX_ROWS) ". gcloudctl lists them all." } }
        }
    }
}

/// With what it has in backticks as code.
pub fn prose(text: &str) -> Markup {
    html! { @for (index, part) in printable(text).split('`').enumerate() { @if index % 2 == 1 { code { (part) } } @else { (part) } } }
}

pub fn plural(count: u32, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// For an empty table.
pub fn advice(text: &str, to_run: &str) -> Markup {
    html! { p { (prose(text)) } (command(to_run)) }
}

pub fn command(text: &str) -> Markup {
    html! { div.command { code { (text) } button type="button" data-copy aria-label={ "Copy " (text) } { "Copy" } } }
}

/// Those without a value are left out.
pub fn facts<const N: usize>(names: [&str; N], values: [Markup; N]) -> Markup {
    html! { dl.facts { @for (name, value) in names.iter().zip(values).filter(|(_, it)| !it.0.is_empty()) { div { dt { (name) } dd { (value) } } } } }
}

pub fn figure(name: &str, value: impl Render, note: impl Render) -> Markup {
    html! { div.figure { span { (name) } b { (value) } small { (note) } } }
}

/// For any of the API's states.
pub fn badge(state: &str) -> Markup {
    let tone = match state {
        "RUNNING" | "READY" | "SUCCEEDED" | "FREE" | "ATTACHED" | "AVAILABLE" | "LEADER" | "OPEN" => "good",
        "FAILED" | "UNKNOWN" | "UNREACHABLE" | "QUARANTINED" | "UNAUTHORIZED" | "INCOMPATIBLE" | "PROBLEM" => "bad",
        "STOPPED" | "CANCELLED" | "ASSIGNED" | "FOLLOWER" | "CLOSED" | "RECLAIMED" => "plain",
        _ => "busy",
    };
    html! { span class={ "badge " (tone) } { (state.to_lowercase().replace('_', " ")) } }
}

pub fn state(state: &str, reason: &str) -> Markup {
    html! { (badge(state)) (aside(reason)) }
}

pub fn aside(text: &str) -> Markup {
    html! { @if !text.is_empty() { small { (prose(text)) } } }
}

pub fn tag(applies: bool, text: &str) -> Markup {
    html! { @if applies { " " span.tag { (text) } } }
}

/// Marks a GPU that is not real.
pub fn kind(kind: Kind) -> Markup {
    tag(matches!(kind, Kind::Emulated | Kind::Simulated), &kind.as_str_name().to_lowercase())
}

/// Without a limit there is no bar.
pub fn gauge(used: u32, limit: Option<u32>, show: fn(u32) -> String) -> Markup {
    html! {
        @if let Some(limit) = limit {
            span.gauge { meter max=(limit.max(1)) high=(f64::from(limit) * 0.9) optimum="0" value=(used) {} (show(used)) " of " (show(limit)) }
        } @else { (show(used)) }
    }
}

pub fn count(number: u32) -> String {
    number.to_string()
}

pub fn duration(seconds: u32) -> String {
    format_duration(Duration::from_secs(seconds.into()))
}

fn seconds_until(time: Timestamp) -> i64 {
    (unix_ms(time) - jiff::Timestamp::now().as_millisecond()) / 1000
}

pub fn moment(time: Option<Timestamp>) -> String {
    let time = time.and_then(|time| jiff::Timestamp::from_second(time.seconds).ok());
    time.map(|time| time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()).unwrap_or_default()
}

/// To the minute, so that a page seldom changes for it.
pub fn relative(time: Option<Timestamp>) -> Markup {
    let Some(seconds) = time.map(seconds_until) else { return html! {} };
    let span = format_duration(Duration::from_secs(seconds.unsigned_abs() / 60 * 60));
    html! {
        time title=(moment(time)) {
            @match seconds { 60.. => { "in " (span) }, 1..60 => "within a minute", -59..=0 => "just now", _ => { (span) " ago" } }
        }
    }
}

/// The script counts it down between refreshes, so the visitor's own clock does not matter.
pub fn countdown(time: Timestamp) -> Markup {
    let left = seconds_until(time).max(0);
    html! { b.countdown data-left=(left) { (left / 60) ":" (format!("{:02}", left % 60)) } }
}

/// From one of the API's messages.
pub fn sentence(message: &str) -> Markup {
    let mut chars = message.trim_end_matches('.').chars();
    prose(&chars.next().map(|first| format!("{}{}.", first.to_uppercase(), chars.as_str())).unwrap_or_default())
}

pub fn input(label: &str, name: &str, example: &str, is_required: bool) -> Markup {
    html! { label { (label) input name=(name) placeholder=(example) required[is_required] autocomplete="off" spellcheck="false"; } }
}

/// As one word for a shell.
pub fn word(text: &str) -> String {
    match text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:/=@,".contains(&byte)) && !text.is_empty() {
        true => text.to_owned(),
        false => format!("'{}'", printable(text).replace('\'', r"'\''")),
    }
}
