//! Pods' addresses, and the routes between nodes.
//!
//! A host passes only packets from a VM's own address, so pods' packets travel inside IP-in-IP, and leave the cluster
//! through NAT. The control plane is no node, but has one address on this network.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::{fs, io};

use gpucloud_agent::Boot;
use serde_json::{Value, json};

use super::api::{Api, text};
use crate::network::ip;
use crate::tools::{replace_file, run_tool};

pub const PODS: &str = "10.244.0.0/16";
pub const CONTROL_PLANE: &str = "10.245.0.1";
/// For a node of a cluster that gives out no ranges.
const SPARE_RANGE: &str = "10.245.1.0/24";
const TUNNEL_HEADER_BYTES: u32 = 20;
/// It comes after the file of any add-on that is installed later.
const CNI_CONFIG: &str = "/etc/cni/net.d/99-gpucloud.conflist";

pub fn open_tunnel(boot: &Boot) -> io::Result<()> {
    run_tool("modprobe", &["ipip"])?;
    ip(&format!("link set tunl0 mtu {} up", boot.mtu - TUNNEL_HEADER_BYTES))
}

pub fn route(range: &str, address: Ipv4Addr) -> io::Result<()> {
    ip(&format!("route replace {range} via {address} dev tunl0 onlink"))
}

/// A node writes its own object, so nothing in it is taken on trust.
fn range_of(node: &Value) -> Option<(Ipv4Addr, u8)> {
    let (first, length) = text(&node["spec"]["podCIDR"]).split_once('/')?;
    first.parse().ok().zip(length.parse().ok())
}

pub fn address_of(node: &Value) -> Option<Ipv4Addr> {
    let internal = node["status"]["addresses"].as_array()?.iter().find(|it| it["type"] == "InternalIP")?;
    text(&internal["address"]).parse().ok()
}

/// Keeps a route to the pods of each other node. On a node it also gives its own pods their range.
pub fn keep_routes(boot: &Boot, api: &Api) -> ! {
    let mut known = HashMap::new();
    api.watch("/api/v1/nodes?", |node, is_gone| {
        let Some(((first, length), address)) = range_of(node).zip(address_of(node)) else { return Ok(()) };
        let range = format!("{first}/{length}");
        match known.get(&range) {
            _ if is_gone => return known.remove(&range).map_or(Ok(()), |_| ip(&format!("route flush exact {range}"))),
            Some(same) if *same == address => return Ok(()),
            _ if node["metadata"]["name"] != *boot.name => route(&range, address)?,
            _ => ip(&format!("address replace {first}/32 dev tunl0")).and_then(|()| give_range(boot, &range))?,
        }
        known.insert(range, address);
        Ok(())
    })
}

/// Its pods reach each other, and all else through NAT.
pub fn keep_local(boot: &Boot, api: &Api) -> ! {
    let mut given = String::new();
    api.watch(&format!("/api/v1/nodes?fieldSelector=metadata.name%3D{}&", boot.name), |node, _| {
        match range_of(node).map_or(SPARE_RANGE.to_owned(), |(first, length)| format!("{first}/{length}")) {
            range if range == given => Ok(()),
            range => give_range(boot, &range).map(|()| given = range),
        }
    })
}

fn give_range(boot: &Boot, range: &str) -> io::Result<()> {
    // The NFS server takes a low port for the word of a node's kernel, so no pod may get one.
    let rules = format!(
        "table ip gpucloud-pods; delete table ip gpucloud-pods; table ip gpucloud-pods {{ chain postrouting {{
            type nat hook postrouting priority srcnat + 10
            ip saddr {range} oifname \"eth*\" tcp dport 2049 masquerade to :32768-60999
            ip saddr {range} oifname \"eth*\" masquerade
        }}; }}"
    );
    run_tool("nft", &[&rules])?;
    let addresses = json!({
        "type": "host-local",
        "dataDir": "/run/cni/addresses",
        "ranges": [[{"subnet": range}]],
        "routes": [{"dst": "0.0.0.0/0"}],
    });
    let plugins = json!([
        {"type": "ptp", "mtu": boot.mtu - TUNNEL_HEADER_BYTES, "ipam": addresses},
        {"type": "portmap", "capabilities": {"portMappings": true}},
    ]);
    replace_file(CNI_CONFIG, json!({"cniVersion": "1.0.0", "name": "gpucloud", "plugins": plugins}).to_string())
}

/// A node may get another range at each boot, and takes no pod until it has one.
pub fn forget_range() {
    fs::remove_file(CNI_CONFIG).ok();
}
