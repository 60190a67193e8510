//! The loop that keeps the networks as they were ordered. It also repairs what other programs break, and finds out
//! which other hosts cannot be reached.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use gpucloud_api::link::{Network, Trouble};
use gpucloud_api::net::OVERLAY_PORT;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::host_network::HostNetwork;
use super::overlay::{self, NetworkPeers, peer_address, probe};
use super::tools::delete_link;
use super::{NetworkState, Networks};
use crate::watch_ext::send_if_changed;

/// The loop runs at least this often, because other programs reload the firewall and change the host's addresses
/// without notice.
const INTERVAL: Duration = Duration::from_secs(10);
/// A single probe may fail only because the other host has not had its orders yet.
const PROBES_TO_FAIL: u32 = 2;

fn trouble(tenant_id: &str, text: String) -> Trouble {
    Trouble { tenant_id: tenant_id.to_owned(), text }
}

impl Networks {
    /// Never returns.
    pub async fn run_reconcile_loop(&self) {
        let (silent_sender, silent) = watch::channel(BTreeSet::new());
        tokio::join!(self.follow_orders(silent), self.probe_peers(silent_sender));
    }

    /// `silent` holds the numbers of the hosts that do not answer probes.
    async fn follow_orders(&self, mut silent: watch::Receiver<BTreeSet<u32>>) {
        let mut wanted = self.wanted.subscribe();
        let mut last_advice = None;
        loop {
            let has_orders = wanted.borrow_and_update().is_some();
            let silent_now = silent.borrow_and_update().clone();
            let troubles = if has_orders { self.ensure_all(&silent_now, &mut last_advice).await } else { Vec::new() };
            self.remove_idle_dialers().await;
            let bridges = self.config.bridges().await;
            self.status.send_modify(|status| {
                for trouble in troubles.iter().filter(|trouble| !status.troubles.contains(trouble)) {
                    tracing::warn!(tenant = trouble.tenant_id, "{}", trouble.text);
                }
                status.troubles = troubles;
                status.bridges = bridges;
            });
            tokio::select! {
                _ = timeout(INTERVAL, wanted.changed()) => {}
                _ = silent.changed() => {}
            }
        }
    }

    /// Probes the other hosts, and keeps the numbers of those that do not answer in `silent`. Never returns.
    async fn probe_peers(&self, silent: watch::Sender<BTreeSet<u32>>) {
        let mut failures = BTreeMap::new();
        loop {
            sleep(INTERVAL / 2).await;
            let Some(fabric) = self.state.lock().await.fabric.as_ref().map(|fabric| fabric.namespace.clone()) else {
                continue;
            };
            let numbers: BTreeSet<_> = {
                let wanted = self.wanted.borrow();
                let peers = wanted.iter().flat_map(BTreeMap::values).flat_map(|network| &network.peers);
                peers.filter(|peer| peer.is_up).map(|peer| peer.number).collect()
            };
            let answers = join_all(numbers.iter().map(|number| probe(&fabric, *number))).await;
            let failed = numbers.into_iter().zip(answers).filter(|(_, answered)| !answered);
            failures = failed.map(|(number, _)| (number, failures.get(&number).unwrap_or(&0) + 1)).collect();
            let now =
                failures.iter().filter(|(_, count)| **count >= PROBES_TO_FAIL).map(|(number, _)| *number).collect();
            send_if_changed(&silent, now);
        }
    }

    /// Makes every tenant's network match its order, and returns what went wrong.
    async fn ensure_all(&self, silent: &BTreeSet<u32>, last_advice: &mut Option<String>) -> Vec<Trouble> {
        let mut state = self.state.lock().await;
        if state.tenants.is_empty() {
            return Vec::new();
        }
        let ordered = |id: &String| self.wanted.borrow().as_ref().and_then(|all| all.get(id).cloned());
        let order_or_empty =
            |id: &String| ordered(id).unwrap_or(Network { tenant_id: id.clone(), ..Network::default() });
        let networks: Vec<_> = state.tenants.keys().map(order_or_empty).collect();
        let trouble_for_all =
            |why: String| networks.iter().map(|network| trouble(&network.tenant_id, why.clone())).collect::<Vec<_>>();
        let mut host_network = match HostNetwork::read().await {
            Ok(host_network) => host_network,
            Err(error) => return trouble_for_all(format!("its host cannot read its own network: {error:#}")),
        };
        let advice = self.advice_for_operator(&host_network);
        if advice != *last_advice
            && let Some(text) = &advice
        {
            tracing::warn!("{text}");
        }
        *last_advice = advice;

        let mut troubles = Vec::new();
        let mut networks_with_peers = Vec::new();
        for (tenant, network) in state.tenants.values_mut().zip(&networks) {
            if let Err(error) = tenant.ensure(network, self.config.egress, &mut host_network).await {
                troubles.push(trouble(&network.tenant_id, format!("its host cannot set up its network: {error:#}")));
            }
            networks_with_peers.push(self.find_peers(network, silent, &mut troubles));
        }
        if let Err(error) = self.ensure_overlay(&mut state, networks_with_peers, &host_network).await {
            troubles.extend(trouble_for_all(format!("its host cannot set up the overlay to other hosts: {error:#}")));
        }
        troubles
    }

    /// Names a setting of the host that keeps guests from the internet, if there is such a setting.
    fn advice_for_operator(&self, host_network: &HostNetwork) -> Option<String> {
        if !self.config.egress {
            None
        } else if let Some(chain) = host_network.firewall.find_foreign_drop_chain() {
            Some(format!("the nftables chain {chain} drops forwarded packets; it must accept those of gpc*"))
        } else if host_network.resolver.is_none() {
            Some(
                "guests can look up only each other: /etc/resolv.conf names no IPv4 server beyond loopback; add one"
                    .into(),
            )
        } else {
            None
        }
    }

    /// Finds the address of each of the network's peers, and adds a trouble for each peer that cannot be reached.
    fn find_peers<'a>(
        &self,
        network: &'a Network,
        silent: &BTreeSet<u32>,
        troubles: &mut Vec<Trouble>,
    ) -> NetworkPeers<'a> {
        let own = self.config.overlay.clone().unwrap_or_default();
        let mut peers = BTreeMap::new();
        for peer in &network.peers {
            let cause = match peer_address(&own, peer) {
                Ok(address) => {
                    peers.insert(peer.number, (peer, address));
                    if !silent.contains(&peer.number) {
                        continue;
                    }
                    format!(
                        "nothing comes back from UDP port {OVERLAY_PORT} of {address}; check the firewalls between the hosts"
                    )
                }
                Err(obstacle) => obstacle.to_string(),
            };
            let text = format!("this host cannot reach the VMs on the host {}: {cause}", peer.name);
            troubles.push(trouble(&network.tenant_id, text));
        }
        NetworkPeers { network, peers }
    }

    /// Removes stale overlay devices, then updates the fabric and its filter, and only then creates devices. In this
    /// order, no device ever exists without its filter.
    async fn ensure_overlay(
        &self,
        state: &mut NetworkState,
        mut networks_with_peers: Vec<NetworkPeers<'_>>,
        host_network: &HostNetwork,
    ) -> Result<()> {
        let NetworkState { tenants, fabric, .. } = state;
        for (tenant, reachable) in tenants.values_mut().zip(&networks_with_peers) {
            let is_stale = tenant.joined.is_none()
                && !overlay::is_current(&tenant.namespace, self.overlay_kind(), reachable.network).await;
            if is_stale || (reachable.peers.is_empty() && tenant.joined != Some(Network::default())) {
                delete_link(Some(&tenant.namespace), overlay::DEVICE).await?;
                tenant.joined = Some(Network::default());
            }
        }
        networks_with_peers.retain(|reachable| !reachable.peers.is_empty());
        let fabric = self.ensure_fabric(fabric)?;
        fabric.ensure(&networks_with_peers, &host_network.firewall).await?;
        for reachable in &networks_with_peers {
            let tenant = tenants.get_mut(&reachable.network.tenant_id);
            if let Some(tenant) = tenant.filter(|tenant| tenant.joined.as_ref() != Some(reachable.network)) {
                tenant.joined = None;
                fabric.join(&tenant.namespace, reachable).await?;
                tenant.joined = Some(reachable.network.clone());
            }
        }
        Ok(())
    }
}
