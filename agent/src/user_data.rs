//! Runs cloud-init in our own images, after the boot and only in a VM that has user data.

use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{fs, io, thread};

use gpucloud_agent::{RUN_DIR, SEED_DIR};
use serde_json::Value;

use crate::tools::{await_boot, list_directory, run_tool, to_error_line};

const STATE_DIR: &str = "/run/cloud-init";
/// systemd-logind describes a scheduled shutdown in this file.
const SCHEDULED_SHUTDOWN: &str = "/run/systemd/shutdown/scheduled";
const MAX_REBOOT_WAIT: Duration = Duration::from_secs(30 * 60);
const POLL: Duration = Duration::from_millis(250);

pub fn is_given() -> bool {
    Path::new(RUN_DIR).join(SEED_DIR).exists()
}

/// Does what cloud-init's generator would do, so that `cloud-init status --wait` waits from the first login on.
pub fn announce() -> io::Result<()> {
    fs::create_dir_all(STATE_DIR)?;
    fs::write(Path::new(STATE_DIR).join("enabled"), "")
}

/// Runs cloud-init. Returns what went wrong, or an empty text.
pub fn apply() -> String {
    let started = run_tool("systemctl", &["start", "cloud-init.target", "cloud-final.service"]);
    let read = |name| serde_json::from_slice::<Value>(&fs::read(Path::new(STATE_DIR).join(name)).ok()?).ok();
    let result = read("result.json").unwrap_or_default();
    let status = read("status.json").unwrap_or_default();
    // cloud-init only warns about a config that it cannot parse, but the owner must hear of it.
    let warnings = status["v1"]["init"]["recoverable_errors"]["WARNING"].as_array().into_iter().flatten();
    let unparsed = warnings.filter_map(Value::as_str).find(|warning| warning.starts_with("Failed loading yaml"));
    let cause = result["v1"]["errors"][0].as_str().or(unparsed).map(String::from);
    let cause = cause.or(started.err().map(|error| error.to_string()));
    let explain = |cause| to_error_line(&format!("its user data failed; see /var/log/cloud-init-output.log: {cause}"));
    cause.map(explain).unwrap_or_default()
}

/// Waits for as long as the user data is about to reboot the guest, or the guest is going down. Work that began now
/// would be cut off, and would begin again after the reboot.
pub fn wait_while_rebooting() {
    // The order matters, since each of these leads to the next.
    while is_cloud_init_running() || is_reboot_near() || await_boot() == "stopping" {
        thread::sleep(POLL);
    }
}

/// For `power_state`, cloud-init leaves a copy of itself behind, which reboots the guest once cloud-init has ended.
fn is_cloud_init_running() -> bool {
    list_directory("/proc").iter().any(|process| {
        let command_line = fs::read_to_string(process.join("cmdline")).unwrap_or_default();
        ["/cloud-init\0--all-stages", "/cloud-init\0modules"].iter().any(|start| command_line.contains(start))
    })
}

/// Whether `shutdown -r +MINUTES` is counting down. A reboot that is far off is not part of the guest's setup.
fn is_reboot_near() -> bool {
    let scheduled = fs::read_to_string(SCHEDULED_SHUTDOWN).unwrap_or_default();
    let value_of = |key: &str| scheduled.lines().find_map(|line| line.strip_prefix(key));
    let Some(micros) = value_of("USEC=").and_then(|micros| micros.parse().ok()) else { return false };
    value_of("MODE=") == Some("reboot")
        && UNIX_EPOCH + Duration::from_micros(micros) < SystemTime::now() + MAX_REBOOT_WAIT
}
