//! Carries tenants' traffic between hosts. Each tenant's bridge has a VXLAN device, whose packets travel inside
//! WireGuard or unencrypted.
//!
//! The *fabric* is a namespace with one device, on which each host has the address 10.0.0.0 plus its number. With
//! WireGuard, the tenants' devices send through the fabric. With plain VXLAN they send from the host itself, and the
//! fabric carries only the probes. In both cases a host's packets are accepted only in the networks of tenants that
//! have a VM on that host.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::fs;
use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::*;
use gpucloud_api::link::network::Peer;
use gpucloud_api::link::overlay::Kind;
use gpucloud_api::link::{Network, Overlay};
use gpucloud_api::net::OVERLAY_PORT;
use gpucloud_common::files;
use gpucloud_common::guest::MTU;
use gpucloud_common::ids::HostId;
use serde_json::Value;

use super::bridge::{BRIDGE, mac_of};
use super::firewall::Firewall;
use super::namespace;
use super::tools::{Namespace, delete_link, derive_name, ip, netns_argument, rule_for_set, run_tool, set_table};

/// The name of the VXLAN device in a tenant's namespace.
pub const DEVICE: &str = "overlay";
const FABRIC: &str = "fabric";
const FABRIC_MTU: u32 = MTU + 50;
/// Probes use the highest VXLAN network identifier.
const PROBE_VNI: u32 = 0xff_ffff;
/// A forwarding entry for this MAC names a host that gets every broadcast.
const FLOOD_MAC: &str = "00:00:00:00:00:00";
const KEY_FILE: &str = "wireguard.key";
/// WireGuard's keep-alive holds the path open to a host behind NAT.
const KEEPALIVE_S: u32 = 25;
const PROBE_TIMEOUT: Duration = Duration::from_secs(12);

pub struct Fabric {
    /// Each keeper holds this namespace, so that it outlives the daemon.
    pub namespace: Namespace,
    /// The name of the fabric's nftables table and iptables rules.
    name: String,
    kind: Kind,
    private_key: String,
    /// The settings that were last applied. They are empty if the fabric has been removed, and `None` if its state is
    /// unknown, as after a restart of the daemon.
    applied: Option<String>,
}

fn fabric_address(host_number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(10 << 24 | host_number & 0xff_ffff)
}

/// Loads the host's WireGuard key, or creates it. Puts the public key in `overlay`, and returns the private key.
pub async fn load_key(directory: &Path, overlay: &mut Overlay) -> Result<String> {
    if overlay.kind() != Kind::Wireguard {
        return Ok(String::new());
    }
    let path = directory.join(KEY_FILE);
    let fresh = run_tool("wg", &["genkey"], None, "").await?;
    files::write_private_once(&path, || fresh)?;
    let private = fs::read_to_string(&path)?.trim().to_owned();
    let public = run_tool("wg", &["pubkey"], None, &private).await;
    overlay.public_key = public.with_context(|| format!("{} is damaged; delete it", path.display()))?.trim().to_owned();
    Ok(private)
}

/// Returns the peer's address, or an error that says why no traffic can go there.
pub fn peer_address(own: &Overlay, peer: &Peer) -> Result<Ipv4Addr> {
    let theirs = peer.overlay.clone().unwrap_or_default();
    let name = |overlay: &Overlay| overlay.kind().as_str_name().to_lowercase();
    match (own.kind(), theirs.kind()) {
        (Kind::None, _) => bail!("this host has no overlay: {}", own.reason),
        (_, Kind::None) => bail!("that host has no overlay: {}", theirs.reason),
        (ours, other) => ensure!(
            ours == other,
            "this host has --overlay {} and that host has --overlay {}; give both the same",
            name(own),
            name(&theirs)
        ),
    }
    // The key goes into WireGuard's configuration, where one bad key would spoil the settings for all peers.
    let key = BASE64_STANDARD.decode(&theirs.public_key);
    ensure!(
        own.kind() == Kind::Vxlan || key.is_ok_and(|key| key.len() == 32),
        "that host's WireGuard key is malformed"
    );
    peer.address.parse().ok().context("that host knows no address of its own; give it --host-address")
}

/// A network, with those of its peers that traffic can go to. The peers are listed by their host numbers.
pub struct NetworkPeers<'a> {
    pub network: &'a Network,
    pub peers: BTreeMap<u32, (&'a Peer, Ipv4Addr)>,
}

impl Fabric {
    pub fn new(namespace: Namespace, host: &HostId, kind: Kind, private_key: String) -> Self {
        Self { namespace, name: derive_name(&[host.as_str(), FABRIC]), kind, private_key, applied: None }
    }

    /// Returns the namespace from which the tenants' devices send. `None` is the host's own.
    fn sending_namespace(&self) -> Option<&Namespace> {
        (self.kind == Kind::Wireguard).then_some(&self.namespace)
    }

    /// Returns the address to which the tenants' devices send a peer's packets.
    fn tunnel_address(&self, (peer, address): &(&Peer, Ipv4Addr)) -> Ipv4Addr {
        if self.kind == Kind::Wireguard { fabric_address(peer.number) } else { *address }
    }

    /// Makes the fabric match the networks' peers.
    ///
    /// Without peers it removes the fabric's device and its filter, so the tenants' devices must have been deleted
    /// first.
    pub async fn ensure(&mut self, networks_with_peers: &[NetworkPeers<'_>], firewall: &Firewall) -> Result<()> {
        let peers: BTreeMap<_, _> = networks_with_peers.iter().flat_map(|reachable| &reachable.peers).collect();
        if peers.is_empty() {
            firewall.ensure_accept_rules(&self.name, &[]).await?;
            return self.remove(firewall).await;
        }
        firewall.ensure_accept_rules(&self.name, &[("INPUT", format!("-p udp -m udp --dport {OVERLAY_PORT}"))]).await?;

        let own = fabric_address(networks_with_peers[0].network.own_host_number);
        let filter = self.input_filter(networks_with_peers);
        let settings = self.wireguard_settings(peers.values().copied())?;
        let wanted = Some(format!("{own}{filter}{settings}"));
        if wanted == self.applied && (self.kind == Kind::Wireguard || firewall.has_table(&self.name)) {
            return Ok(());
        }

        self.applied = None;
        set_table(self.sending_namespace(), &format!("inet {}", self.name), &filter).await?;
        self.ensure_device(own).await?;
        if self.kind == Kind::Wireguard {
            run_tool("wg", &["syncconf", FABRIC, "/dev/stdin"], Some(&self.namespace), &settings).await?;
        } else {
            let flooding = peers.values().map(|(_, address)| (FLOOD_MAC.to_owned(), *address));
            set_forwarding_entries(&self.namespace, FABRIC, flooding.collect()).await?;
        }
        self.applied = wanted;
        Ok(())
    }

    /// Builds the rules that accept a peer's packets only for probes and for the networks that it has a VM in.
    fn input_filter(&self, networks_with_peers: &[NetworkPeers<'_>]) -> String {
        let mut accepted = BTreeSet::new();
        for NetworkPeers { network, peers } in networks_with_peers {
            for peer in peers.values() {
                accepted.insert((self.tunnel_address(peer), network.number));
                accepted.insert((self.tunnel_address(peer), PROBE_VNI));
            }
        }
        // `@th,96,24` is the VXLAN network identifier: bytes 4 to 6 after the UDP header.
        rule_for_set(accepted.into_iter().map(|(address, vni)| format!("{address} . {vni}")), |pairs| {
            format!(
                "chain input {{
                    type filter hook input priority filter - 1
                    udp dport {OVERLAY_PORT} ip saddr . @th,96,24 {pairs} accept
                    udp dport {OVERLAY_PORT} drop
                }}"
            )
        })
    }

    fn wireguard_settings<'a>(&self, peers: impl Iterator<Item = &'a (&'a Peer, Ipv4Addr)>) -> Result<String> {
        let mut settings = format!("[Interface]\nPrivateKey={}\nListenPort={OVERLAY_PORT}\n", self.private_key);
        for (peer, address) in peers {
            let key = peer.overlay.clone().unwrap_or_default().public_key;
            let inside = fabric_address(peer.number);
            writeln!(settings, "[Peer]\nPublicKey={key}\nEndpoint={address}:{OVERLAY_PORT}\nAllowedIPs={inside}/32")?;
            writeln!(settings, "PersistentKeepalive={KEEPALIVE_S}")?;
        }
        Ok(settings)
    }

    async fn ensure_device(&self, own: Ipv4Addr) -> Result<()> {
        let inside = Some(&self.namespace);
        let vxlan = format!("vxlan id {PROBE_VNI} dstport {OVERLAY_PORT}");
        let kind = if self.kind == Kind::Wireguard { "wireguard" } else { &vxlan };
        // The alias is set last, so a device with the right alias is complete, even if an earlier daemon made it.
        let alias = format!("{}-{own}", self.kind.as_str_name());
        if read_alias(&self.namespace, FABRIC).await.as_ref() == Some(&alias) {
            return Ok(());
        }
        delete_link(inside, FABRIC).await?;
        ip(None, &format!("link add {FABRIC} mtu {FABRIC_MTU} {} type {kind}", netns_argument(&self.namespace)))
            .await?;
        let key = format!("[Interface]\nPrivateKey={}\nListenPort={OVERLAY_PORT}", self.private_key);
        if self.kind == Kind::Wireguard {
            run_tool("wg", &["setconf", FABRIC, "/dev/stdin"], inside, &key).await?;
        }
        let up = format!("address add {own}/8 dev {FABRIC}\nlink set {FABRIC} up\nlink set {FABRIC} alias {alias}");
        ip(inside, &up)
            .await
            .with_context(|| format!("cannot use the UDP port {OVERLAY_PORT}, which another program may have"))
            .map(drop)
    }

    async fn remove(&mut self, firewall: &Firewall) -> Result<()> {
        if self.applied.as_deref() != Some("") {
            delete_link(Some(&self.namespace), FABRIC).await?;
            if firewall.has_table(&self.name) {
                set_table(None, &format!("inet {}", self.name), "").await?;
            }
        }
        self.applied = Some(String::new());
        Ok(())
    }

    /// Gives a tenant its VXLAN device, and tells that device which host each remote guest is on.
    pub async fn join(&self, tenant: &Namespace, NetworkPeers { network, peers }: &NetworkPeers<'_>) -> Result<()> {
        if !is_current(tenant, self.kind, network).await {
            let alias = tenant_alias(self.kind, network);
            delete_link(Some(tenant), DEVICE).await?;
            let vxlan = format!("vxlan id {} dstport {OVERLAY_PORT} nolearning", network.number);
            ip(
                self.sending_namespace(),
                &format!("link add {DEVICE} mtu {MTU} {} type {vxlan}", netns_argument(tenant)),
            )
            .await?;
            ip(Some(tenant), &format!("link set {DEVICE} master {BRIDGE} up\nlink set {DEVICE} alias {alias}")).await?;
        }
        let flooding = peers.values().map(|peer| (FLOOD_MAC.to_owned(), self.tunnel_address(peer)));
        let guests = network.guests.iter().filter_map(|guest| {
            Some((mac_of(Ipv4Addr::from_bits(guest.address)), self.tunnel_address(peers.get(&guest.host_number)?)))
        });
        set_forwarding_entries(tenant, DEVICE, flooding.chain(guests).collect()).await
    }
}

fn tenant_alias(kind: Kind, network: &Network) -> String {
    format!("{}-{}", kind.as_str_name(), network.number)
}

/// Whether the tenant's device is of this kind and for this network. A device of another kind, left from before a
/// restart, would keep the UDP port from the fabric.
pub async fn is_current(tenant: &Namespace, kind: Kind, network: &Network) -> bool {
    read_alias(tenant, DEVICE).await == Some(tenant_alias(kind, network))
}

/// Whether packets get to that host and back. Nothing listens on the probed port, so a refusal is the good answer.
pub async fn probe(fabric: &Namespace, host_number: u32) -> bool {
    const DISCARD: u16 = 9;
    let attempt = async { namespace::tcp_socket(fabric)?.connect((fabric_address(host_number), DISCARD).into()).await };
    let answer = tokio::time::timeout(PROBE_TIMEOUT, attempt).await;
    matches!(answer, Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused)
}

async fn read_alias(namespace: &Namespace, device: &str) -> Option<String> {
    let shown: Value = serde_json::from_str(&ip(Some(namespace), &format!("link show {device}")).await.ok()?).ok()?;
    shown[0]["ifalias"].as_str().map(String::from)
}

/// Makes the device's forwarding entries equal to `wanted`. Each entry is a MAC, with the host that gets its frames.
async fn set_forwarding_entries(
    namespace: &Namespace,
    device: &str,
    wanted: BTreeSet<(String, Ipv4Addr)>,
) -> Result<()> {
    let listed = run_tool("bridge", &["-json", "fdb", "show", "dev", device], Some(namespace), "").await?;
    let mut script = String::new();
    let mut present = BTreeSet::new();
    for entry in serde_json::from_str::<Vec<Value>>(&listed)? {
        let mac = entry["mac"].as_str().unwrap_or_default().to_owned();
        match entry["dst"].as_str().and_then(|address| address.parse().ok()) {
            Some(address) if wanted.contains(&(mac.clone(), address)) => {
                present.insert((mac, address));
            }
            Some(address) => writeln!(script, "fdb delete {mac} dev {device} dst {address} self")?,
            // The bridge has learned this MAC on the device, but the guest may have moved to this host since.
            None if entry["state"] != "permanent" && wanted.iter().all(|(known, _)| *known != mac) => {
                let forget = ["fdb", "delete", &mac, "dev", device, "master"];
                run_tool("bridge", &forget, Some(namespace), "").await.ok();
            }
            None => {}
        }
    }
    for (mac, address) in wanted.difference(&present) {
        writeln!(script, "fdb append {mac} dev {device} dst {address} self permanent")?;
    }
    run_tool("bridge", &["-batch", "-"], Some(namespace), &script).await.map(drop)
}
