//! Reads the host's own network: its routes, addresses, name server and firewall. The uplinks' rules use these to keep
//! guests away from the host and its LAN.

use std::collections::BTreeSet;
use std::fs;
use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use gpucloud_api::net::Range;
use serde::Deserialize;
use serde_json::Value;

use super::firewall::Firewall;
use super::tools::ip;

/// Private, shared, link-local, multicast and reserved addresses.
const NOT_THE_INTERNET: [&str; 6] =
    ["10.0.0.0/8", "100.64.0.0/10", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16", "224.0.0.0/3"];

#[derive(Deserialize)]
pub struct Route {
    pub dst: String,
    #[serde(default)]
    pub dev: String,
}

/// A snapshot of the host's own network.
pub struct HostNetwork {
    /// The routes to networks that the host is directly attached to.
    pub on_link: Vec<Route>,
    addresses: Vec<String>,
    pub resolver: Option<Ipv4Addr>,
    pub firewall: Firewall,
}

impl HostNetwork {
    pub async fn read() -> Result<Self> {
        let (listed, firewall) = tokio::try_join!(ip(None, "route show scope link\naddress show"), Firewall::read())?;
        let (routes, links) = listed.split_once('\n').context("ip listed no addresses")?;
        let links: Vec<Value> = serde_json::from_str(links)?;
        let addresses = links.iter().filter_map(|link| link["addr_info"].as_array()).flatten();
        let addresses =
            addresses.filter(|address| address["family"] == "inet").filter_map(|address| address["local"].as_str());
        let addresses = addresses.map(String::from).collect();
        Ok(Self { on_link: serde_json::from_str(routes)?, addresses, resolver: upstream_resolver(), firewall })
    }

    /// Lists the networks that the host reaches directly through a bridge.
    pub fn networks_on_bridge(&self, bridge: &str) -> impl Iterator<Item = Range> {
        self.on_link.iter().filter(move |route| route.dev == bridge).filter_map(|route| route.dst.parse().ok())
    }

    /// Whether an uplink's filter would let a packet through to `address`.
    pub fn allows(&self, allowed: &[Range], address: Ipv4Addr) -> bool {
        let mut blocked_ranges = self.blocked_ranges().into_iter().filter_map(|range| range.parse::<Range>().ok());
        allowed.iter().any(|range| range.contains(address)) || !blocked_ranges.any(|range| range.contains(address))
    }

    /// Lists the ranges that guests may not reach. The host's own networks are among them, since those may have public
    /// addresses.
    pub fn blocked_ranges(&self) -> BTreeSet<&str> {
        let own = self.on_link.iter().map(|route| &route.dst).chain(&self.addresses).map(String::as_str);
        own.filter(|range| *range != "default" && !range.starts_with("169.254.")).chain(NOT_THE_INTERNET).collect()
    }
}

/// Finds the host's name server. Guests cannot reach a server on loopback, so with systemd-resolved this is the server
/// behind it.
fn upstream_resolver() -> Option<Ipv4Addr> {
    let files = ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf", "/run/NetworkManager/no-stub-resolv.conf"];
    files.into_iter().filter_map(|path| fs::read_to_string(path).ok()).find_map(|text| {
        let servers = text.lines().filter_map(|line| line.strip_prefix("nameserver")?.split_whitespace().next());
        servers.filter_map(|server| server.parse::<Ipv4Addr>().ok()).find(|server| !server.is_loopback())
    })
}
