//! A tenant's way out and in: a veth pair to the host, with NAT and a firewall at both ends.
//!
//! Tenants all use the same addresses, so the first NAT maps each to a link-local address of its own. The tenant's end
//! filters all that the host's does, since a reload of the host's firewall may flush our table there.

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

/// 169.254.64.0/18 as /30 networks.
const FIRST_TRANSIT: Ipv4Addr = Ipv4Addr::new(169, 254, 64, 0);
const TRANSIT_NETWORKS: u32 = 4096;
const MAX_SEGMENT: u32 = MTU - 40;

/// What may pass.
pub struct Policy {
    pub egress: bool,
    pub allowed: Vec<Range>,
    /// Each with its guest's address.
    pub ports: Vec<(Ipv4Addr, Port)>,
}

pub struct Uplink {
    /// Of the host's end, its nftables table and its iptables rules.
    name: String,
    /// What was last written to the host's table and to the tenant's.
    written: [String; 2],
}

impl Uplink {
    pub fn of(host: &HostId, tenant_id: &str) -> Self {
        Self { name: derive_name(&[host.as_str(), tenant_id]), written: Default::default() }
    }

    pub async fn ensure(&mut self, tenant: &Namespace, policy: &Policy, host_network: &mut HostNetwork) -> Result<()> {
        let name = self.name.clone();
        // The route appears in the last step below, so with it the uplink is whole.
        let own_route = host_network.on_link.iter().find(|route| route.dev == name);
        let known = own_route.and_then(|route| route.dst.strip_suffix("/30")?.parse::<Ipv4Addr>().ok());
        let mut transits = (0..TRANSIT_NETWORKS).map(|index| Ipv4Addr::from_bits(FIRST_TRANSIT.to_bits() + 4 * index));
        let is_free =
            |network: &Ipv4Addr| host_network.on_link.iter().all(|route| route.dst != format!("{network}/30"));
        let transit = known.or_else(|| transits.find(is_free)).context("this host has no transit address left")?;
        let [outer, inner] = [1, 2].map(|offset| Ipv4Addr::from_bits(transit.to_bits() + offset));

        let rules = [self.host_rules(inner, policy, host_network)?, tenant_rules(policy, host_network)?];
        if rules[0] != self.written[0] || !host_network.firewall.has_table(&name) {
            set_table(None, &format!("inet {name}"), &rules[0]).await?;
        }
        if rules[1] != self.written[1] {
            set_table(Some(tenant), "ip uplink", &rules[1]).await?;
        }
        self.written = rules;
        let passes = [("FORWARD", format!("-i {name}")), ("FORWARD", format!("-o {name}"))];
        let to_host = (!policy.allowed.is_empty()).then(|| ("INPUT", format!("-i {name}")));
        host_network.firewall.ensure_accept_rules(&name, &Vec::from_iter(passes.into_iter().chain(to_host))).await?;
        if known.is_some() {
            return Ok(());
        }

        delete_link(None, &name).await?;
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
        // So that published ports answer at localhost too.
        fs::write(format!("/proc/sys/net/ipv4/conf/{name}/route_localnet"), "1")?;
        ip(None, &format!("address add {outer}/30 dev {name}\nlink set {name} up")).await?;
        host_network.on_link.push(Route { dst: format!("{transit}/30"), dev: name });
        Ok(())
    }

    pub async fn remove(&mut self, firewall: &Firewall) -> Result<()> {
        let name = &self.name;
        // The link goes first, so that it is never without its firewall. It may have gone with its namespace.
        delete_link(None, name).await?;
        self.written = Default::default();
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
        let dns = rule_for_set(host_network.resolver, |it| {
            format!("ip daddr {it} meta l4proto {{ tcp, udp }} th dport 53 accept")
        });
        let filter = filter(policy, host_network);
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

/// For what leaves a tenant. Only answers are spared, so that withdrawing a range also ends its connections.
fn filter(policy: &Policy, host_network: &HostNetwork) -> String {
    let allowed = rule_for_set(&policy.allowed, |ranges| format!("ip daddr {ranges} accept"));
    let blocked_ranges = rule_for_set(host_network.blocked_ranges(), |ranges| format!("ip daddr {ranges} drop"));
    // After NAT such a packet would seem to come from the host itself, which other hosts trust.
    let overlay = format!("udp dport {OVERLAY_PORT} drop");
    if policy.egress {
        format!("{overlay}\nct direction reply accept\n{allowed}\n{blocked_ranges}")
    } else {
        format!("{overlay}\nct direction reply accept\ndrop")
    }
}

fn tenant_rules(policy: &Policy, host_network: &HostNetwork) -> Result<String> {
    let filter = filter(policy, host_network);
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
