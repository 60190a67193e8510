//! A tenant's bridge on one host, and the rules that keep each guest to its own addresses and its bandwidth.

use std::fmt::Write;
use std::net::Ipv4Addr;

use anyhow::Result;
use gpucloud_common::guest::{GATEWAY, MTU, PREFIX_LENGTH, RESOLVER};
use gpucloud_common::ids::VmId;

use super::Tap;
use super::overlay::DEVICE as OVERLAY;
use super::tools::{Namespace, ip};

pub const BRIDGE: &str = "tenant";
/// The prefix of the bridge that joins a guest's second interface to a bridge of the host. Each such VM has its own.
const LAN_PREFIX: &str = "br";
/// A tap passes packets of up to 64 KiB, and a packet that is larger than the burst could never pass the rate limit.
const BURST_BYTES: u32 = 128 << 10;

pub async fn create(namespace: &Namespace) -> Result<()> {
    // The bridge gets a fixed MAC. It would otherwise take the MAC of one of its taps, and guests would keep using that
    // MAC after the tap had gone.
    let script = format!(
        "link add {BRIDGE} address 02:67:00:00:00:01 mtu {MTU} up type bridge
         address add {GATEWAY}/{PREFIX_LENGTH} dev {BRIDGE}
         address add {RESOLVER}/{PREFIX_LENGTH} dev {BRIDGE}"
    );
    ip(Some(namespace), &script).await.map(drop)
}

pub fn mac_of(address: Ipv4Addr) -> String {
    let [a, b, c, d] = address.octets();
    format!("02:67:{a:02x}:{b:02x}:{c:02x}:{d:02x}")
}

/// A running VM's interfaces.
pub struct Guest {
    pub address: Ipv4Addr,
    pub private: Tap,
    pub lan: Option<Tap>,
}

impl Guest {
    /// Derives the interfaces from the VM's id. The taps' names are then also unique on the host, where libvirt creates
    /// them.
    pub fn new(vm: &VmId, address: Ipv4Addr, has_lan: bool) -> Self {
        let digits = &vm.as_str()[vm.as_str().len() - 12..];
        let octets: Vec<_> = (2..12).step_by(2).map(|start| &digits[start..start + 2]).collect();
        let lan = Tap {
            name: format!("lan{digits}"),
            mac: format!("06:{}", octets.join(":")),
            bridge: format!("{LAN_PREFIX}{digits}"),
        };
        let private = Tap { name: format!("tap{digits}"), mac: mac_of(address), bridge: BRIDGE.to_owned() };
        Self { address, private, lan: has_lan.then_some(lan) }
    }
}

/// Builds the content of the bridge's nftables table. Each guest comes with its limit in Mbit/s, or 0 for no limit.
pub fn rules<'a>(guests: impl Iterator<Item = (&'a Guest, u32)>) -> Result<String> {
    let mut chains = String::new();
    let mut incoming = String::new();
    let mut outgoing = String::new();
    for (Guest { address, private: Tap { name, mac, .. }, lan }, mbit_per_s) in guests {
        let limit = match u64::from(mbit_per_s) * 125_000 {
            0 => String::new(),
            bytes => format!("limit rate over {bytes} bytes/second burst {BURST_BYTES} bytes drop"),
        };
        writeln!(
            chains,
            "chain from-{name} {{
                {limit}
                iifname \"{name}\" ether saddr {mac} ether type ip ip saddr {address} accept
                iifname \"{name}\" ether saddr {mac} ether type arp arp saddr ether {mac} arp saddr ip {address} accept
                {}
                drop
            }}
            chain to-{name} {{
                {limit}
            }}",
            // Only the MAC is checked on a LAN, because the LAN gives out the IP addresses there.
            lan.as_ref()
                .map(|lan| format!("iifname \"{}\" ether saddr {} accept", lan.name, lan.mac))
                .unwrap_or_default()
        )?;
        for tap in [name].into_iter().chain(lan.as_ref().map(|lan| &lan.name)) {
            writeln!(incoming, "iifname \"{tap}\" goto from-{name}")?;
            writeln!(outgoing, "oifname \"{tap}\" goto to-{name}")?;
        }
    }
    // Every host has a gateway with the same addresses, so each gateway must serve only the guests of its own host.
    Ok(format!(
        "{chains}
        chain prerouting {{
            type filter hook prerouting priority -300; policy drop
            {incoming}
            iifname \"{OVERLAY}\" accept
            iifname \"gpc*\" accept
        }}
        chain postrouting {{
            type filter hook postrouting priority 0
            {outgoing}
        }}
        chain input {{
            type filter hook input priority 0; policy drop
            iifname \"tap*\" accept
        }}
        chain output {{
            type filter hook output priority 0; policy drop
            oifname \"tap*\" accept
        }}"
    ))
}
