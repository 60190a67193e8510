//! Runs the programs that change a network. Each function takes a namespace, or `None` for the caller's own.
//!
//! The host uses `ip -batch` and `nft -f`, and no netlink crate. It needs only a handful of commands when a VM starts,
//! a batch reads as an operator would type it, and a netlink crate is a large dependency that would still leave `nft`
//! and `wg` to run.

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

/// Runs a tool with `script` on its stdin, and returns its stdout.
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

/// Replaces an nftables table atomically. If `content` is empty, the table is deleted.
pub async fn set_table(namespace: Option<&Namespace>, table: &str, content: &str) -> Result<()> {
    let new = if content.is_empty() { String::new() } else { format!("table {table} {{\n{content}\n}}") };
    nft(namespace, &format!("table {table}\ndelete table {table}\n{new}")).await.map(drop)
}

/// Deletes a link. It is no error if the link has gone already.
pub async fn delete_link(namespace: Option<&Namespace>, name: &str) -> Result<()> {
    match ip(namespace, &format!("link delete {name}")).await {
        Err(error) if ip(namespace, &format!("link show {name}")).await.is_ok() => Err(error),
        _ => Ok(()),
    }
}

/// Returns the argument that tells `ip` to put a link into `namespace`.
pub fn netns_argument(namespace: &Namespace) -> String {
    format!("netns /proc/{}/fd/{}", std::process::id(), namespace.as_raw_fd())
}

/// Names an interface, a table or a rule on the host. The name is a digest of `parts`, so that a later daemon derives
/// the same name and can clean up.
pub fn derive_name(parts: &[&str]) -> String {
    format!("gpc{}", hex::encode(&sha256(parts.join("/").as_bytes())[..6]))
}

/// Builds a rule from the nftables set of `items`. Without items there is no rule, since nftables refuses an empty set.
pub fn rule_for_set(items: impl IntoIterator<Item = impl ToString>, rule: impl FnOnce(String) -> String) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { String::new() } else { rule(format!("{{ {} }}", items.join(", "))) }
}
