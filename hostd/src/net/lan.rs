//! Joins a trusted tenant's guest to a bridge of the host, by a veth pair from a bridge of the guest's own.

use anyhow::{Context, Result};
use gpucloud_api::net::check_interface_name;

use super::Tap;
use super::firewall::Firewall;
use super::tools::{Namespace, delete_link, derive_name, ip, netns_argument};

/// The host's. /sys may show another namespace's, so `ip` is asked.
pub async fn bridges() -> Result<Vec<String>> {
    let links: Vec<serde_json::Value> = serde_json::from_str(&ip(None, "link show type bridge").await?)?;
    let names = links.iter().filter_map(|link| link["ifname"].as_str());
    Ok(names.filter(|name| check_interface_name(name).is_ok()).map(String::from).collect())
}

pub async fn join(tenant: &Namespace, tap: &Tap, host_bridge: &str) -> Result<()> {
    check_interface_name(host_bridge)?;
    let name = derive_name(&[&tap.name]);
    let own = &tap.bridge;
    // A bridge takes the lowest MAC of its ports, and the host's must not change.
    let mac = tap.mac.replacen("06", "fe", 1);
    let pair = format!(
        "link add {name} address {mac} up master {host_bridge} type veth peer name {name} {}",
        netns_argument(tenant)
    );
    ip(None, &pair).await.with_context(|| format!("cannot join the bridge {host_bridge}"))?;
    ip(Some(tenant), &format!("link add {own} up type bridge\nlink set {name} up master {own}")).await.map(drop)
}

/// Docker makes iptables see bridged packets too.
pub async fn ensure_accept_rules(tap: &Tap, firewall: &Firewall) -> Result<()> {
    let name = derive_name(&[&tap.name]);
    let rule = |way| ("FORWARD", format!("-m physdev --physdev-{way} {name} --physdev-is-bridged"));
    firewall.ensure_accept_rules(&name, &["in", "out"].map(rule)).await
}

pub async fn leave(tenant: Option<&Namespace>, tap: &Tap, firewall: &Firewall) -> Result<()> {
    let name = derive_name(&[&tap.name]);
    delete_link(None, &name).await?;
    for link in [&tap.name, &tap.bridge].into_iter().filter(|_| tenant.is_some()) {
        delete_link(tenant, link).await?;
    }
    firewall.ensure_accept_rules(&name, &[]).await
}
