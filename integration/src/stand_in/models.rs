//! The cards that the stand-ins play.

const NVIDIA: u16 = 0x10de;
const GIB: u64 = 1024;

#[derive(Clone, Copy)]
pub struct Model {
    pub vendor: u16,
    pub device: u16,
    pub class: u16,
    pub audio_device: Option<u16>,
    /// The memory that the card's driver reports, which is less than the card's name says.
    pub memory_mib: u64,
    /// The sizes of the card's 64-bit BARs, which lead nowhere.
    pub wide_bars_mib: &'static [u64],
    /// Whether a 32-bit BAR reaches all of its memory without a driver.
    pub has_bar_to_memory: bool,
    /// What NVIDIA's first register says about the chip.
    pub chip: u32,
    /// Whether the hardware clears all memory after a reset.
    pub clears_memory: bool,
    /// The ECC mode with which the card leaves the factory.
    pub ecc: Option<bool>,
    pub needs_fabric_manager: bool,
    /// A reset of one card of a hive restarts the others too.
    pub is_in_hive: bool,
}

impl Model {
    pub(super) fn functions(&self) -> usize {
        1 + usize::from(self.audio_device.is_some())
    }
}

pub const A6000: Model = Model {
    vendor: NVIDIA,
    device: 0x2230,
    class: 0x0300,
    audio_device: Some(0x1aef),
    memory_mib: 49_140,
    wide_bars_mib: &[256, 32],
    has_bar_to_memory: false,
    chip: 0xb720_00a1,
    clears_memory: false,
    ecc: Some(false),
    needs_fabric_manager: false,
    is_in_hive: false,
};

pub const RTX_5090: Model = Model {
    device: 0x2b85,
    audio_device: Some(0x22e8),
    memory_mib: 32_607,
    wide_bars_mib: &[32 * GIB, 32],
    chip: 0x1b20_00a1,
    ecc: None,
    ..A6000
};

pub const H100: Model = Model {
    device: 0x2330,
    class: 0x0302,
    audio_device: None,
    memory_mib: 81_559,
    wide_bars_mib: &[128 * GIB, 32],
    chip: 0x1800_00a1,
    clears_memory: true,
    ecc: Some(true),
    needs_fabric_manager: true,
    ..A6000
};

/// The A100 is the only card that remembers its MIG mode.
pub const A100: Model = Model {
    device: 0x20b5,
    memory_mib: 81_920,
    chip: 0x1700_00a1,
    clears_memory: false,
    needs_fabric_manager: false,
    ..H100
};

pub const NVSWITCH: Model =
    Model { device: 0x22a3, class: 0x0680, memory_mib: 0, wide_bars_mib: &[], chip: 0, ecc: None, ..H100 };

pub const MI300X: Model = Model {
    vendor: 0x1002,
    device: 0x74a1,
    class: 0x1200,
    audio_device: None,
    memory_mib: 196_224,
    wide_bars_mib: &[256 * GIB, 2],
    chip: 0,
    ecc: None,
    is_in_hive: true,
    ..A6000
};

/// This card's memory is tiny, so that a scrub through the BAR ends although every access is a message to this process.
pub const TINY_T4: Model = Model {
    device: 0x1eb8,
    memory_mib: 2,
    wide_bars_mib: &[],
    has_bar_to_memory: true,
    chip: 0x1640_00a1,
    needs_fabric_manager: false,
    ..H100
};

pub const RTX_PRO_6000: Model =
    Model { device: 0x2bb5, class: 0x0302, audio_device: None, memory_mib: 97_887, ecc: Some(true), ..RTX_5090 };
