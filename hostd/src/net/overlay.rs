//! Tenants' traffic between hosts: a VXLAN device on each tenant's bridge, whose packets cross inside WireGuard or bare.
//!
//! The fabric is a namespace with one device, in which each host has the address 10.0.0.0 plus its number. With
//! WireGuard the tenants' devices send through it. Bare, they send from the host itself, and the fabric carries only
//! the probes. Either way a host is heard only in the networks of tenants that have a VM there.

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

/// In a tenant's namespace.
pub const DEVICE: &str = "overlay";
const FABRIC: &str = "fabric";
const FABRIC_MTU: u32 = MTU + 50;
/// The last VXLAN network identifier.
const PROBE_VNI: u32 = 0xff_ffff;
const FLOOD_MAC: &str = "00:00:00:00:00:00";
const KEY_FILE: &str = "wireguard.key";
/// Keeps the way open to a host behind NAT.
const KEEPALIVE_S: u32 = 25;
const PROBE_TIMEOUT: Duration = Duration::from_secs(12);

pub struct Fabric {
    /// Each keeper holds it, so that it outlives the daemon.
    pub namespace: Namespace,
    /// Of its table and its rules on the host.
    name: String,
    kind: Kind,
    private_key: String,
    /// What it was last made from. `None` if a former daemon may have left something.
    made_from: Option<String>,
}

fn fabric_address(host_number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(10 << 24 | host_number & 0xff_ffff)
}

/// Makes the key if there is none, and returns the private half.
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

/// The peer's address, or why no traffic can go there.
pub fn peer_address(own: &Overlay, peer: &Peer) -> Result<Ipv4Addr> {
    let theirs = peer.overlay.clone().unwrap_or_default();
    let name = |overlay: &Overlay| overlay.kind().as_str_name().to_lowercase();
    match (own.kind(), theirs.kind()) {
        (Kind::None, _) => bail!("this one has no overlay: {}", own.reason),
        (_, Kind::None) => bail!("that one has no overlay: {}", theirs.reason),
        (ours, other) => ensure!(ours == other, "this one has --overlay {} and that one {}", name(own), name(&theirs)),
    }
    // It goes into a file of settings, and one bad key would spoil that for all peers.
    let key = BASE64_STANDARD.decode(&theirs.public_key);
    ensure!(own.kind() == Kind::Vxlan || key.is_ok_and(|key| key.len() == 32), "that one's key is malformed");
    peer.address.parse().ok().context("that one knows no address of its own; give it --host-address")
}

/// A network with the peers that traffic can go to, by their numbers.
pub struct NetworkPeers<'a> {
    pub network: &'a Network,
    pub peers: BTreeMap<u32, (&'a Peer, Ipv4Addr)>,
}

impl Fabric {
    pub fn new(namespace: Namespace, host: &HostId, kind: Kind, private_key: String) -> Self {
        Self { namespace, name: derive_name(&[host.as_str(), FABRIC]), kind, private_key, made_from: None }
    }

    /// Where tenants' devices have their socket.
    fn carrier(&self) -> Option<&Namespace> {
        (self.kind == Kind::Wireguard).then_some(&self.namespace)
    }

    fn remote(&self, (peer, address): &(&Peer, Ipv4Addr)) -> Ipv4Addr {
        if self.kind == Kind::Wireguard { fabric_address(peer.number) } else { *address }
    }

    /// With no peers it leaves nothing on the host. Tenants' devices must have gone before that.
    pub async fn ensure(&mut self, networks_with_peers: &[NetworkPeers<'_>], firewall: &Firewall) -> Result<()> {
        let peers: BTreeMap<_, _> = networks_with_peers.iter().flat_map(|reachable| &reachable.peers).collect();
        let port = (!peers.is_empty()).then(|| ("INPUT", format!("-p udp -m udp --dport {OVERLAY_PORT}")));
        firewall.ensure_accept_rules(&self.name, port.as_slice()).await?;
        let Some(own) = networks_with_peers
            .first()
            .map(|reachable| fabric_address(reachable.network.own_host_number))
            .filter(|_| port.is_some())
        else {
            return self.remove(firewall).await;
        };

        let heard = networks_with_peers.iter().flat_map(|reachable| {
            reachable
                .peers
                .values()
                .flat_map(|peer| [reachable.network.number, PROBE_VNI].map(|vni| (self.remote(peer), vni)))
        });
        // The network identifier is bytes 4 to 6 after the UDP header.
        let heard = heard.collect::<BTreeSet<_>>().into_iter().map(|(address, vni)| format!("{address} . {vni}"));
        let filter = rule_for_set(heard, |pairs| {
            format!(
                "chain input {{
                    type filter hook input priority filter - 1
                    udp dport {OVERLAY_PORT} ip saddr . @th,96,24 {pairs} accept
                    udp dport {OVERLAY_PORT} drop
                }}"
            )
        });
        let mut settings = format!("[Interface]\nPrivateKey={}\nListenPort={OVERLAY_PORT}\n", self.private_key);
        for (peer, address) in peers.values() {
            let key = peer.overlay.clone().unwrap_or_default().public_key;
            let inside = fabric_address(peer.number);
            writeln!(settings, "[Peer]\nPublicKey={key}\nEndpoint={address}:{OVERLAY_PORT}\nAllowedIPs={inside}/32")?;
            writeln!(settings, "PersistentKeepalive={KEEPALIVE_S}")?;
        }
        let source = Some(format!("{own}{filter}{settings}"));
        if source == self.made_from && (self.kind == Kind::Wireguard || firewall.has_table(&self.name)) {
            return Ok(());
        }

        self.made_from = None;
        set_table(self.carrier(), &format!("inet {}", self.name), &filter).await?;
        self.ensure_device(own).await?;
        match self.kind {
            Kind::Wireguard => {
                drop(run_tool("wg", &["syncconf", FABRIC, "/dev/stdin"], Some(&self.namespace), &settings).await?)
            }
            _ => {
                let everyone = peers.values().map(|(_, address)| (FLOOD_MAC.to_owned(), *address));
                set_destinations(&self.namespace, FABRIC, everyone.collect()).await?;
            }
        }
        self.made_from = source;
        Ok(())
    }

    async fn ensure_device(&self, own: Ipv4Addr) -> Result<()> {
        let inside = Some(&self.namespace);
        let bare = format!("vxlan id {PROBE_VNI} dstport {OVERLAY_PORT}");
        let kind = if self.kind == Kind::Wireguard { "wireguard" } else { &bare };
        // The alias is set last, and tells what a former daemon made.
        let alias = format!("{}-{own}", self.kind.as_str_name());
        if alias_of(&self.namespace, FABRIC).await.as_ref() == Some(&alias) {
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
        ip(inside, &up).await.with_context(|| format!("cannot use the UDP port {OVERLAY_PORT}")).map(drop)
    }

    async fn remove(&mut self, firewall: &Firewall) -> Result<()> {
        if self.made_from.as_deref() != Some("") {
            delete_link(Some(&self.namespace), FABRIC).await?;
            if firewall.has_table(&self.name) {
                set_table(None, &format!("inet {}", self.name), "").await?;
            }
        }
        self.made_from = Some(String::new());
        Ok(())
    }

    /// Gives a tenant its device, and tells that where each guest of another host is.
    pub async fn join(&self, tenant: &Namespace, NetworkPeers { network, peers }: &NetworkPeers<'_>) -> Result<()> {
        if !is_current(tenant, self.kind, network).await {
            let alias = tenant_alias(self.kind, network);
            delete_link(Some(tenant), DEVICE).await?;
            let vxlan = format!("vxlan id {} dstport {OVERLAY_PORT} nolearning", network.number);
            ip(self.carrier(), &format!("link add {DEVICE} mtu {MTU} {} type {vxlan}", netns_argument(tenant))).await?;
            ip(Some(tenant), &format!("link set {DEVICE} master {BRIDGE} up\nlink set {DEVICE} alias {alias}")).await?;
        }
        let everyone = peers.values().map(|peer| (FLOOD_MAC.to_owned(), self.remote(peer)));
        let guests = network.guests.iter().filter_map(|guest| {
            Some((mac_of(Ipv4Addr::from_bits(guest.address)), self.remote(peers.get(&guest.host_number)?)))
        });
        set_destinations(tenant, DEVICE, everyone.chain(guests).collect()).await
    }
}

fn tenant_alias(kind: Kind, network: &Network) -> String {
    format!("{}-{}", kind.as_str_name(), network.number)
}

/// One of another kind, from before a restart, would keep the port from the fabric.
pub async fn is_current(tenant: &Namespace, kind: Kind, network: &Network) -> bool {
    alias_of(tenant, DEVICE).await == Some(tenant_alias(kind, network))
}

/// Whether packets get to that host and back. Nothing listens there, so the answer is a refusal.
pub async fn probe(fabric: &Namespace, host_number: u32) -> bool {
    const DISCARD: u16 = 9;
    let attempt = async { namespace::tcp_socket(fabric)?.connect((fabric_address(host_number), DISCARD).into()).await };
    let answer = tokio::time::timeout(PROBE_TIMEOUT, attempt).await;
    matches!(answer, Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused)
}

async fn alias_of(namespace: &Namespace, device: &str) -> Option<String> {
    let shown: Value = serde_json::from_str(&ip(Some(namespace), &format!("link show {device}")).await.ok()?).ok()?;
    shown[0]["ifalias"].as_str().map(String::from)
}

/// `wanted` are MACs, each with a host that gets its frames.
async fn set_destinations(namespace: &Namespace, device: &str, wanted: BTreeSet<(String, Ipv4Addr)>) -> Result<()> {
    let listed = run_tool("bridge", &["-json", "fdb", "show", "dev", device], Some(namespace), "").await?;
    let mut script = String::new();
    let mut present = BTreeSet::new();
    for entry in serde_json::from_str::<Vec<Value>>(&listed)? {
        let mac = entry["mac"].as_str().unwrap_or_default().to_owned();
        match entry["dst"].as_str().and_then(|address| address.parse().ok()) {
            Some(address) if wanted.contains(&(mac.clone(), address)) => drop(present.insert((mac, address))),
            Some(address) => writeln!(script, "fdb delete {mac} dev {device} dst {address} self")?,
            // The bridge has learned it, and its guest may have come to this host since.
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
