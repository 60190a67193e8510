//! Reads values and PCI devices from sysfs, or from a copy of it. It changes nothing.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use gpucloud_api::gpu::PciIdentity;
use gpucloud_common::files::if_present;

pub const ROOT: &str = "/sys";
pub const VFIO_DRIVER: &str = "vfio-pci";
pub const NVIDIA: &str = "10de:";
pub const AMD: &str = "1002:";
/// The offset in config space at which the PCIe extended capabilities start.
pub const FIRST_EXTENDED_CAPABILITY: usize = 0x100;
/// The id of the capability "Device Serial Number".
pub const SERIAL_NUMBER_CAPABILITY: u32 = 3;
/// The two ports of the switch inside each Navi card.
const NAVI_SWITCH: [&str; 2] = ["1002:1478", "1002:1479"];

/// One PCI function.
#[derive(Debug, Clone, Default)]
pub struct Function {
    /// The function's directory, with links resolved, so that its ancestors are the bridges above the function.
    pub dir: PathBuf,
    pub address: String,
    /// The vendor and device id, such as `10de:2230`.
    pub id: String,
    /// The base class and the subclass.
    pub class: u16,
    pub driver: Option<String>,
    /// The IOMMU group.
    pub group: Option<String>,
}

pub fn device_dir(root: &Path, address: &str) -> PathBuf {
    root.join("bus/pci/devices").join(address)
}

/// Reads a file, without its trailing newline. Returns `None` if the file cannot be read.
pub fn read_value(dir: &Path, name: &str) -> Option<String> {
    Some(fs::read_to_string(dir.join(name)).ok()?.trim().to_owned())
}

pub fn read_number(dir: &Path, name: &str) -> Option<u32> {
    read_value(dir, name)?.parse().ok()
}

/// The last part of the link `name` in a device's directory.
pub fn link_name(dir: &Path, name: &str) -> Option<String> {
    Some(fs::read_link(dir.join(name)).ok()?.file_name()?.to_string_lossy().into_owned())
}

/// Returns the sorted names in a directory, or none if the directory cannot be read.
pub fn list_dir(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

/// Lists all PCI functions by address. A device that cannot be read, such as one that is being removed, is left out.
pub fn scan(root: &Path) -> io::Result<Vec<Function>> {
    let mut functions = Vec::new();
    for entry in if_present(fs::read_dir(device_dir(root, "")))?.into_iter().flatten() {
        functions.extend(Function::read(&entry?.path()));
    }
    functions.sort_by(|a, b| a.address.cmp(&b.address));
    Ok(functions)
}

impl Function {
    pub fn read(dir: &Path) -> Option<Self> {
        let hex = |name| u32::from_str_radix(read_value(dir, name)?.trim_start_matches("0x"), 16).ok();
        let id = format!("{:04x}:{:04x}", hex("vendor")?, hex("device")?);
        let class = hex("class")?;
        let dir = fs::canonicalize(dir).ok()?;
        Some(Self {
            address: dir.file_name()?.to_string_lossy().into_owned(),
            id,
            class: u16::try_from(class >> 8).ok()?,
            driver: link_name(&dir, "driver"),
            group: link_name(&dir, "iommu_group"),
            dir,
        })
    }

    /// Reads the ids by which the catalogue tells cards apart.
    pub fn identity(&self) -> PciIdentity {
        let hex = |name| u16::from_str_radix(read_value(&self.dir, name)?.trim_start_matches("0x"), 16).ok();
        let subsystem = hex("subsystem_vendor").zip(hex("subsystem_device"));
        PciIdentity {
            id: self.id.clone(),
            subsystem: subsystem.map(|(vendor, device)| format!("{vendor:04x}:{device:04x}")),
            revision: hex("revision").map(|revision| format!("{revision:02x}")),
        }
    }

    /// Whether the class is VGA, 3D, other display, or accelerator, which is the class of AMD's Instinct cards.
    pub fn has_gpu_class(&self) -> bool {
        matches!(self.class, 0x0300 | 0x0302 | 0x0380 | 0x1200)
    }

    /// Only class 0604 counts as a bridge. NVSwitches have class 0680.
    pub fn is_bridge(&self) -> bool {
        self.class == 0x0604
    }

    pub fn is_nvswitch(&self) -> bool {
        self.class == 0x0680 && self.id.starts_with(NVIDIA)
    }

    pub fn is_virtual(&self) -> bool {
        self.dir.join("physfn").is_symlink()
    }

    /// The address without its function number.
    pub fn slot(&self) -> &str {
        self.address.split('.').next().unwrap_or_default()
    }

    pub fn numa_node(&self) -> Option<u32> {
        read_number(&self.dir, "numa_node")
    }

    /// Lists the bridges above this function, nearest first.
    pub fn bridges(&self) -> Vec<Self> {
        self.dir.ancestors().skip(1).map_while(Self::read).collect()
    }

    /// Returns the upstream port of the outermost PCIe switch above this function.
    pub fn switch(&self) -> Option<String> {
        let mut bridges = self.bridges();
        bridges.retain(|bridge| !NAVI_SWITCH.contains(&bridge.id.as_str()));
        // Below a switch there are at least three bridges: the switch's downstream and upstream ports, and a root port.
        if bridges.len() >= 3 { Some(bridges[bridges.len() - 2].address.clone()) } else { None }
    }

    /// Returns the width of the narrowest link on the way to the CPU, and the widest link that the card supports.
    pub fn link_widths(&self) -> Option<(u32, u32)> {
        let width = |function: &Self, name| read_number(&function.dir, name).filter(|lanes| (1..=32).contains(lanes));
        let bridges = self.bridges();
        let edge = bridges.iter().find(|bridge| bridge.id == NAVI_SWITCH[0]).unwrap_or(self);
        let narrowest = bridges.iter().chain([self]).filter_map(|hop| width(hop, "current_link_width")).min();
        narrowest.zip(width(edge, "max_link_width"))
    }

    /// Returns the path to this function from the root bus. It has no bus numbers, which change when other cards come
    /// and go.
    pub fn place(&self) -> String {
        let hops: Vec<_> = [self.clone()].into_iter().chain(self.bridges()).collect();
        let root_bus = hops.last().and_then(|top| top.address.rsplit_once(':')).unwrap_or_default().0;
        let devices = hops.iter().rev().map(|hop| hop.address.rsplit(':').next().unwrap_or_default());
        [root_bus].into_iter().chain(devices).collect::<Vec<_>>().join("/")
    }

    /// Reads the start of the config space. Only root can read beyond the first 64 bytes.
    pub fn config(&self, length: u64) -> Vec<u8> {
        let mut bytes = Vec::new();
        File::open(self.dir.join("config")).and_then(|file| file.take(length).read_to_end(&mut bytes)).ok();
        bytes
    }

    /// Whether the config space reads as all ones.
    ///
    /// The id files in sysfs are cached, and a virtual function's ids are all ones anyway, so this reads beyond the
    /// ids.
    pub fn is_off_the_bus(&self) -> bool {
        let header = self.config(16);
        !header.is_empty() && header.iter().all(|byte| *byte == 0xff)
    }

    /// Reads the PCIe capability "Device Serial Number".
    pub fn serial(&self) -> Option<String> {
        let config = self.config(4096);
        let word = |at: usize| Some(u32::from_le_bytes(*config.get(at..)?.first_chunk()?));
        let next =
            |at: &usize| Some((word(*at)? >> 20) as usize & !3).filter(|next| *next >= FIRST_EXTENDED_CAPABILITY);
        let mut capabilities = std::iter::successors(Some(FIRST_EXTENDED_CAPABILITY), next).take(480);
        let at = capabilities.find(|at| word(*at).is_some_and(|header| header & 0xffff == SERIAL_NUMBER_CAPABILITY))?;
        let serial = u64::from(word(at + 8)?) << 32 | u64::from(word(at + 4)?);
        if serial == 0 || serial == u64::MAX { None } else { Some(format!("{serial:016x}")) }
    }

    /// Returns how many address bits the function's IOMMU translates. Only Intel's IOMMUs tell, in bits 16 to 21 of a
    /// register.
    pub fn iommu_address_bits(&self) -> Option<u32> {
        let capabilities = u64::from_str_radix(&read_value(&self.dir, "iommu/intel-iommu/cap")?, 16).ok()?;
        Some((capabilities >> 16 & 0x3f) as u32 + 1)
    }

    /// Returns the total size of the function's six BARs.
    pub fn bars_mib(&self) -> u64 {
        let size = |line: &str| {
            let mut numbers = line.split_whitespace().map(|hex| u64::from_str_radix(hex.trim_start_matches("0x"), 16));
            let start = numbers.next()?.ok()?;
            let end = numbers.next()?.ok()?;
            end.checked_sub(start).filter(|size| *size > 0).map(|size| (size >> 20) + 1)
        };
        read_value(&self.dir, "resource").unwrap_or_default().lines().take(6).filter_map(size).sum()
    }
}
