//! Waits for the two things that make a VM ready: users can log in, and the GPUs work.

use std::path::Path;
use std::sync::Once;
use std::time::Duration;
use std::{fs, thread};

use gpucloud_agent::BootConfig;

use super::reporter::Reporter;
use crate::tools::{SYSTEMD_SOCKET, to_error_line};
use crate::{gpus, keys};

const DOCKER_SOCKET: &str = "/run/docker.sock";
/// An image that has this link opens Docker's socket early in the boot, and is not ready until that socket exists.
const EARLY_DOCKER: &str = "/etc/systemd/system/sysinit.target.wants/docker.socket";
/// udev may still be loading the driver, so a failure is reported only from this attempt on.
const QUIET_DRIVER_ATTEMPTS: u32 = 3;
const DRIVER_PAUSE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(50);

/// Waits until users can log in. Only the first call waits, because an owner who stops sshd later must still get a
/// notice.
pub fn await_logins(boot: &BootConfig) {
    static WAITED: Once = Once::new();
    WAITED.call_once(|| {
        while !accepts_logins(boot) {
            thread::sleep(POLL);
        }
    });
}

fn accepts_logins(boot: &BootConfig) -> bool {
    let exists = |path: &str| Path::new(path).exists();
    let is_prepared = if boot.imported {
        keys::login_user().is_some()
    } else {
        exists(SYSTEMD_SOCKET) && (!exists(EARLY_DOCKER) || exists(DOCKER_SOCKET))
    };
    is_prepared && ssh_listens()
}

/// Waits until the GPUs work. It never gives up, so that a VM becomes ready once its owner has repaired the driver.
pub fn await_driver(boot: &BootConfig, reporter: &Reporter) {
    for attempt in 1.. {
        let Err(error) = gpus::bring_up(&boot.gpus) else { break };
        if attempt >= QUIET_DRIVER_ATTEMPTS {
            let error = to_error_line(&error.to_string());
            reporter.report(|status| status.driver_error = error);
        }
        thread::sleep(DRIVER_PAUSE * attempt.min(10));
    }
    reporter.clear_driver_error();
}

/// Reads the socket table, because a trial connection would make sshd start a session process.
fn ssh_listens() -> bool {
    const LISTEN: &str = "0A";
    let is_ssh = |row: &str| {
        let mut columns = row.split_whitespace().skip(1).step_by(2);
        columns.next().is_some_and(|local| local.ends_with(":0016")) && columns.next() == Some(LISTEN)
    };
    ["/proc/net/tcp", "/proc/net/tcp6"]
        .iter()
        .any(|path| fs::read_to_string(path).is_ok_and(|table| table.lines().any(is_ssh)))
}
