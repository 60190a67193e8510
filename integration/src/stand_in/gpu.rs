//! How a stand-in card behaves: it is busy after a reset, it keeps its modes, and its memory survives.
//!
//! Besides NVIDIA's registers, BAR 0 has a block of registers of our own, through which the stand-in driver in the
//! guest (`recipes/stand-in`) works with the card.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::Model;
use super::firmware::Firmware;
use super::memory::Memory;

/// These times are in real time. The rig's clock runs at a quarter of that speed.
const FIRMWARE_BOOT_TIME: Duration = Duration::from_secs(4);
const BUSY_TIME: Duration = Duration::from_secs(8);

/// A read of a register that the chip does not have returns this value.
const NO_SUCH_REGISTER: u32 = 0xbadf_5040;
const HOPPER: u32 = 0x18;
const BLACKWELL_GB20X: u32 = 0x1b;

/// The registers of the stand-in driver.
const READY: u64 = 0xf0_0000;
const MEMORY_MIB: u64 = 0xf0_0004;
const NEEDS_FABRIC: u64 = 0xf0_0008;
const ECC_CURRENT: u64 = 0xf0_000c;
const ECC_PENDING: u64 = 0xf0_0010;
const CONFIDENTIAL: u64 = 0xf0_0014;
const MIG: u64 = 0xf0_0018;
const ADDRESS: u64 = 0xf0_0020;
const LENGTH: u64 = 0xf0_0028;
const VALUE: u64 = 0xf0_0030;
const COMMAND: u64 = 0xf0_0034;
const RESULT: u64 = 0xf0_0038;
const FILL: u32 = 1;
const NO_ECC: u32 = 2;

pub struct Gpu {
    pub model: Model,
    pub memory: Memory,
    pub resets: u32,
    /// How many of the resets came before the firmware had finished with the previous reset.
    pub resets_while_busy: u32,
    pub ecc: Option<bool>,
    /// This ECC mode takes effect at the next reset.
    pub pending_ecc: Option<bool>,
    pub is_confidential: bool,
    pub firmware: Firmware,
    pub mig: bool,
    restarted_at: Instant,
    reset_at: Instant,
    arguments: HashMap<u64, u32>,
}

impl Gpu {
    pub(super) fn new(model: &Model) -> Self {
        Self {
            model: *model,
            memory: Memory::zeroed(),
            resets: 0,
            resets_while_busy: 0,
            ecc: model.ecc,
            pending_ecc: model.ecc,
            is_confidential: false,
            firmware: Firmware::default(),
            mig: false,
            restarted_at: Instant::now(),
            reset_at: Instant::now(),
            arguments: HashMap::new(),
        }
    }

    pub(super) fn reset(&mut self) {
        self.resets += 1;
        self.resets_while_busy += u32::from(self.reset_at.elapsed() < BUSY_TIME);
        self.reset_at = Instant::now();
        self.ecc = self.pending_ecc;
        self.is_confidential = self.firmware.wants_confidential_mode();
        if self.model.clears_memory {
            self.memory = Memory::zeroed();
        }
        self.restart_firmware();
    }

    pub(super) fn restart_firmware(&mut self) {
        self.restarted_at = Instant::now();
    }

    fn is_busy(&self) -> bool {
        self.restarted_at.elapsed() < BUSY_TIME
    }

    fn argument(&self, register: u64) -> u32 {
        self.arguments.get(&register).copied().unwrap_or(0)
    }

    fn wide_argument(&self, register: u64) -> u64 {
        u64::from(self.argument(register + 4)) << 32 | u64::from(self.argument(register))
    }

    pub(super) fn read(&mut self, bar: usize, offset: u64) -> u32 {
        let ecc_number = |mode: Option<bool>| mode.map_or(NO_ECC, u32::from);
        match offset {
            _ if bar == 1 && offset >= self.model.memory_mib << 20 => NO_SUCH_REGISTER,
            _ if bar == 1 => self.memory.read(offset),
            READY => (!self.is_busy()).into(),
            MEMORY_MIB => self.model.memory_mib as u32,
            NEEDS_FABRIC => self.model.needs_fabric_manager.into(),
            ECC_CURRENT => ecc_number(self.ecc),
            ECC_PENDING => ecc_number(self.pending_ecc),
            CONFIDENTIAL => self.is_confidential.into(),
            MIG => self.mig.into(),
            RESULT => self.argument(RESULT),
            _ => self.read_nvidia_register(offset),
        }
    }

    fn read_nvidia_register(&mut self, offset: u64) -> u32 {
        let has_booted = self.restarted_at.elapsed() >= FIRMWARE_BOOT_TIME;
        let once_booted = |value: u32| if has_booted { value } else { 0 };
        let has_cleared = u32::from(!self.is_busy());
        match (self.model.chip >> 24 & 0x1f, offset) {
            (BLACKWELL_GB20X, _) if !has_booted => u32::MAX,
            (_, 0) => self.model.chip,
            (BLACKWELL_GB20X, 0xad_00bc) | (HOPPER, 0x2_00bc) => once_booted(0xff),
            (BLACKWELL_GB20X, 0x8a_004c) => has_cleared,
            (BLACKWELL_GB20X, 0x590) | (HOPPER, 0x11_82cc) => self.is_confidential.into(),
            (BLACKWELL_GB20X | HOPPER, 0x8f_0000..0x90_0000) => self.firmware.read(offset),
            (BLACKWELL_GB20X | HOPPER, 0x11_8234) | (BLACKWELL_GB20X, 0x10_0b20) => NO_SUCH_REGISTER,
            (_, 0x11_8234) => once_booted(0x3ff),
            (_, 0x1404) => u32::from(self.mig) << 15,
            (_, 0x10_0b20) => has_cleared,
            (_, 0x9a_0470) if !self.is_confidential => (self.ecc == Some(true)).into(),
            _ => NO_SUCH_REGISTER,
        }
    }

    pub(super) fn write(&mut self, bar: usize, offset: u64, value: u32) {
        match offset {
            // The hardware's own clear wipes out whatever is written while it runs.
            _ if bar == 1 && self.is_busy() => {}
            _ if bar == 1 => self.memory.fill(offset..offset + 4, value),
            0x8f_0000..0x90_0000 => self.firmware.write(offset, value),
            ECC_PENDING => self.pending_ecc = self.pending_ecc.and(Some(value == 1)),
            MIG => self.mig = value == 1,
            COMMAND => self.run_command(value),
            _ => drop(self.arguments.insert(offset, value)),
        }
    }

    fn run_command(&mut self, command: u32) {
        let start = self.wide_argument(ADDRESS);
        let range = start..start + self.wide_argument(LENGTH);
        if command != FILL {
            let differs = !self.memory.is_all(range, self.argument(VALUE));
            self.arguments.insert(RESULT, differs.into());
        } else if !self.is_busy() {
            self.memory.fill(range, self.argument(VALUE));
        }
    }
}
