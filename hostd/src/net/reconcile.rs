//! Keeps the networks as they are ordered, mends what others break, and finds out which hosts cannot be reached.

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

/// Other programs reload the firewall and change the host's addresses without a word.
const INTERVAL: Duration = Duration::from_secs(10);
/// One probe may fail only because the other host has not yet had its orders.
const PROBES_TO_FAIL: u32 = 2;

fn trouble(tenant_id: &str, text: String) -> Trouble {
    Trouble { tenant_id: tenant_id.to_owned(), text }
}

impl Networks {
    /// Never returns.
    pub async fn run_reconcile_loop(&self) {
        let mut wanted = self.wanted.subscribe();
        let (found, mut silent) = watch::channel(BTreeSet::new());
        let follow = async {
            let mut advice = None;
            loop {
                let has_orders = wanted.borrow_and_update().is_some();
                let silent_now = silent.borrow_and_update().clone();
                let troubles = if has_orders { self.ensure_all(&silent_now, &mut advice).await } else { Vec::new() };
                self.remove_idle_dialers().await;
                let bridges = self.config.bridges().await;
                self.status.send_modify(|status| {
                    let new = troubles.iter().filter(|trouble| !status.troubles.contains(trouble));
                    new.for_each(|trouble| tracing::warn!(tenant = trouble.tenant_id, "{}", trouble.text));
                    status.troubles = troubles;
                    status.bridges = bridges;
                });
                tokio::select! {
                    _ = timeout(INTERVAL, wanted.changed()) => {}
                    _ = silent.changed() => {}
                }
            }
        };
        tokio::join!(follow, self.probe_peers(found));
    }

    async fn probe_peers(&self, silent: watch::Sender<BTreeSet<u32>>) {
        let mut failures = BTreeMap::new();
        loop {
            sleep(INTERVAL / 2).await;
            let Some(fabric) = self.state.lock().await.fabric.as_ref().map(|it| it.namespace.clone()) else { continue };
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
            silent.send_if_modified(|before| std::mem::replace(before, now) != *before);
        }
    }

    /// `advice` is the last that was logged.
    async fn ensure_all(&self, silent: &BTreeSet<u32>, advice: &mut Option<String>) -> Vec<Trouble> {
        let mut state = self.state.lock().await;
        if state.tenants.is_empty() {
            return Vec::new();
        }
        let ordered = |id: &String| self.wanted.borrow().as_ref().and_then(|all| all.get(id).cloned());
        let or_empty = |id: &String| ordered(id).unwrap_or(Network { tenant_id: id.clone(), ..Network::default() });
        let networks: Vec<_> = state.tenants.keys().map(or_empty).collect();
        let for_all = |why: String| networks.iter().map(|it| trouble(&it.tenant_id, why.clone())).collect::<Vec<_>>();
        let mut host_network = match HostNetwork::read().await {
            Ok(host_network) => host_network,
            Err(error) => return for_all(format!("its host cannot read its own network: {error:#}")),
        };
        let now = self.advise(&host_network);
        if let Some(text) = now.as_ref().filter(|_| now != *advice) {
            tracing::warn!("{text}");
        }
        *advice = now;

        let mut troubles = Vec::new();
        let mut networks_with_peers = Vec::new();
        for (tenant, network) in state.tenants.values_mut().zip(&networks) {
            if let Err(error) = tenant.ensure(network, self.config.egress, &mut host_network).await {
                troubles.push(trouble(&network.tenant_id, format!("its host cannot set up its network: {error:#}")));
            }
            networks_with_peers.push(self.reachable(network, silent, &mut troubles));
        }
        if let Err(error) = self.ensure_overlay(&mut state, networks_with_peers, &host_network).await {
            troubles.extend(for_all(format!("its host cannot set up the way to other hosts: {error:#}")));
        }
        troubles
    }

    fn advise(&self, host_network: &HostNetwork) -> Option<String> {
        let advice = match host_network.firewall.find_foreign_drop_chain() {
            Some(chain) => format!("the nftables chain {chain} drops forwarded packets; it must accept those of gpc*"),
            None if host_network.resolver.is_some() => return None,
            None => "guests can look up only each other: /etc/resolv.conf names no IPv4 server beyond loopback".into(),
        };
        self.config.egress.then_some(advice)
    }

    fn reachable<'a>(
        &self,
        network: &'a Network,
        silent: &BTreeSet<u32>,
        troubles: &mut Vec<Trouble>,
    ) -> NetworkPeers<'a> {
        let own = self.config.overlay.clone().unwrap_or_default();
        let mut peers = BTreeMap::new();
        for peer in &network.peers {
            let cause =
                match peer_address(&own, peer).inspect(|address| _ = peers.insert(peer.number, (peer, *address))) {
                    Ok(address) if silent.contains(&peer.number) => {
                        format!("nothing comes back from UDP port {OVERLAY_PORT} of {address}")
                    }
                    Ok(_) => continue,
                    Err(obstacle) => obstacle.to_string(),
                };
            let text = format!("this host cannot reach the VMs on the host {}: {cause}", peer.name);
            troubles.push(trouble(&network.tenant_id, text));
        }
        NetworkPeers { network, peers }
    }

    /// No device exists without the filter before it.
    async fn ensure_overlay(
        &self,
        state: &mut NetworkState,
        mut networks_with_peers: Vec<NetworkPeers<'_>>,
        host_network: &HostNetwork,
    ) -> Result<()> {
        let NetworkState { tenants, fabric, .. } = state;
        for (tenant, reachable) in tenants.values_mut().zip(&networks_with_peers) {
            let is_former = tenant.joined.is_none()
                && !overlay::is_current(&tenant.namespace, self.kind(), reachable.network).await;
            if is_former || (reachable.peers.is_empty() && tenant.joined != Some(Network::default())) {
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
