//! `agent prepare`: gives the guest its host name, resolver and machine id before systemd starts.

use std::{fs, io};

use gpucloud_agent::BootConfig;

use crate::network::GOOGLE_METADATA_ADDRESS;
use crate::{user_data, warn_if_failed};

/// This comment marks the agent's own lines in /etc/hosts.
const OUR_LINE: &str = " # gpucloud";
/// This file names the VM that the machine id belongs to. In an image made from a VM, that is another VM.
const MACHINE_ID_OWNER: &str = "/etc/gpucloud/vm-id";

/// A guest with a full disk must still boot, so no failed write is fatal.
pub fn run(boot: BootConfig) -> io::Result<()> {
    warn_if_failed("set the host name", update_file("/etc/hostname", |_| format!("{}\n", boot.name)));
    warn_if_failed("update /etc/hosts", update_file("/etc/hosts", |old| format_hosts(old, &boot)));
    let resolver = format!("nameserver {}\n", boot.resolver);
    let set_resolver = update_file("/etc/resolv.conf", |old| if old.is_empty() { resolver } else { old.to_owned() });
    warn_if_failed("set the resolver", set_resolver);
    let uuid = fs::read_to_string("/proc/sys/kernel/random/uuid")?;
    warn_if_failed("set the machine id", ensure_machine_id(boot.vm_id, uuid.replace('-', "")));
    warn_if_failed("let users ping", fs::write("/proc/sys/net/ipv4/ping_group_range", "0 2147483647"));
    if user_data::is_given() {
        warn_if_failed("announce the user data", user_data::announce());
    }
    Ok(())
}

/// Sets the machine id, unless this VM already has its own. Without an id, systemd would run its slow first-boot
/// set-up.
fn ensure_machine_id(vm_id: String, new_id: String) -> io::Result<()> {
    let is_copy = fs::read_to_string(MACHINE_ID_OWNER).is_ok_and(|owner| owner != vm_id);
    update_file("/etc/machine-id", |old| if is_copy || old.is_empty() { new_id } else { old.to_owned() })?;
    update_file(MACHINE_ID_OWNER, |_| vm_id)
}

/// Rewrites a file only if `change` gives it a different content. A missing file counts as empty.
fn update_file(path: &str, change: impl FnOnce(&str) -> String) -> io::Result<()> {
    let old = match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        read => read?,
    };
    let new = change(&old);
    if new == old { Ok(()) } else { fs::write(path, new) }
}

fn format_hosts(old: &str, boot: &BootConfig) -> String {
    let tenant_lines: String =
        old.lines().filter(|line| !line.ends_with(OUR_LINE)).flat_map(|line| [line, "\n"]).collect();
    let BootConfig { address, name, .. } = boot;
    format!(
        "{tenant_lines}{address} {name}{OUR_LINE}\n{GOOGLE_METADATA_ADDRESS} metadata.google.internal metadata{OUR_LINE}\n"
    )
}
