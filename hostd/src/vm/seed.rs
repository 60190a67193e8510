//! Writes the seed files for cloud-init's NoCloud source, which go on the handover disk.
//!
//! The files are written as JSON, which is valid YAML and needs no special care with users' text.

use std::fs::File;
use std::io::Write;
use std::net::Ipv4Addr;

use anyhow::Result;
use fatfs::{FileSystem, FormatVolumeOptions, FsOptions};
use gpucloud_agent::KEY_MARK;
use gpucloud_api::link::VmOrder;
use gpucloud_common::guest::{GATEWAY, MTU, PREFIX_LENGTH, RESOLVER, SSH_USER};
use gpucloud_common::openssh;
use serde_json::{Value, json};

use super::handover::HandoverFile;

const DISK_BYTES: u64 = 8 << 20;
const START_AGENT: &str = include_str!("seed.sh");

fn seed_file(name: &str, content: impl Into<Vec<u8>>) -> HandoverFile {
    (name.to_owned(), 0o600, content.into().into())
}

fn meta_and_user_data(order: &VmOrder, keys: &[String]) -> [HandoverFile; 2] {
    let facts = json!({"instance-id": order.id, "local-hostname": order.name, "public-keys": keys});
    [seed_file("meta-data", facts.to_string()), seed_file("user-data", order.user_data.clone())]
}

/// Returns the seed for an image that gpucloud has built. There the agent sets up the keys and the network.
pub fn user_data_files(order: &VmOrder) -> [HandoverFile; 2] {
    meta_and_user_data(order, &[])
}

/// Writes the whole handover disk for an imported image: a FAT file system with the seed, and with `agent_files` for
/// the agent.
pub fn write(disk: &mut File, order: &VmOrder, host_key: &str, agent_files: Vec<HandoverFile>) -> Result<()> {
    let config = json!({
        "user": {"name": SSH_USER, "sudo": "ALL=(ALL) NOPASSWD:ALL"},
        "ssh_keys": {"ed25519_private": host_key, "ed25519_public": openssh::public_half(host_key)?.line},
    });
    let parts = json!([
        {"type": "text/cloud-boothook", "content": START_AGENT},
        {"type": "text/cloud-config", "content": format!("#cloud-config\n{config}\n")},
    ]);
    let vendor_files = [
        seed_file("vendor-data", format!("#cloud-config-archive\n{parts}\n")),
        seed_file("network-config", network_config(order.ip_address.into()).to_string()),
    ];
    let keys: Vec<_> = order.ssh_keys.iter().map(|key| format!("{key} {KEY_MARK}")).collect();

    disk.set_len(DISK_BYTES)?;
    fatfs::format_volume(&mut *disk, FormatVolumeOptions::new().volume_label(*b"CIDATA     "))?;
    let volume = FileSystem::new(disk, FsOptions::new())?;
    for (name, _, content) in meta_and_user_data(order, &keys).into_iter().chain(vendor_files).chain(agent_files) {
        volume.root_dir().create_file(&name)?.write_all(&content)?;
    }
    Ok(volume.unmount()?)
}

fn network_config(address: Ipv4Addr) -> Value {
    json!({"version": 2, "ethernets": {"eth0": {
        "match": {"macaddress": crate::net::mac_of(address)},
        "set-name": "eth0",
        "addresses": [format!("{address}/{PREFIX_LENGTH}")],
        "routes": [{"to": "0.0.0.0/0", "via": GATEWAY}],
        "nameservers": {"addresses": [RESOLVER]},
        "mtu": MTU,
    }}})
}
