//! Binds PCI functions to vfio-pci, and gives them back to the host's drivers.
//!
//! Binding uses `driver_override`, which affects one device. `new_id` would also take every idle card of the same
//! model.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use gpucloud_images::require_program;

use crate::gpu::function_resets::{self, RESET_METHOD};
pub use crate::records::Binding;
use crate::sysfs::{self, VFIO_DRIVER, link_name, read_value};

const D3COLD_ALLOWED: &str = "d3cold_allowed";
const POWER_CONTROL: &str = "power/control";

impl Binding {
    /// Reads a function's present settings. The caller saves them before the function is touched.
    pub fn read(address: &str) -> Self {
        let mut binding = Self { address: address.to_owned(), ..Self::default() };
        binding.previous_driver = binding.driver();
        binding.previous_d3cold_allowed = read_value(&binding.dir(), D3COLD_ALLOWED).unwrap_or_default();
        binding.previous_power_control = read_value(&binding.dir(), POWER_CONTROL).unwrap_or_default();
        binding.previous_reset_method = read_value(&binding.dir(), RESET_METHOD).unwrap_or_default();
        binding
    }

    /// Returns the function's present driver, or an empty string if it has none.
    pub fn driver(&self) -> String {
        link_name(&self.dir(), "driver").unwrap_or_default()
    }

    pub fn has_host_driver(&self) -> bool {
        ![VFIO_DRIVER, ""].contains(&self.driver().as_str())
    }

    /// Whether the function is on vfio-pci, and is kept from sleeping.
    pub fn is_ready(&self) -> bool {
        self.driver() == VFIO_DRIVER && read_value(&self.dir(), POWER_CONTROL).is_none_or(|control| control == "on")
    }

    fn dir(&self) -> PathBuf {
        sysfs::device_dir(Path::new(sysfs::ROOT), &self.address)
    }

    fn set(&self, name: &str, value: &str) -> Result<()> {
        fs::write(self.dir().join(name), value).with_context(|| format!("cannot write {name} of {}", self.address))
    }

    /// Errors are ignored, because not every function has these files.
    fn set_power(&self, d3cold_allowed: &str, control: &str) {
        self.set(D3COLD_ALLOWED, d3cold_allowed).ok();
        self.set(POWER_CONTROL, control).ok();
    }

    /// Moves the function to `driver`. A newline as the driver lets the kernel choose.
    fn rebind(&self, driver: &str) -> Result<()> {
        self.set("driver_override", driver)?;
        if !self.driver().is_empty() {
            self.set("driver/unbind", &self.address)?;
        }
        Ok(fs::write(Path::new(sysfs::ROOT).join("bus/pci/drivers_probe"), &self.address)?)
    }
}

pub fn bind(bindings: &[Binding]) -> Result<()> {
    if !Path::new(sysfs::ROOT).join("bus/pci/drivers").join(VFIO_DRIVER).exists() {
        let modprobe = Command::new(require_program("modprobe", "kmod")?).arg(VFIO_DRIVER).output()?;
        ensure!(modprobe.status.success(), "modprobe failed: {}", String::from_utf8_lossy(&modprobe.stderr).trim());
    }
    for function in bindings {
        if function.driver() != VFIO_DRIVER {
            function.rebind(VFIO_DRIVER).with_context(|| format!("cannot bind {}", function.address))?;
        }
        // The probe succeeds even when nothing binds.
        ensure!(function.driver() == VFIO_DRIVER, "{VFIO_DRIVER} refused {}; `dmesg` says why", function.address);
        // Some cards do not wake from D3cold. This comes last, since binding turns runtime power management on.
        function.set_power("0", "on");
    }
    Ok(())
}

/// Puts each function back as it was. This works from any point of an unfinished bind or return.
pub fn give_back(bindings: &[Binding]) -> Result<()> {
    let restore = |function: &Binding| {
        // Function resets may have been left off.
        function_resets::restore(&function.dir(), &function.previous_reset_method);
        if function.has_host_driver() {
            function.set("driver_override", "\n")?;
        } else if function.previous_driver != VFIO_DRIVER {
            function.rebind("\n")?;
        }
        function.set_power(&function.previous_d3cold_allowed, &function.previous_power_control);
        let Binding { address, previous_driver, .. } = function;
        ensure!(
            previous_driver.is_empty() || !function.driver().is_empty(),
            "{previous_driver} did not take {address}"
        );
        Ok(())
    };
    // One failure must not strand the other functions.
    let outcomes: Vec<_> = bindings.iter().filter(|function| function.dir().exists()).map(restore).collect();
    outcomes.into_iter().collect()
}
