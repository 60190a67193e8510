//! One tenant's network on this host: its bridge's rules, its names, its guests' LAN rules and its uplink.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::Result;
use gpucloud_api::link::Network;
use gpucloud_common::ids::VmId;

use super::bridge::{self, Guest};
use super::dns::Names;
use super::host_network::HostNetwork;
use super::lan;
use super::tools::{Namespace, set_table};
use super::uplink::{Policy, Uplink};

pub struct TenantNetwork {
    pub namespace: Namespace,
    pub guests: BTreeMap<VmId, Guest>,
    pub uplink: Uplink,
    /// The file from which the tenant's keepers answer DNS queries.
    pub names_file: PathBuf,
    /// The network for which the overlay device was last set up. An empty network means that there is no device, and
    /// `None` that the device's state is unknown.
    pub joined: Option<Network>,
    /// The bridge's rules as they were last written. Writing the same rules again would reset the guests' rate limits.
    bridge_rules: String,
    names: Option<Names>,
}

impl TenantNetwork {
    pub fn new(namespace: Namespace, uplink: Uplink, names_file: PathBuf) -> Self {
        Self {
            namespace,
            guests: BTreeMap::new(),
            uplink,
            names_file,
            joined: None,
            bridge_rules: String::new(),
            names: None,
        }
    }

    /// Makes everything but the overlay match `network`.
    pub async fn ensure(&mut self, network: &Network, egress: bool, host_network: &mut HostNetwork) -> Result<()> {
        let ordered = |guest: &Guest| network.guests.iter().find(|ordered| ordered.address == guest.address.to_bits());
        let limited = self.guests.values().map(|guest| (guest, ordered(guest).map_or(0, |order| order.mbit_per_s)));
        let bridge_rules = bridge::rules(limited)?;
        if bridge_rules != self.bridge_rules {
            set_table(Some(&self.namespace), "bridge guests", &bridge_rules).await?;
            self.bridge_rules = bridge_rules;
        }

        let addresses = network.guests.iter().map(|guest| (guest.name.clone(), Ipv4Addr::from_bits(guest.address)));
        let upstream = if egress { host_network.resolver } else { None };
        let names = Names { addresses: addresses.collect(), upstream };
        if self.names.as_ref() != Some(&names) {
            names.save(&self.names_file)?;
            self.names = Some(names);
        }

        for tap in self.guests.values().flat_map(|guest| &guest.lan) {
            lan::ensure_accept_rules(tap, &host_network.firewall).await?;
        }
        let mut ports = Vec::new();
        for guest in self.guests.values() {
            for port in ordered(guest).into_iter().flat_map(|ordered| &ordered.ports) {
                ports.push((guest.address, port.normalize()?));
            }
        }
        let allowed = network.allowed_ranges.iter().map(|range| range.parse()).collect::<Result<_, _>>()?;
        if egress || !ports.is_empty() {
            self.uplink.ensure(&self.namespace, &Policy { egress, allowed, ports }, host_network).await
        } else {
            self.uplink.remove(&host_network.firewall).await
        }
    }
}
