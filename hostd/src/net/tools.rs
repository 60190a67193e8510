//! The programs that change a network, run in a namespace or else in the host's own.

use std::os::fd::{AsRawFd, OwnedFd};
use std::process::Command;
use std::sync::Arc;

use anyhow::Result;
use gpucloud_common::hash::sha256;
use gpucloud_images::require_program;

use super::namespace;
use crate::command::run_command_async;

pub type Namespace = Arc<OwnedFd>;

pub fn tool_command(name: &str) -> Result<Command> {
    let package = match name {
        "nft" => "nftables",
        "wg" => "wireguard-tools",
        "iptables" => name,
        _ => "iproute2",
    };
    require_program(name, package).map(Command::new)
}

pub async fn run_tool(name: &str, arguments: &[&str], namespace: Option<&Namespace>, script: &str) -> Result<String> {
    let mut command = tool_command(name)?;
    command.args(arguments);
    if let Some(namespace) = namespace {
        namespace::run_in(&mut command, namespace.clone());
    }
    run_command_async(command, &format!("{script}\n")).await
}

pub async fn ip(namespace: Option<&Namespace>, script: &str) -> Result<String> {
    run_tool("ip", &["-json", "-batch", "-"], namespace, script).await
}

pub async fn nft(namespace: Option<&Namespace>, script: &str) -> Result<String> {
    run_tool("nft", &["-f", "-"], namespace, script).await
}

/// Replaces the table in one step. With no content, there is none afterwards.
pub async fn set_table(namespace: Option<&Namespace>, table: &str, content: &str) -> Result<()> {
    let new = if content.is_empty() { String::new() } else { format!("table {table} {{\n{content}\n}}") };
    nft(namespace, &format!("table {table}\ndelete table {table}\n{new}")).await.map(drop)
}

/// One that has gone already is no failure.
pub async fn delete_link(namespace: Option<&Namespace>, name: &str) -> Result<()> {
    match ip(namespace, &format!("link delete {name}")).await {
        Err(error) if ip(namespace, &format!("link show {name}")).await.is_ok() => Err(error),
        _ => Ok(()),
    }
}

/// How `ip` is told to put a link into `namespace`.
pub fn netns_argument(namespace: &Namespace) -> String {
    format!("netns /proc/{}/fd/{}", std::process::id(), namespace.as_raw_fd())
}

/// For an interface, a table or a rule on the host. It follows from `parts`, so that a later daemon can clean up.
pub fn derive_name(parts: &[&str]) -> String {
    format!("gpc{}", hex::encode(&sha256(parts.join("/").as_bytes())[..6]))
}

/// A rule that matches a set, or nothing if the set is empty.
pub fn rule_for_set(items: impl IntoIterator<Item = impl ToString>, rule: impl FnOnce(String) -> String) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { String::new() } else { rule(format!("{{ {} }}", items.join(", "))) }
}
