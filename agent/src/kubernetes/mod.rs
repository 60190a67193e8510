//! Makes the guest a node of a Kubernetes cluster, or its control plane. All of it can be done again.

mod api;
mod claims;
mod control_plane;
mod device_plugin;
mod exports;
mod grpc;
mod node;
mod pod_network;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::thread;
use std::time::Duration;

use gpucloud_agent::cluster::{FILE, Membership, Role};
use gpucloud_agent::{Boot, RUN_DIR};

use crate::tools::brief;

const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Tells the host what is wrong, or with an empty text that nothing is any more.
type Complain<'a> = &'a (dyn Fn(String) + Sync);

pub fn read() -> Option<Membership> {
    serde_json::from_slice(&fs::read(Path::new(RUN_DIR).join(FILE)).ok()?).ok()
}

pub fn run(boot: &Boot, membership: &Membership, complain: Complain) {
    match &membership.role {
        Role::ControlPlane { ca_key, tunnel_name } => {
            control_plane::run(boot, membership, ca_key, tunnel_name, complain)
        }
        Role::Node(node) => node::run(boot, membership, node, complain),
    }
}

/// Tries until it works.
fn insist<T>(doing: &str, complain: Complain, mut attempt: impl FnMut() -> io::Result<T>) -> T {
    let mut pause = FIRST_PAUSE;
    loop {
        match attempt() {
            Ok(done) if pause == FIRST_PAUSE => return done,
            Ok(done) => {
                complain(String::new());
                return done;
            }
            Err(error) => complain(brief(&format!("it cannot {doing}: {error}"))),
        }
        thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

fn write_secret(path: impl AsRef<Path>, content: &str) -> io::Result<()> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?.write_all(content.as_bytes())
}
