//! One tenant's network on this host.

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
    /// Its keepers answer from this file.
    pub names_file: PathBuf,
    /// What its overlay device was last made from. It has none with a network that is empty.
    pub joined: Option<Network>,
    /// Writing the same rules again would reset the guests' limits.
    guard: String,
    names: Option<Names>,
}

impl TenantNetwork {
    pub fn new(namespace: Namespace, uplink: Uplink, names_file: PathBuf) -> Self {
        Self { namespace, guests: BTreeMap::new(), uplink, names_file, joined: None, guard: String::new(), names: None }
    }

    /// All but the overlay.
    pub async fn ensure(&mut self, network: &Network, egress: bool, host_network: &mut HostNetwork) -> Result<()> {
        let ordered = |guest: &Guest| network.guests.iter().find(|ordered| ordered.address == guest.address.to_bits());
        let limited = self.guests.values().map(|guest| (guest, ordered(guest).map_or(0, |it| it.mbit_per_s)));
        let guard = bridge::rules(limited)?;
        if guard != self.guard {
            set_table(Some(&self.namespace), "bridge guests", &guard).await?;
            self.guard = guard;
        }

        let addresses = network.guests.iter().map(|guest| (guest.name.clone(), Ipv4Addr::from_bits(guest.address)));
        let names = Names { addresses: addresses.collect(), upstream: host_network.resolver.filter(|_| egress) };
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
                ports.push((guest.address, port.normal()?));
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
