//! The archive that a guest gets at each boot: the agent, its settings and the VM's SSH host key.

use std::fs::{self, File};
use std::net::Ipv4Addr;

use anyhow::Result;
use gpucloud_agent::{AGENT_FILE, BOOT_FILE, Boot, HOST_KEY_FILE, Mount};
use gpucloud_api::link::VmOrder;
use gpucloud_api::{files, guest, openssh};

use crate::storage::VmDir;
use crate::vmm::{HANDOVER, Share};

const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));

/// Makes the host key at the VM's first boot.
pub fn write(dir: &VmDir, order: &VmOrder, vsock: bool, shares: &[Share]) -> Result<()> {
    files::write_private_once(&dir.file(HOST_KEY_FILE), openssh::generate_private_key)?;
    let of_host =
        shares.iter().map(|it| Mount { tag: it.name.clone(), path: format!("/mnt/{}", it.name), read_only: true });
    let of_tenant =
        order.shares.iter().map(|it| Mount { tag: it.id.clone(), path: it.path.clone(), read_only: it.read_only });
    let boot = serde_json::to_vec(&Boot {
        vm_id: order.id.clone(),
        name: order.name.clone(),
        instance_type: order.instance_type.clone(),
        spot: order.spot,
        address: Ipv4Addr::from_bits(order.ip_address),
        prefix_length: guest::PREFIX_LENGTH,
        gateway: guest::GATEWAY,
        resolver: guest::RESOLVER,
        mtu: guest::MTU,
        lan: !order.bridge.is_empty(),
        vsock,
        shares: of_host.chain(of_tenant).collect(),
    })?;
    let host_key = fs::read(dir.file(HOST_KEY_FILE))?;
    let mut archive = tar::Builder::new(File::create(dir.file(HANDOVER))?);
    for (name, mode, content) in
        [(AGENT_FILE, 0o755, AGENT), (BOOT_FILE, 0o644, &boot), (HOST_KEY_FILE, 0o600, &host_key)]
    {
        let mut header = tar::Header::new_gnu();
        header.set_mode(mode);
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, name, content)?;
    }
    Ok(archive.finish()?)
}

/// Empty before the first boot.
pub fn public_host_key(dir: &VmDir) -> String {
    let private = fs::read_to_string(dir.file(HOST_KEY_FILE)).unwrap_or_default();
    openssh::public_half(&private).map(|key| key.line).unwrap_or_default()
}
