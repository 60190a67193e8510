//! Joins a trusted tenant's guest to a bridge of the host. The guest's second tap is on a small bridge of its own, and
//! a veth pair leads from there to the host's bridge.

use anyhow::{Context, Result};
use gpucloud_api::net::check_interface_name;

use super::Tap;
use super::firewall::Firewall;
use super::tools::{Namespace, delete_link, derive_name, ip, netns_argument};

/// Lists the host's bridges. It asks `ip`, because /sys may show the bridges of another namespace.
pub async fn bridges() -> Result<Vec<String>> {
    let links: Vec<serde_json::Value> = serde_json::from_str(&ip(None, "link show type bridge").await?)?;
    let names = links.iter().filter_map(|link| link["ifname"].as_str());
    Ok(names.filter(|name| check_interface_name(name).is_ok()).map(String::from).collect())
}

pub async fn join(tenant: &Namespace, tap: &Tap, host_bridge: &str) -> Result<()> {
    check_interface_name(host_bridge)?;
    let name = derive_name(&[&tap.name]);
    let guest_bridge = &tap.bridge;
    // A bridge takes the lowest MAC of its ports. This MAC is high, so that the MAC of the host's bridge does not
    // change.
    let mac = tap.mac.replacen("06", "fe", 1);
    let pair = format!(
        "link add {name} address {mac} up master {host_bridge} type veth peer name {name} {}",
        netns_argument(tenant)
    );
    ip(None, &pair).await.with_context(|| format!("cannot join the bridge {host_bridge}"))?;
    ip(Some(tenant), &format!("link add {guest_bridge} up type bridge\nlink set {name} up master {guest_bridge}"))
        .await
        .map(drop)
}

/// Lets the guest's packets through the host's iptables. Docker makes iptables see bridged packets too.
pub async fn ensure_accept_rules(tap: &Tap, firewall: &Firewall) -> Result<()> {
    let name = derive_name(&[&tap.name]);
    let rule = |direction| ("FORWARD", format!("-m physdev --physdev-{direction} {name} --physdev-is-bridged"));
    firewall.ensure_accept_rules(&name, &["in", "out"].map(rule)).await
}

pub async fn leave(tenant: Option<&Namespace>, tap: &Tap, firewall: &Firewall) -> Result<()> {
    let name = derive_name(&[&tap.name]);
    delete_link(None, &name).await?;
    if tenant.is_some() {
        delete_link(tenant, &tap.name).await?;
        delete_link(tenant, &tap.bridge).await?;
    }
    firewall.ensure_accept_rules(&name, &[]).await
}
