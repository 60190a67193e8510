//! Starts NVIDIA's Fabric Manager in a guest that has NVSwitches. Until it has set them up, nvidia-smi works and
//! CUDA fails with error 802. Images do not start it at boot, because it fails in a VM without NVSwitches.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{io, thread};

use crate::nvidia_smi::{query, smi};
use crate::pci;
use crate::tools::{SYSTEMD_SOCKET, output_within, tool_output};

const PROGRAM: &str = "/usr/bin/nv-fabricmanager";
const UNIT: &str = "nvidia-fabricmanager";
const START_DEADLINE: Duration = Duration::from_secs(180);
const POLL: Duration = Duration::from_millis(50);

pub fn start_if_needed() -> io::Result<()> {
    if !pci::has_nvswitches()? {
        return Ok(());
    }
    if !Path::new(PROGRAM).exists() {
        return Err(io::Error::other(
            "these GPUs are on an NVSwitch board, where CUDA needs Fabric Manager, and the image lacks it; \
             use the image nvidia-upstream",
        ));
    }
    let driver_version = query(&smi, "driver_version")?.into_iter().next().unwrap_or_default();
    // If the program will not tell its version, starting it shows whether it works.
    compare_versions(&tool_output(PROGRAM, &["--version"]).unwrap_or_default(), &driver_version)?;
    start().map_err(|error| io::Error::other(format!("cannot start Fabric Manager: {error}")))
}

/// `banner` is what `nv-fabricmanager --version` printed.
fn compare_versions(banner: &str, driver_version: &str) -> io::Result<()> {
    let is_version = |word: &&str| word.contains('.') && word.starts_with(|first: char| first.is_ascii_digit());
    match banner.split_whitespace().find(is_version) {
        Some(version) if version != driver_version => Err(io::Error::other(format!(
            "the image has Fabric Manager {version} and driver {driver_version}, \
             and an NVSwitch board works only if the two versions are equal"
        ))),
        _ => Ok(()),
    }
}

fn start() -> io::Result<()> {
    // A scrub VM's agent can get here before systemd takes commands.
    let waiting_since = Instant::now();
    while !Path::new(SYSTEMD_SOCKET).exists() && waiting_since.elapsed() < START_DEADLINE {
        thread::sleep(POLL);
    }
    let output = output_within(Command::new("systemctl").args(["start", UNIT]), START_DEADLINE)?;
    if output.status.success() {
        return Ok(());
    }
    // systemctl says only that the unit failed. Fabric Manager's own messages are in the journal.
    let own_messages = format!("_SYSTEMD_UNIT={UNIT}.service");
    let logged = tool_output("journalctl", &["--boot", "--quiet", "--lines=2", "--output=cat", &own_messages]);
    let cause = match logged {
        Ok(lines) if !lines.trim().is_empty() => lines,
        _ => String::from_utf8_lossy(&output.stderr).into_owned(),
    };
    Err(io::Error::other(cause.trim().to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_must_equal_the_drivers_exactly() {
        let banner = "Fabric Manager version is : 580.95.05\n";
        assert!(compare_versions(banner, "580.95.05").is_ok());
        let error = compare_versions(banner, "580.95.06").unwrap_err().to_string();
        assert!(error.contains("Fabric Manager 580.95.05 and driver 580.95.06"), "{error}");
        assert!(compare_versions("", "580.95.05").is_ok());
    }
}
