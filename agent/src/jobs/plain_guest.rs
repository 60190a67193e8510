//! Shortens the boot and the shutdown of a guest that has nothing to run but its job.
//!
//! Such a guest has no user data, and its image enables no service of its own. The rest of its boot starts only what a
//! login does not need either, so the command does not wait for it. Likewise there is no service to stop at the end.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;

use gpucloud_agent::BootConfig;

use crate::tools::{check_syscall, list_directory};
use crate::{user_data, warn_if_failed};

const UNITS: &str = "/etc/systemd/system";
/// systemd takes SIGRTMIN+14 as `poweroff --force`: it ends all processes, unmounts everything and powers off. Its C
/// library counts from 34, whereas the agent's counts from 35.
const POWER_OFF_SIGNAL: libc::c_int = 34 + 14;

static IS_PLAIN: OnceLock<bool> = OnceLock::new();

/// The first answer is kept, because the command may install a service later.
pub fn is_plain(boot: &BootConfig) -> bool {
    *IS_PLAIN.get_or_init(|| !boot.imported && !user_data::is_given() && !has_own_services() && !has_own_mounts())
}

fn has_own_services() -> bool {
    let is_masked = |unit: &Path| {
        let setting = Path::new(UNITS).join(unit.file_name().unwrap_or_default());
        fs::read_link(setting).is_ok_and(|target| target == Path::new("/dev/null"))
    };
    let targets = ["multi-user", "graphical", "default", "basic", "local-fs"];
    let mut enabled = targets.into_iter().flat_map(|target| list_directory(format!("{UNITS}/{target}.target.wants")));
    enabled.any(|unit| unit.extension().is_some_and(|kind| kind != "target") && !is_masked(&unit))
}

fn has_own_mounts() -> bool {
    let table = fs::read_to_string("/etc/fstab").unwrap_or_default();
    table.lines().map(str::trim).any(|line| !line.is_empty() && !line.starts_with('#'))
}

/// Powers a plain guest off at once. Any other guest is left to the power button, which the host presses too.
pub fn power_off_if_plain(boot: &BootConfig) {
    if is_plain(boot) && !has_own_services() {
        // SAFETY: the call takes no pointers.
        warn_if_failed("power off", check_syscall(unsafe { libc::kill(1, POWER_OFF_SIGNAL) }).map(drop));
    }
}
