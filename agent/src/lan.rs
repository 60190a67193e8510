//! Runs DHCP on the second interface of a guest whose tenant is on a host's bridge.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, io, thread};

use gpucloud_agent::{AGENT_FILE, BootConfig, RUN_DIR};

use crate::network::ip;

const INTERFACE: &str = "eth1";
/// This table routes replies to clients beyond the LAN's router. All other traffic uses the private network's gateway.
const ROUTING_TABLE: u32 = 200;
const POLL: Duration = Duration::from_secs(1);

fn lease_file() -> PathBuf {
    Path::new(RUN_DIR).join("lan-address")
}

pub fn pid_file() -> PathBuf {
    Path::new(RUN_DIR).join("udhcpc.pid")
}

pub fn address() -> Option<Ipv4Addr> {
    fs::read_to_string(lease_file()).ok()?.parse().ok()
}

/// Keeps a DHCP lease, and calls `on_change` with each new address.
pub fn join(boot: &BootConfig, on_change: impl Fn(Ipv4Addr)) -> io::Result<()> {
    // An earlier agent of this boot may have started udhcpc already.
    let pid_file = pid_file();
    let mut client = None;
    if !pid_file.exists() {
        ip(&format!("link set {INTERFACE} up"))?;
        let mut udhcpc = Command::new("busybox");
        udhcpc.args(["udhcpc", "-f", "-i", INTERFACE, "-x", &format!("hostname:{}", boot.name), "-p"]).arg(pid_file);
        client = Some(udhcpc.arg("-s").arg(Path::new(RUN_DIR).join(AGENT_FILE)).stdout(Stdio::null()).spawn()?);
    }
    let mut known = None;
    loop {
        if let Some(client) = &mut client
            && client.try_wait()?.is_some()
        {
            return Err(io::Error::other("udhcpc has exited"));
        }
        let leased = address();
        if leased != known
            && let Some(address) = leased
        {
            on_change(address);
            known = leased;
        }
        thread::sleep(POLL);
    }
}

/// Configures the interface from a lease. udhcpc runs the agent as its script, with the lease in the environment.
pub fn apply_lease() -> io::Result<()> {
    let first_address_in = |name| env::var(name).ok()?.split(' ').next()?.parse::<Ipv4Addr>().ok();
    let address = first_address_in("ip").ok_or_else(|| io::Error::other("the lease has no address"))?;
    if fs::read_to_string(lease_file()).is_ok_and(|known| known == address.to_string()) {
        return Ok(());
    }
    let mask = first_address_in("subnet").unwrap_or(Ipv4Addr::new(255, 255, 255, 0));
    let network = address & mask;
    let prefix_length = mask.to_bits().leading_ones();
    let mut commands = format!("address flush dev {INTERFACE}\naddress add {address}/{prefix_length} dev {INTERFACE}");
    if let Some(router) = first_address_in("router") {
        commands += &format!(
            "\nroute replace default via {router} dev {INTERFACE} table {ROUTING_TABLE}
             route replace throw {network}/{prefix_length} table {ROUTING_TABLE}
             rule add from {address} table {ROUTING_TABLE}"
        );
    }
    ip(&commands)?;
    fs::write(lease_file(), address.to_string())
}
