//! Resets a unit's cards through VFIO, and checks that they answer.

use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::name_of;
use super::vfio::{Groups, function_reset};
use crate::gpu::function_resets::{ResetsDisabled, needs_vendor_reset};
use crate::sysfs::Function;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The devices of one unit, as directories in sysfs.
#[derive(Debug, Serialize, Deserialize)]
pub struct Devices {
    /// The GPUs and NVSwitches, each of which must be reset.
    pub to_reset: Vec<PathBuf>,
    /// Every function of the unit. A bus reset may touch these and no others.
    pub functions: Vec<PathBuf>,
}

impl Devices {
    /// Returns whether bus resets work for the whole unit.
    pub fn reset(&self) -> Result<bool> {
        let groups = Groups::open(&self.functions)?;
        let mut has_bus_reset = true;
        for device in &self.to_reset {
            has_bus_reset &= reset_one(&groups, device)?;
        }
        self.wait_until_all_respond()?;
        Ok(has_bus_reset)
    }

    /// Waits until the VMM that had the unit has closed it, which makes VFIO reset it, and until the cards answer.
    pub fn wait_for_closing_reset(&self) -> Result<()> {
        Groups::open(&self.functions)?;
        self.wait_until_all_respond()
    }

    fn wait_until_all_respond(&self) -> Result<()> {
        self.functions.iter().try_for_each(|function| wait_until_responding(function))
    }
}

/// Tries a bus reset, and then a function reset. Returns whether the bus reset worked.
fn reset_one(groups: &Groups, path: &PathBuf) -> Result<bool> {
    let is_whole_card = Function::read(path).is_some_and(|function| !function.is_virtual());
    let mut bus_failure = String::new();
    if is_whole_card && !needs_vendor_reset(path) {
        let _suspension = ResetsDisabled::of([path]);
        match groups.bus_reset(&groups.device(path)?) {
            Ok(()) => return Ok(true),
            Err(error) => bus_failure = format!(" ({error:#})"),
        }
    }
    function_reset(&groups.device(path)?)
        .with_context(|| format!("{} has no bus reset{bus_failure}, and a function reset failed", name_of(path)))?;
    Ok(false)
}

/// Waits until a device answers after a reset. It asks sysfs, because VFIO serves the device's ids from a copy.
fn wait_until_responding(device: &Path) -> Result<()> {
    let deadline = Instant::now() + ANSWER_TIMEOUT;
    // A mediated device is not a PCI function, so for such a device it is enough that it exists.
    while !device.exists() || Function::read(device).is_some_and(|function| function.is_off_the_bus()) {
        ensure!(Instant::now() < deadline, "{} does not answer; power the machine off and on", name_of(device));
        sleep(POLL_INTERVAL);
    }
    Ok(())
}
