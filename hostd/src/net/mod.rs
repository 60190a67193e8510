//! Guests' networks.
//!
//! Routed: each tenant has a namespace with a bridge, its VMs' taps and their keepers, an uplink to the host and an
//! overlay to other hosts. All of it goes on without the daemon, which changes nothing until it has had its orders.
//! User: each VMM has a user-space network of its own, which needs no root.

mod bridge;
mod config;
mod dial;
pub mod dns;
mod firewall;
mod host_network;
mod lan;
pub mod namespace;
mod overlay;
mod reconcile;
pub mod tap;
mod tenant;
mod tools;
mod uplink;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use gpucloud_api::link::overlay::Kind;
use gpucloud_api::link::{Inventory, Network, Overlay, Trouble};
use gpucloud_common::files::{self, if_present};
use gpucloud_common::ids::{HostId, TenantId, VmId};
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::{Mutex, watch};

use self::bridge::Guest;
pub use self::bridge::mac_of;
pub use self::config::{NetConfig, NetMode};
use self::firewall::Firewall;
use self::host_network::HostNetwork;
use self::overlay::Fabric;
pub use self::tap::{Nic, Tap};
use self::tenant::TenantNetwork;
use self::tools::{Namespace, delete_link};
use self::uplink::Uplink;
use crate::records::ActiveRun;

/// From the host's directory. It has a file of names for each tenant.
const NAMES: &str = "names";
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// What the inventory says of the network.
#[derive(Default, PartialEq)]
struct NetworkStatus {
    address: Option<Ipv4Addr>,
    bridges: Vec<String>,
    troubles: Vec<Trouble>,
}

#[derive(Default)]
struct NetworkState {
    tenants: BTreeMap<String, TenantNetwork>,
    fabric: Option<Fabric>,
    /// By tenant id.
    dialers: BTreeMap<String, dial::Dialer>,
}

pub(crate) struct Networks {
    host: HostId,
    directory: PathBuf,
    config: NetConfig,
    private_key: String,
    /// By tenant id. `None` until a controller has been heard from.
    wanted: watch::Sender<Option<BTreeMap<String, Network>>>,
    state: Mutex<NetworkState>,
    status: watch::Sender<NetworkStatus>,
}

/// Where a routed VM's keeper is to run, and the fabric that it is to hold.
pub(crate) struct KeeperNamespaces {
    pub tenant: Namespace,
    pub fabric: Namespace,
}

fn guest_of(vm: &VmId, run: &ActiveRun) -> Guest {
    Guest::new(vm, Ipv4Addr::from_bits(run.ip_address), !run.bridge.is_empty())
}

impl Networks {
    pub async fn new(host: HostId, directory: &Path, mut config: NetConfig) -> Result<Self> {
        files::create_private_dir(&directory.join(NAMES))?;
        let private_key =
            overlay::load_key(directory, config.overlay.as_mut().unwrap_or(&mut Overlay::default())).await?;
        let status = NetworkStatus { address: config.address, bridges: config.bridges().await, troubles: Vec::new() };
        let wanted = watch::Sender::default();
        let state = Mutex::default();
        let status = watch::Sender::new(status);
        let networks = Self { host, directory: directory.join(NAMES), config, private_key, wanted, state, status };
        networks.remove_idle_dialers().await;
        Ok(networks)
    }

    pub fn fill_in_inventory(&self, inventory: &mut Inventory) {
        let NetworkStatus { address, bridges, troubles } = &*self.status.borrow();
        inventory.address = address.map(|address| address.to_string()).unwrap_or_default();
        inventory.bridges = bridges.clone();
        inventory.troubles = troubles.clone();
        inventory.overlay = self.config.overlay.clone();
    }

    /// Unless the operator gave the host's address, it is the one that leads to a controller.
    pub async fn detect_address(&self, mut controllers: Vec<String>) {
        controllers.sort();
        for controller in controllers.iter().filter(|_| self.config.address.is_none()) {
            // Connecting a UDP socket sends nothing.
            let toward = async {
                let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?;
                socket.connect(controller).await.and_then(|()| socket.local_addr())
            };
            let found = tokio::time::timeout(LOOKUP_TIMEOUT, toward).await.ok().and_then(Result::ok);
            if let Some(IpAddr::V4(address)) = found.map(|local| local.ip()).filter(|own| !own.is_loopback()) {
                return self.status.send_modify(|status| status.address = Some(address));
            }
        }
    }

    /// With `is_full_list`, these are all that there are.
    pub fn set_wanted(&self, networks: Vec<Network>, is_full_list: bool) {
        self.wanted.send_modify(|wanted| {
            let wanted = if is_full_list { wanted.insert(BTreeMap::new()) } else { wanted.get_or_insert_default() };
            wanted.extend(networks.into_iter().map(|network| (network.tenant_id.clone(), network)));
            wanted.retain(|_, network| !network.guests.is_empty());
        });
    }

    fn tenant_network(&self, tenant_id: &str, namespace: Namespace) -> TenantNetwork {
        TenantNetwork::new(namespace, Uplink::of(&self.host, tenant_id), self.directory.join(tenant_id))
    }

    fn kind(&self) -> Kind {
        self.config.overlay.as_ref().map(Overlay::kind).unwrap_or_default()
    }

    fn fabric(&self, namespace: Namespace) -> Fabric {
        Fabric::new(namespace, &self.host, self.kind(), self.private_key.clone())
    }

    /// Finds the namespaces again through a keeper.
    pub async fn adopt(&self, vm: &VmId, run: &ActiveRun, keeper_pid: i32) {
        // One that is just exiting has no namespace to give.
        let Some(namespace) = namespace::of_process(keeper_pid).ok().filter(|_| run.routed) else { return };
        let NetworkState { tenants, fabric, .. } = &mut *self.state.lock().await;
        let found = self.tenant_network(&run.tenant_id, namespace.into());
        tenants.entry(run.tenant_id.clone()).or_insert(found).guests.insert(vm.clone(), guest_of(vm, run));
        if fabric.is_none() {
            *fabric = namespace::held_by(keeper_pid).map(|namespace| self.fabric(namespace.into()));
        }
    }

    pub async fn attach(&self, vm: &VmId, run: &ActiveRun) -> Result<(Nic, Option<KeeperNamespaces>)> {
        if !run.routed {
            return Ok((Nic::User { egress: self.config.egress }, None));
        }
        anyhow::ensure!(TenantId::from(&run.tenant_id).is_well_formed(), "its tenant's id is malformed");
        let mut state = self.state.lock().await;
        let fabric = self.ensure_fabric(&mut state.fabric)?.namespace.clone();
        if !state.tenants.contains_key(&run.tenant_id) {
            let mut fresh = self.tenant_network(&run.tenant_id, Arc::new(namespace::create()?));
            bridge::create(&fresh.namespace).await?;
            // That of a namespace that is just going would look whole.
            fresh.uplink.remove(&Firewall::default()).await?;
            state.tenants.insert(run.tenant_id.clone(), fresh);
        }
        let tenant = state.tenants.get_mut(&run.tenant_id).context("the network was just made")?;
        let guest = guest_of(vm, run);
        let nic = Nic::Taps {
            taps: [&guest.private].into_iter().chain(&guest.lan).cloned().collect(),
            names: format!("../../{NAMES}/{}", run.tenant_id).into(),
        };
        if let Some(tap) = &guest.lan {
            anyhow::ensure!(self.config.egress, "--no-egress keeps this host's guests off its bridges");
            lan::join(&tenant.namespace, tap, &run.bridge).await?;
        }
        tenant.guests.insert(vm.clone(), guest);
        let network = self.wanted.borrow().as_ref().and_then(|all| all.get(&run.tenant_id).cloned());
        tenant.ensure(&network.unwrap_or_default(), self.config.egress, &mut HostNetwork::read().await?).await?;
        // The overlay follows while the guest boots.
        self.wanted.send_modify(|_| ());
        Ok((nic, Some(KeeperNamespaces { tenant: tenant.namespace.clone(), fabric })))
    }

    fn ensure_fabric<'a>(&self, fabric: &'a mut Option<Fabric>) -> Result<&'a mut Fabric> {
        let found = fabric.take().map_or_else(|| namespace::create().map(|new| self.fabric(new.into())), Ok)?;
        Ok(fabric.insert(found))
    }

    /// Undoes any part of an attach. A tenant's network goes with its last VM, and the fabric with the last tenant.
    pub async fn detach(&self, vm: &VmId, run: &ActiveRun) -> Result<()> {
        if !run.routed {
            return Ok(());
        }
        let mut state = self.state.lock().await;
        let guest = guest_of(vm, run);
        // Without it only rules stay behind, where giving up would leave the whole network.
        let firewall = Firewall::read().await.inspect_err(|error| tracing::warn!("{error:#}")).unwrap_or_default();
        self.wanted.send_modify(|_| ());
        let mut tenant = state.tenants.get_mut(&run.tenant_id);
        tenant.as_mut().map(|tenant| tenant.guests.remove(vm));
        if let Some(tap) = &guest.lan {
            lan::leave(tenant.as_ref().map(|tenant| &tenant.namespace), tap, &firewall).await?;
        }
        if let Some(tenant) = tenant {
            delete_link(Some(&tenant.namespace), &guest.private.name).await?;
            if !tenant.guests.is_empty() {
                return Ok(());
            }
            // The kernel would take it away with the namespace, but only a moment later.
            delete_link(Some(&tenant.namespace), overlay::DEVICE).await?;
            if_present(std::fs::remove_file(&tenant.names_file))?;
        }
        let _namespace = state.tenants.remove(&run.tenant_id);
        Uplink::of(&self.host, &run.tenant_id).remove(&firewall).await?;
        if state.tenants.is_empty() {
            self.ensure_fabric(&mut state.fabric)?.ensure(&[], &firewall).await?;
        }
        Ok(())
    }

    /// Connects to a routed guest from inside its tenant's namespace.
    pub async fn connect(&self, run: &ActiveRun, port: u16) -> Result<TcpStream> {
        let found = self.state.lock().await.tenants.get(&run.tenant_id).map(|tenant| tenant.namespace.clone());
        let address = SocketAddr::from((Ipv4Addr::from_bits(run.ip_address), port));
        Ok(namespace::tcp_socket(&*found.context("it has no network")?)?.connect(address).await?)
    }
}
