//! Connects a tenant's namespace to the outside: a veth pair to the host, with NAT and a firewall at both ends.
//!
//! All tenants use the same private addresses, so the first NAT maps each tenant to a link-local address of its own.
//! The tenant's end repeats the filter of the host's end, since a reload of the host's firewall may flush our table
//! there.

use std::fmt::Write;
use std::fs;
use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use gpucloud_api::net::{OVERLAY_PORT, Range};
use gpucloud_api::v1::Port;
use gpucloud_common::guest::MTU;
use gpucloud_common::ids::HostId;

use super::firewall::Firewall;
use super::host_network::{HostNetwork, Route};
use super::namespace;
use super::tools::{Namespace, delete_link, derive_name, ip, rule_for_set, set_table};

/// Each veth pair gets a transit network: a /30 out of 169.254.64.0/18.
const FIRST_TRANSIT: Ipv4Addr = Ipv4Addr::new(169, 254, 64, 0);
const TRANSIT_NETWORKS: u32 = 4096;
const MAX_SEGMENT: u32 = MTU - 40;

/// What may pass through an uplink.
pub struct Policy {
    pub egress: bool,
    /// The ranges that the tenant may reach although they are otherwise blocked.
    pub allowed: Vec<Range>,
    /// The published ports, each with its guest's address.
    pub ports: Vec<(Ipv4Addr, Port)>,
}

pub struct Uplink {
    /// The name of the host's end of the pair, of the host's nftables table, and of the iptables rules.
    name: String,
    /// The rules that were last written to the host's table.
    written_host_rules: String,
    /// The rules that were last written to the tenant's table.
    written_tenant_rules: String,
}

impl Uplink {
    pub fn of(host: &HostId, tenant_id: &str) -> Self {
        Self {
            name: derive_name(&[host.as_str(), tenant_id]),
            written_host_rules: String::new(),
            written_tenant_rules: String::new(),
        }
    }

    /// Creates the uplink if it is missing, and makes its rules match the policy.
    pub async fn ensure(&mut self, tenant: &Namespace, policy: &Policy, host_network: &mut HostNetwork) -> Result<()> {
        // The host's route appears in the last step of `create_link`, so an uplink that has its route is complete.
        let own_route = host_network.on_link.iter().find(|route| route.dev == self.name);
        let existing = own_route.and_then(|route| route.dst.strip_suffix("/30")?.parse::<Ipv4Addr>().ok());
        let transit = match existing {
            Some(transit) => transit,
            None => {
                find_free_transit(host_network).context("this host has no transit address left for another tenant")?
            }
        };
        // The rules come first, so that the link never exists without them.
        self.write_rules(tenant, transit, policy, host_network).await?;
        if existing.is_none() {
            self.create_link(tenant, transit).await?;
            host_network.on_link.push(Route { dst: format!("{transit}/30"), dev: self.name.clone() });
        }
        Ok(())
    }

    async fn write_rules(
        &mut self,
        tenant: &Namespace,
        transit: Ipv4Addr,
        policy: &Policy,
        host_network: &HostNetwork,
    ) -> Result<()> {
        let name = &self.name;
        let host_rules = self.host_rules(tenant_end(transit), policy, host_network)?;
        let tenant_rules = tenant_rules(policy, host_network)?;
        if host_rules != self.written_host_rules || !host_network.firewall.has_table(name) {
            set_table(None, &format!("inet {name}"), &host_rules).await?;
        }
        if tenant_rules != self.written_tenant_rules {
            set_table(Some(tenant), "ip uplink", &tenant_rules).await?;
        }
        self.written_host_rules = host_rules;
        self.written_tenant_rules = tenant_rules;
        let mut accepted = vec![("FORWARD", format!("-i {name}")), ("FORWARD", format!("-o {name}"))];
        if !policy.allowed.is_empty() {
            accepted.push(("INPUT", format!("-i {name}")));
        }
        host_network.firewall.ensure_accept_rules(name, &accepted).await
    }

    async fn create_link(&self, tenant: &Namespace, transit: Ipv4Addr) -> Result<()> {
        let name = &self.name;
        let outer = host_end(transit);
        let inner = tenant_end(transit);
        delete_link(None, name).await?;
        let pair = format!(
            "link add uplink up type veth peer name {name} netns {}
             address add {inner}/30 dev uplink
             route add default via {outer}",
            std::process::id()
        );
        ip(Some(tenant), &pair).await?;
        if fs::read_to_string(namespace::FORWARDING)?.trim() != "1" {
            tracing::info!("turning on net.ipv4.ip_forward, which guests need to reach the internet");
            fs::write(namespace::FORWARDING, "1")?;
        }
        // This makes published ports answer at localhost too.
        fs::write(format!("/proc/sys/net/ipv4/conf/{name}/route_localnet"), "1")?;
        ip(None, &format!("address add {outer}/30 dev {name}\nlink set {name} up")).await?;
        Ok(())
    }

    pub async fn remove(&mut self, firewall: &Firewall) -> Result<()> {
        let name = &self.name;
        // The link goes first, so that it is never without its firewall. It may already have gone with its namespace.
        delete_link(None, name).await?;
        self.written_host_rules.clear();
        self.written_tenant_rules.clear();
        if firewall.has_table(name) {
            set_table(None, &format!("inet {name}"), "").await?;
        }
        firewall.ensure_accept_rules(name, &[]).await
    }

    fn host_rules(&self, inner: Ipv4Addr, policy: &Policy, host_network: &HostNetwork) -> Result<String> {
        let name = &self.name;
        let mut published = String::new();
        for (_, port) in &policy.ports {
            let sources = rule_for_set(&port.sources, |ranges| format!("ip saddr {ranges}"));
            writeln!(published, "{sources} {} dport {} dnat ip to {inner}", port.protocol_name(), port.host_port)?;
        }
        let dns = rule_for_set(host_network.resolver, |resolver| {
            format!("ip daddr {resolver} meta l4proto {{ tcp, udp }} th dport 53 accept")
        });
        let filter = egress_filter(policy, host_network);
        Ok(format!(
            "chain from-tenant {{
                meta nfproto ipv6 drop
                ip saddr != {inner} drop
                {dns}
                {filter}
            }}
            chain input {{
                type filter hook input priority filter - 1
                iifname \"{name}\" jump from-tenant
                iifname \"{name}\" drop
            }}
            chain forward {{
                type filter hook forward priority filter - 1
                iifname \"{name}\" jump from-tenant
                oifname \"{name}\" ct direction original ct status dnat accept
                oifname \"{name}\" ct direction reply accept
                oifname \"{name}\" drop
            }}
            chain published {{
                {published}
            }}
            chain prerouting {{
                type nat hook prerouting priority dstnat
                meta nfproto ipv4 iifname != \"gpc*\" fib daddr type local jump published
            }}
            chain output {{
                type nat hook output priority -100
                meta nfproto ipv4 fib daddr type local jump published
            }}
            chain postrouting {{
                type nat hook postrouting priority srcnat
                ip saddr {inner} masquerade
                oifname \"{name}\" ip saddr 127.0.0.0/8 masquerade
            }}"
        ))
    }
}

fn find_free_transit(host_network: &HostNetwork) -> Option<Ipv4Addr> {
    let mut transits = (0..TRANSIT_NETWORKS).map(|index| Ipv4Addr::from_bits(FIRST_TRANSIT.to_bits() + 4 * index));
    transits.find(|network| host_network.on_link.iter().all(|route| route.dst != format!("{network}/30")))
}

fn host_end(transit: Ipv4Addr) -> Ipv4Addr {
    Ipv4Addr::from_bits(transit.to_bits() + 1)
}

fn tenant_end(transit: Ipv4Addr) -> Ipv4Addr {
    Ipv4Addr::from_bits(transit.to_bits() + 2)
}

/// Returns the rules for packets that leave a tenant.
///
/// Only replies are exempt, and not all established connections, so that withdrawing a range also ends the connections
/// to it.
fn egress_filter(policy: &Policy, host_network: &HostNetwork) -> String {
    let allowed = rule_for_set(&policy.allowed, |ranges| format!("ip daddr {ranges} accept"));
    let blocked_ranges = rule_for_set(host_network.blocked_ranges(), |ranges| format!("ip daddr {ranges} drop"));
    // After NAT, a packet to the overlay's port would seem to come from the host itself, which other hosts trust.
    let overlay = format!("udp dport {OVERLAY_PORT} drop");
    if policy.egress {
        format!("{overlay}\nct direction reply accept\n{allowed}\n{blocked_ranges}")
    } else {
        format!("{overlay}\nct direction reply accept\ndrop")
    }
}

fn tenant_rules(policy: &Policy, host_network: &HostNetwork) -> Result<String> {
    let filter = egress_filter(policy, host_network);
    let mut published = String::new();
    for (guest, port) in &policy.ports {
        writeln!(published, "{} dport {} dnat to {guest}:{}", port.protocol_name(), port.host_port, port.port)?;
    }
    Ok(format!(
        "chain outward {{
            {filter}
        }}
        chain forward {{
            type filter hook forward priority filter
            tcp flags syn tcp option maxseg size set {MAX_SEGMENT}
            oifname \"uplink\" goto outward
            iifname != \"uplink\" accept
            ct direction reply accept
            ct status dnat accept
            drop
        }}
        chain published {{
            {published}
        }}
        chain prerouting {{
            type nat hook prerouting priority dstnat
            iifname \"uplink\" jump published
        }}
        chain postrouting {{
            type nat hook postrouting priority srcnat
            oifname \"uplink\" masquerade
        }}"
    ))
}
