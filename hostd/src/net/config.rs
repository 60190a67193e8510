//! The operator's settings for guests' networks, checked against what this machine can do.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use gpucloud_api::link::Overlay;
use gpucloud_api::link::overlay::Kind;

use super::namespace;
use super::tools::tool_command;
use crate::Platform;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NetMode {
    Routed,
    User,
}

impl NetMode {
    /// Checks the operator's choice. If `wanted` is `None`, chooses routed mode where that can work.
    pub(crate) fn resolve(wanted: Option<Self>) -> Result<Self> {
        if wanted == Some(Self::User) {
            return Ok(Self::User);
        }
        match check_routed_mode() {
            Ok(()) => Ok(Self::Routed),
            Err(error) if wanted.is_some() => Err(error.context("--net routed cannot work here; --net user can")),
            Err(error) => {
                tracing::warn!("using --net user, which suits one trusted user, and not --net routed: {error}");
                Ok(Self::User)
            }
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Routed => "routed",
            Self::User => "user",
        }
    }
}

#[derive(Default)]
pub struct NetConfig {
    /// Guests may reach the internet.
    pub(super) egress: bool,
    /// The overlay, still without its key. It is `None` unless the network is routed.
    pub(super) overlay: Option<Overlay>,
    /// The host's address for other hosts, if the operator gave one.
    pub(super) address: Option<Ipv4Addr>,
}

impl NetConfig {
    /// Checks the settings, and changes nothing. If `overlay` is `None`, chooses WireGuard or no overlay, and never an
    /// overlay that is unencrypted.
    pub fn probe(platform: &Platform, overlay: Option<Kind>, address: Option<Ipv4Addr>, egress: bool) -> Result<Self> {
        let (kind, reason) = match overlay {
            Some(Kind::Wireguard | Kind::Vxlan) if platform.net != NetMode::Routed => {
                bail!("--overlay needs --net routed, and so root")
            }
            _ if platform.net != NetMode::Routed => return Ok(Self { egress, overlay: None, address }),
            Some(Kind::None) => (Kind::None, "the operator chose --overlay none".to_owned()),
            Some(kind) => (check_overlay(kind).context("--overlay")?, String::new()),
            None => check_overlay(Kind::Wireguard).map(|kind| (kind, String::new())).unwrap_or_else(|obstacle| {
                (Kind::None, format!("{obstacle}, or on a LAN that you trust give every host --overlay vxlan"))
            }),
        };
        Ok(Self { egress, overlay: Some(Overlay { kind: kind.into(), reason, ..Overlay::default() }), address })
    }

    pub(super) async fn bridges(&self) -> Vec<String> {
        if self.egress && self.overlay.is_some() { super::lan::bridges().await.unwrap_or_default() } else { Vec::new() }
    }
}

fn check_routed_mode() -> Result<()> {
    namespace::create().context("it needs root, to make network namespaces")?;
    tool_command("ip")?;
    tool_command("nft")?;
    Ok(())
}

/// Checks that the kernel has this kind of link, by creating one in a temporary namespace.
fn check_overlay(kind: Kind) -> Result<Kind> {
    let (name, options) = if kind == Kind::Vxlan { ("vxlan", "id 1 dstport 1") } else { ("wireguard", "") };
    let mut trial = tool_command("ip")?;
    trial.args(["link", "add", "trial", "type", name]).args(options.split_whitespace());
    namespace::run_in(&mut trial, Arc::new(namespace::create()?));
    ensure!(trial.output()?.status.success(), "its kernel has no {name}; boot one that has");
    if kind == Kind::Wireguard {
        tool_command("wg")?;
    }
    Ok(kind)
}
