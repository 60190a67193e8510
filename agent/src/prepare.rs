//! Gives the guest its identity before systemd starts.

use std::{fs, io};

use gpucloud_agent::Boot;

use crate::network::GOOGLE_METADATA_ADDRESS;
use crate::{user_data, warn_if_failed};

const OUR_LINE: &str = " # gpucloud";
/// The VM that the machine id is of. Another finds it in an image that was made from that VM.
const OWNER: &str = "/etc/gpucloud/vm-id";

/// A guest with a full disk must still boot, so no failed write is fatal.
pub fn run(boot: Boot) -> io::Result<()> {
    warn_if_failed("set the host name", update("/etc/hostname", |_| format!("{}\n", boot.name)));
    warn_if_failed("update /etc/hosts", update("/etc/hosts", |old| hosts(old, &boot)));
    let unless_set = |value: String| move |old: &str| if old.is_empty() { value } else { old.to_owned() };
    warn_if_failed(
        "set the resolver",
        update("/etc/resolv.conf", unless_set(format!("nameserver {}\n", boot.resolver))),
    );
    // With no id, systemd would run its slow first-boot set-up.
    let uuid = fs::read_to_string("/proc/sys/kernel/random/uuid")?;
    let (is_copy, id) = (fs::read_to_string(OWNER).is_ok_and(|owner| owner != boot.vm_id), uuid.replace('-', ""));
    let renew = |old: &str| unless_set(id)(if is_copy { "" } else { old });
    warn_if_failed("set the machine id", update("/etc/machine-id", renew).and_then(|()| update(OWNER, |_| boot.vm_id)));
    warn_if_failed("let users ping", fs::write("/proc/sys/net/ipv4/ping_group_range", "0 2147483647"));
    if user_data::is_given() {
        warn_if_failed("announce the user data", user_data::announce());
    }
    Ok(())
}

fn update(path: &str, change: impl FnOnce(&str) -> String) -> io::Result<()> {
    let old = match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        read => read?,
    };
    let new = change(&old);
    if new == old { Ok(()) } else { fs::write(path, new) }
}

fn hosts(old: &str, boot: &Boot) -> String {
    let theirs: String = old.lines().filter(|line| !line.ends_with(OUR_LINE)).flat_map(|line| [line, "\n"]).collect();
    let Boot { address, name, .. } = boot;
    format!(
        "{theirs}{address} {name}{OUR_LINE}\n{GOOGLE_METADATA_ADDRESS} metadata.google.internal metadata{OUR_LINE}\n"
    )
}
