//! Chooses the address on which a controller listens, and the address that it advertises to others.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use anyhow::{Result, anyhow};
use gpucloud_client::{DEFAULT_PORT, is_loopback, parse_endpoint, parse_endpoint_or};
use gpucloud_common::invalid;
use gpucloud_common::node::host_of;
use tokio::net::TcpListener;

use crate::settings::{Settings, value_of};

/// This address is reserved for documentation, so only a default route leads there.
const BEYOND_DEFAULT_ROUTE: &str = "192.0.2.1:9";

/// Binds the controller's socket. By default, it is open to other machines only if the cloud that it joins is.
pub async fn listen(settings: &Settings, peers: &[String]) -> Result<TcpListener> {
    let is_remote = peers.iter().any(|peer| !is_loopback(peer));
    let default = format!("{}:{DEFAULT_PORT}", if is_remote { "0.0.0.0" } else { "127.0.0.1" });
    let address = value_of(&settings.listen).map_or(Ok(default), parse_endpoint)?;
    let bound = match TcpListener::bind(&address).await {
        // Another controller of the same cloud may have the default port, as when someone tries several on one machine.
        Err(_) if value_of(&settings.listen).is_none() && !peers.is_empty() => {
            TcpListener::bind((host_of(&address), 0)).await
        }
        bound => bound,
    };
    bound.map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => anyhow!("{address} is in use by another program; stop it, or choose another --listen"),
        _ => anyhow!("cannot listen on {address}: {error}; give --listen an address of this machine"),
    })
}

/// Returns the address that the controller gives to others.
///
/// Without `--advertise`, that is the address that it listens on. If it listens on all interfaces, it is the first of
/// these that exists: the address that leads to its peers, the address that it had earlier, and the address of its
/// default route.
pub fn advertised(settings: &Settings, bound: SocketAddr, peers: &[String], earlier: Option<&str>) -> Result<String> {
    if let Some(name) = value_of(&settings.advertise) {
        let address = parse_endpoint_or(name, bound.port())?;
        if host_of(&address).parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified()) || address.ends_with(":0") {
            return Err(invalid!(
                "--advertise must be an address that others can dial, and {address} is not; give this machine's IP \
                 address or DNS name"
            )
            .into());
        }
        return Ok(address);
    }
    if !bound.ip().is_unspecified() {
        return Ok(bound.to_string());
    }
    // Connecting a UDP socket sends nothing, but makes the kernel choose a local address.
    let local_address_toward = |peer: &str| {
        let socket = UdpSocket::bind((bound.ip(), 0)).ok()?;
        socket.connect(peer).ok()?;
        Some(socket.local_addr().ok()?.ip().to_canonical())
    };
    let earlier = if peers.is_empty() { None } else { earlier.and_then(|address| host_of(address).parse().ok()) };
    let found = peers
        .iter()
        .find_map(|peer| local_address_toward(peer))
        .or(earlier)
        .or_else(|| local_address_toward(BEYOND_DEFAULT_ROUTE));
    Ok(found.map_or(reachable(bound), |ip| (ip, bound.port()).into()).to_string())
}

/// Returns an address at which this machine can reach a socket that is bound to `bound`.
pub fn reachable(bound: SocketAddr) -> SocketAddr {
    match bound {
        SocketAddr::V4(_) if bound.ip().is_unspecified() => (Ipv4Addr::LOCALHOST, bound.port()).into(),
        SocketAddr::V6(_) if bound.ip().is_unspecified() => (Ipv6Addr::LOCALHOST, bound.port()).into(),
        _ => bound,
    }
}
