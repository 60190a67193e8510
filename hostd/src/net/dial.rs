//! Connections that a controller makes on a tenant's behalf, as to its Kubernetes cluster.
//!
//! They leave from a namespace of that tenant's with an uplink like its VMs', so the same firewall judges them. It is
//! not its VMs' own, since it may have none here.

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
/// A file with it, named after the tenant, tells a later daemon of an uplink to remove.
const MARKER_EXTENSION: &str = "dialer";

pub struct Dialer {
    /// Each connection holds it too.
    namespace: Namespace,
    uplink: Uplink,
}

async fn resolve(server: &str) -> Result<SocketAddrV4> {
    let found = timeout(TIMEOUT, lookup_host(server)).await.ok().and_then(Result::ok);
    let ipv4 = |address| if let SocketAddr::V4(address) = address { Some(address) } else { None };
    found.and_then(|mut all| all.find_map(ipv4)).context("the host finds no IPv4 address for that name")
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
        ensure!(self.config.egress, "the host has --no-egress");
        let server = resolve(&dial.server).await?;
        let mut host_network = HostNetwork::read().await?;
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

        let mut state = self.state.lock().await;
        if !state.dialers.contains_key(&dial.tenant_id) {
            fs::write(self.marker_path(&dial.tenant_id), "")?;
            let mut uplink = self.dialer_uplink(&dial.tenant_id);
            uplink.remove(&Firewall::default()).await?;
            state.dialers.insert(dial.tenant_id.clone(), Dialer { namespace: Arc::new(namespace::create()?), uplink });
        }
        let Dialer { namespace, uplink } = state.dialers.get_mut(&dial.tenant_id).context("it was just made")?;
        // Another uplink may have taken a transit address since.
        host_network = HostNetwork::read().await?;
        uplink.ensure(namespace, &Policy { egress: true, allowed, ports: Vec::new() }, &mut host_network).await?;
        let namespace = namespace.clone();
        drop(state);
        let connecting = timeout(TIMEOUT, namespace::tcp_socket(&namespace)?.connect(server.into()));
        let stream = connecting.await.ok().context("no answer")??;
        stream.set_nodelay(true)?;
        Ok(Duplex::new(stream).holding(namespace))
    }

    /// Those of an earlier daemon too.
    pub(super) async fn remove_idle_dialers(&self) {
        let dialers = &mut self.state.lock().await.dialers;
        dialers.retain(|_, dialer| Arc::strong_count(&dialer.namespace) > 1);
        let marks = fs::read_dir(&self.directory).into_iter().flatten().flatten().map(|entry| entry.file_name());
        let tenants =
            marks.filter_map(|name| Some(name.to_str()?.strip_suffix(MARKER_EXTENSION)?.strip_suffix('.')?.to_owned()));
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
