//! Where a controller listens, and the address that it gives to others.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use anyhow::{Result, anyhow};
use gpucloud_client::{DEFAULT_PORT, host_of, is_loopback, parse_endpoint, parse_endpoint_or};
use gpucloud_common::invalid;
use tokio::net::TcpListener;

use crate::settings::{Settings, given};

/// Reserved for documentation, so only a default route leads there.
const ELSEWHERE: &str = "192.0.2.1:9";

/// By default a controller is open to other machines only if the cloud that it joins is.
pub async fn listen(settings: &Settings, peers: &[String]) -> Result<TcpListener> {
    let is_remote = peers.iter().any(|peer| !is_loopback(peer));
    let default = format!("{}:{DEFAULT_PORT}", if is_remote { "0.0.0.0" } else { "127.0.0.1" });
    let address = settings.listen.as_deref().map_or(Ok(default), parse_endpoint)?;
    let bound = match TcpListener::bind(&address).await {
        // Another controller of the same cloud on this machine, as when trying it out.
        Err(_) if settings.listen.is_none() && !peers.is_empty() => TcpListener::bind((host_of(&address), 0)).await,
        bound => bound,
    };
    bound.map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => anyhow!("{address} is in use by another program; stop it, or choose another --listen"),
        _ => anyhow!("cannot listen on {address}: {error}; give --listen an address of this machine"),
    })
}

/// On all interfaces, it is the address that leads to its peers, else the one that it had, else that of its default route.
pub fn advertised(settings: &Settings, bound: SocketAddr, peers: &[String], earlier: Option<&str>) -> Result<String> {
    if let Some(name) = given(&settings.advertise) {
        let address = parse_endpoint_or(name, bound.port())?;
        if host_of(&address).parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified()) || address.ends_with(":0") {
            Err(invalid!("--advertise must be an address that others can dial, and {address} is not"))?;
        }
        return Ok(address);
    }
    if !bound.ip().is_unspecified() {
        return Ok(bound.to_string());
    }
    // Connecting a UDP socket sends nothing.
    let toward = |peer: &str| {
        let socket = UdpSocket::bind((bound.ip(), 0)).ok()?;
        socket.connect(peer).and_then(|()| socket.local_addr()).ok().map(|local| local.ip().to_canonical())
    };
    let earlier = earlier.filter(|_| !peers.is_empty()).and_then(|address| host_of(address).parse().ok());
    let found = peers.iter().find_map(|peer| toward(peer)).or(earlier).or_else(|| toward(ELSEWHERE));
    Ok(found.map_or(reachable(bound), |ip| (ip, bound.port()).into()).to_string())
}

/// An address at which this machine reaches a socket bound to `bound`.
pub fn reachable(bound: SocketAddr) -> SocketAddr {
    match bound {
        SocketAddr::V4(_) if bound.ip().is_unspecified() => (Ipv4Addr::LOCALHOST, bound.port()).into(),
        SocketAddr::V6(_) if bound.ip().is_unspecified() => (Ipv6Addr::LOCALHOST, bound.port()).into(),
        _ => bound,
    }
}
