//! Configures the guest's network interface, and the namespace from which metadata is served.

use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Command, Stdio};
use std::thread;

use gpucloud_agent::BootConfig;

const METADATA_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);
/// The address of metadata.google.internal. If that name had the usual address, Google's library for Go would believe
/// that it runs on GCE.
pub const GOOGLE_METADATA_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 250);

/// Brings up eth0 and returns the metadata socket.
///
/// The socket lives in a namespace of its own, behind a veth pair. On the loopback interface it would keep the
/// tenant's web server from binding port 80.
pub fn configure(boot: &BootConfig) -> io::Result<TcpListener> {
    let BootConfig { address, prefix_length, gateway, mtu, .. } = boot;
    // Each start of the agent needs a new name: the previous namespace takes a moment to go.
    let link = format!("metadata{}", std::process::id());
    let listener = thread::scope(|scope| {
        let isolated = scope.spawn(|| {
            // SAFETY: the call takes no pointers, and moves only this thread, which ends below.
            if unsafe { libc::unshare(libc::CLONE_NEWNET) } != 0 {
                return Err(io::Error::last_os_error());
            }
            ip(&format!(
                "link add guest up type veth peer name {link} netns 1
                 address add {METADATA_ADDRESS}/32 dev guest
                address add {GOOGLE_METADATA_ADDRESS}/32 dev guest
                 route add default via {address} dev guest onlink"
            ))?;
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, 80))
        });
        isolated.join().expect("the thread does not panic")
    });
    ip(&format!(
        "link set eth0 mtu {mtu} up
         address replace {address}/{prefix_length} dev eth0
         route replace default via {gateway}
         link set {link} up
         route replace {METADATA_ADDRESS}/32 dev {link} src {address}
        route replace {GOOGLE_METADATA_ADDRESS}/32 dev {link} src {address}"
    ))?;
    listener
}

/// Runs `ip` commands, given one to a line.
pub fn ip(commands: &str) -> io::Result<()> {
    let mut child = Command::new("ip").args(["-batch", "-"]).stdin(Stdio::piped()).spawn()?;
    writeln!(child.stdin.take().expect("stdin is piped"), "{commands}")?;
    if child.wait()?.success() { Ok(()) } else { Err(io::Error::other("`ip` could not configure the network")) }
}
