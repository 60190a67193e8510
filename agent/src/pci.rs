//! Finds the guest's GPUs and NVSwitches on its PCI buses. All lists are in the order of the addresses.

use std::path::Path;
use std::{fs, io};

use gpucloud_agent::Driver;

pub const DEVICES: &str = "/sys/bus/pci/devices";
const NVIDIA: &str = "0x10de";
const AMD: &str = "0x1002";
const NVSWITCH_CLASS: &str = "0x0680";
/// Display controllers and processing accelerators.
const GPU_CLASSES: [&str; 2] = ["0x03", "0x12"];

/// Reads one of a device's files in sysfs. The result is empty if the device lacks that file.
pub fn attribute(address: &str, name: &str) -> String {
    fs::read_to_string(Path::new(DEVICES).join(address).join(name)).unwrap_or_default().trim().to_owned()
}

fn all_addresses() -> io::Result<Vec<String>> {
    let devices = fs::read_dir(DEVICES)?.flatten();
    let mut addresses: Vec<_> = devices.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    addresses.sort();
    Ok(addresses)
}

/// Lists all GPUs, emulated ones too.
pub fn gpu_addresses() -> io::Result<Vec<String>> {
    let mut addresses = all_addresses()?;
    addresses.retain(|address| {
        let class = attribute(address, "class");
        address.ends_with(".0") && GPU_CLASSES.iter().any(|prefix| class.starts_with(prefix))
    });
    Ok(addresses)
}

/// Lists the GPUs of the driver's vendor. It is an error if the host gave the VM another number of them.
pub fn card_addresses(driver: Driver, expected: usize) -> io::Result<Vec<String>> {
    let vendor = match driver {
        Driver::Nvidia => NVIDIA,
        Driver::Amd => AMD,
    };
    let mut addresses = gpu_addresses()?;
    addresses.retain(|address| attribute(address, "vendor") == vendor);
    if addresses.len() != expected {
        return Err(io::Error::other(format!("the guest's PCI buses have {} of {expected} GPUs", addresses.len())));
    }
    Ok(addresses)
}

pub fn has_nvswitches() -> io::Result<bool> {
    let is_nvswitch = |address: &String| {
        attribute(address, "class").starts_with(NVSWITCH_CLASS) && attribute(address, "vendor") == NVIDIA
    };
    Ok(all_addresses()?.iter().any(is_nvswitch))
}

/// Returns the domain, bus and device as `0000:01:00`, from any of the ways in which drivers write an address.
pub fn slot(address: &str) -> Option<String> {
    let (domain, rest) = address.trim().split('.').next()?.split_once(':')?;
    Some(format!("{:04x}:{}", u32::from_str_radix(domain, 16).ok()?, rest.to_ascii_lowercase()))
}
