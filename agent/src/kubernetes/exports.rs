//! Decides who may mount a cluster's claims: its nodes, with root squashed, unless the cluster's admins choose
//! otherwise.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Mutex;
use std::{fs, io};

use gpucloud_agent::BootConfig;
use serde_json::Value;

use super::api::{Api, text};
use super::claims::ROOT;
use super::pod_network::address_of;
use crate::tools::run_tool;

/// The query for the ConfigMap in which admins make those choices. The control plane's script creates it.
const SETTINGS: &str = "/api/v1/namespaces/kube-system/configmaps?fieldSelector=metadata.name%3Dgpucloud-claims&";

/// Returns the content of /etc/exports. A line without clients would export to everybody, so no node means no line.
fn format_exports(settings: &Value, nodes: &[Ipv4Addr], network: String) -> String {
    let squash = if settings["root-squash"] == "false" { "no_root_squash" } else { "root_squash" };
    let clients =
        if settings["clients"] == "tenant" { vec![network] } else { nodes.iter().map(Ipv4Addr::to_string).collect() };
    clients.iter().map(|client| format!("{ROOT} {client}(rw,{squash},no_subtree_check,fsid=0)\n")).collect()
}

/// Exports the claims to the current clients, and starts the NFS server if it is not running.
///
/// The server must not start earlier, because it would fail the mounts of a node that it does not know.
pub fn refresh(boot: &BootConfig, api: &Api) -> io::Result<()> {
    static WRITING: Mutex<()> = Mutex::new(());
    let _writing = WRITING.lock().unwrap();
    let settings = api.get(SETTINGS)?;
    let nodes = api.get("/api/v1/nodes")?;
    let addresses = Vec::from_iter(nodes["items"].as_array().into_iter().flatten().filter_map(address_of));
    let network = format!("{}/{}", boot.gateway, boot.prefix_length);
    fs::write("/etc/exports", format_exports(&settings["items"][0]["data"], &addresses, network))?;
    run_tool("systemctl", &["reload-or-restart", "nfs-server"])
}

/// The watch shows the ConfigMap again now and then, which also makes up for a node's deletion that was missed.
pub fn watch_settings(boot: &BootConfig, api: &Api) -> ! {
    api.watch(SETTINGS, |_, _| refresh(boot, api))
}

pub fn watch_nodes(boot: &BootConfig, api: &Api) -> ! {
    let mut exported = HashMap::new();
    api.watch("/api/v1/nodes?", |node, is_gone| {
        let uid = text(&node["metadata"]["uid"]).to_owned();
        let address = if is_gone { None } else { address_of(node) };
        if exported.get(&uid) != address.as_ref() {
            refresh(boot, api)?;
            exported.remove(&uid);
            exported.extend(address.map(|address| (uid, address)));
        }
        Ok(())
    })
}
