//! Opens the connections that a controller makes on a tenant's behalf, such as to the tenant's Kubernetes cluster.
//!
//! A connection leaves from a namespace with an uplink like that of the tenant's VMs, so the same firewall rules apply.
//! That namespace is separate from the VMs' namespace, since the tenant may have no VM on this host.

use std::fs;
use std::io::Cursor;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpucloud_api::link::Dial;
use gpucloud_api::net::Range;
use gpucloud_common::files;
use gpucloud_common::ids::TenantId;
use tokio::net::{UdpSocket, lookup_host};
use tokio::time::timeout;

use super::firewall::Firewall;
use super::host_network::HostNetwork;
use super::tools::Namespace;
use super::uplink::{Policy, Uplink};
use super::{Networks, namespace};
use crate::streams::Duplex;

const TIMEOUT: Duration = Duration::from_secs(8);
/// A file with this extension, named after the tenant, tells a later daemon that there is an uplink to remove.
const MARKER_EXTENSION: &str = "dialer";

pub struct Dialer {
    /// Each open connection also holds the namespace, so the count of references shows whether the dialer is idle.
    namespace: Namespace,
    uplink: Uplink,
}

async fn resolve(server: &str) -> Result<SocketAddrV4> {
    let found = timeout(TIMEOUT, lookup_host(server)).await.ok().and_then(Result::ok);
    let ipv4 = |address| if let SocketAddr::V4(address) = address { Some(address) } else { None };
    found
        .and_then(|mut all| all.find_map(ipv4))
        .context("the host finds no IPv4 address for that name; check the server's name, or give its IPv4 address")
}

impl Networks {
    fn marker_path(&self, tenant_id: &str) -> PathBuf {
        self.directory.join(tenant_id).with_extension(MARKER_EXTENSION)
    }

    fn dialer_uplink(&self, tenant_id: &str) -> Uplink {
        Uplink::of(&self.host, &format!("{tenant_id}/{MARKER_EXTENSION}"))
    }

    pub async fn dial(&self, dial: &Dial) -> Result<Duplex> {
        ensure!(TenantId::from(&dial.tenant_id).is_well_formed(), "its tenant's id is malformed");
        ensure!(self.config.egress, "the host has --no-egress, so it opens no connections for tenants");
        let server = resolve(&dial.server).await?;
        let host_network = HostNetwork::read().await?;
        let mut allowed = dial.allowed_ranges.iter().map(|range| range.parse()).collect::<Result<Vec<Range>, _>>()?;
        allowed.extend(host_network.networks_on_bridge(&dial.bridge));
        let address = *server.ip();
        ensure!(!address.is_loopback() && address.octets()[0] != 0, "no VM can reach {address}");
        ensure!(
            host_network.allows(&allowed, address),
            "this tenant may not reach {address}; an operator can let it, with `gcloudctl tenant update --bridge` or `--allow`"
        );
        if dial.only_source {
            // Connecting a UDP socket sends nothing.
            let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?;
            socket.connect(server).await?;
            let source = Cursor::new(socket.local_addr()?.ip().to_string());
            return Ok(Duplex::new(tokio::io::join(source, tokio::io::sink())));
        }

        let namespace = self.ensure_dialer(&dial.tenant_id, allowed).await?;
        let connecting = timeout(TIMEOUT, namespace::tcp_socket(&namespace)?.connect(server.into()));
        let stream = connecting.await.ok().with_context(|| format!("no answer came from {server}"))??;
        stream.set_nodelay(true)?;
        Ok(Duplex::new(stream).holding(namespace))
    }

    /// Returns the tenant's namespace for dialling, with an uplink that allows the `allowed` ranges.
    async fn ensure_dialer(&self, tenant_id: &str, allowed: Vec<Range>) -> Result<Namespace> {
        let mut state = self.state.lock().await;
        if !state.dialers.contains_key(tenant_id) {
            fs::write(self.marker_path(tenant_id), "")?;
            let mut uplink = self.dialer_uplink(tenant_id);
            uplink.remove(&Firewall::default()).await?;
            state.dialers.insert(tenant_id.to_owned(), Dialer { namespace: Arc::new(namespace::create()?), uplink });
        }
        let Dialer { namespace, uplink } = state.dialers.get_mut(tenant_id).context("the dialer was just made")?;
        // The host's network is read under the lock, because another uplink may just have taken a transit address.
        let mut host_network = HostNetwork::read().await?;
        uplink.ensure(namespace, &Policy { egress: true, allowed, ports: Vec::new() }, &mut host_network).await?;
        Ok(namespace.clone())
    }

    /// Removes the dialers that have no open connection, including those that an earlier daemon left.
    pub(super) async fn remove_idle_dialers(&self) {
        let dialers = &mut self.state.lock().await.dialers;
        dialers.retain(|_, dialer| Arc::strong_count(&dialer.namespace) > 1);
        let file_names = fs::read_dir(&self.directory).into_iter().flatten().flatten().map(|entry| entry.file_name());
        let tenants = file_names
            .filter_map(|name| Some(name.to_str()?.strip_suffix(MARKER_EXTENSION)?.strip_suffix('.')?.to_owned()));
        for tenant_id in tenants.filter(|id| !dialers.contains_key(id)).collect::<Vec<_>>() {
            let removed = async {
                self.dialer_uplink(&tenant_id).remove(&Firewall::read().await?).await?;
                anyhow::Ok(files::if_present(fs::remove_file(self.marker_path(&tenant_id)))?)
            };
            if let Err(error) = removed.await {
                tracing::warn!(tenant = tenant_id, "cannot remove an uplink: {error:#}");
            }
        }
    }
}
