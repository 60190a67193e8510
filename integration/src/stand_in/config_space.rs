//! The PCI configuration space of one function of a stand-in card: its ids, its BARs and its function reset.

use super::Model;

const SIZE: usize = 256;
const COMMAND: usize = 0x04;
const FIRST_BAR: usize = 0x10;
const EXPRESS_CAPABILITY: usize = 0x60;
const DEVICE_CONTROL: usize = EXPRESS_CAPABILITY + 8;
const START_FUNCTION_RESET: u32 = 1 << 15;
const PREFETCHABLE_64_BIT: u64 = 0xc;
/// The size of the 32-bit BAR that reaches the memory. As on a real card, this BAR is the largest, and is larger than
/// the memory.
const MEMORY_BAR_BYTES: u64 = 32 << 20;
const AUDIO_CLASS: u16 = 0x0403;

#[derive(PartialEq, Eq)]
pub enum Effect {
    None,
    Reset,
}

pub struct ConfigSpace {
    bytes: [u8; SIZE],
    /// The bits that a write can change.
    writable: [u8; SIZE],
    model: Model,
    is_audio: bool,
}

impl ConfigSpace {
    /// The 64-bit BARs appear only at the first reset. QEMU looks at the BARs once before that, and can forward only
    /// 32-bit BARs. So a 64-bit BAR has its real size and leads nowhere, like that of a card without its driver.
    pub fn new(model: &Model, function: usize) -> Self {
        let mut config = Self { bytes: [0; SIZE], writable: [0; SIZE], model: *model, is_audio: function > 0 };
        config.define_all_but_wide_bars();
        config
    }

    pub fn reset(&mut self) {
        self.define_all_but_wide_bars();
        if self.is_audio {
            return;
        }
        for (index, mib) in self.model.wide_bars_mib.iter().enumerate() {
            self.define(FIRST_BAR + 4 + 8 * index, 8, PREFETCHABLE_64_BIT, !((mib << 20) - 1));
        }
    }

    fn define_all_but_wide_bars(&mut self) {
        let model = self.model;
        let (device, class) = match model.audio_device {
            Some(device) if self.is_audio => (device, AUDIO_CLASS),
            _ => (model.device, model.class),
        };
        self.define(0x00, 4, u64::from(device) << 16 | u64::from(model.vendor), 0);
        // The status says that there is a list of capabilities.
        self.define(COMMAND, 4, 0x0010_0000, 0x0507);
        self.define(0x0a, 2, class.into(), 0);
        self.define(0x0e, 1, if model.functions() > 1 { 0x80 } else { 0 }, 0);
        self.define(0x2c, 2, model.vendor.into(), 0);
        self.define(0x34, 1, EXPRESS_CAPABILITY as u64, 0);
        // The function is a PCI Express endpoint of version 2, with a link of 16 GT/s and 16 lanes. Only the GPU has a
        // function reset.
        self.define(EXPRESS_CAPABILITY, 4, 0x0002_0010, 0);
        self.define(EXPRESS_CAPABILITY + 4, 4, u64::from(!self.is_audio) << 28, 0);
        self.define(DEVICE_CONTROL, 2, 0, 0x7fff);
        self.define(EXPRESS_CAPABILITY + 0x0c, 4, 0x104, 0);
        self.define(EXPRESS_CAPABILITY + 0x12, 2, 0x104, 0);

        let register_bytes: u64 = if self.is_audio { 16 << 10 } else { 16 << 20 };
        self.define(FIRST_BAR, 4, 0, !(register_bytes - 1));
        if model.has_bar_to_memory && !self.is_audio {
            self.define(FIRST_BAR + 4, 4, 0, !(MEMORY_BAR_BYTES - 1));
        }
    }

    fn define(&mut self, offset: usize, length: usize, value: u64, writable: u64) {
        self.bytes[offset..][..length].copy_from_slice(&value.to_le_bytes()[..length]);
        self.writable[offset..][..length].copy_from_slice(&writable.to_le_bytes()[..length]);
    }

    pub fn read(&self, offset: usize, length: usize) -> u32 {
        self.bytes[offset..][..length].iter().rev().fold(0, |value, byte| value << 8 | u32::from(*byte))
    }

    pub fn write(&mut self, offset: usize, value: u32, length: usize) -> Effect {
        if offset == DEVICE_CONTROL && value & START_FUNCTION_RESET != 0 {
            self.reset();
            return Effect::Reset;
        }
        for (at, new) in (offset..offset + length).zip(value.to_le_bytes()) {
            self.bytes[at] = self.bytes[at] & !self.writable[at] | new & self.writable[at];
        }
        Effect::None
    }

    /// Turns an address on the bus into the number of a 32-bit BAR and an offset in it.
    pub fn decode(&self, address: u64) -> (usize, u64) {
        let start_of = |bar: usize| u64::from(self.read(FIRST_BAR + 4 * bar, 4) & !0xf);
        let memory = start_of(1)..start_of(1) + MEMORY_BAR_BYTES;
        let bar = usize::from(self.model.has_bar_to_memory && memory.contains(&address));
        (bar, address.wrapping_sub(start_of(bar)))
    }
}
