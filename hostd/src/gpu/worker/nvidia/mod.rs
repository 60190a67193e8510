//! Reads from an NVIDIA card's registers, without a driver, whether the card has finished starting and which modes it
//! is in.
//!
//! The addresses are those that NVIDIA's gpu-admin-tools and open kernel modules use. Cards before Turing have none.

mod security_processor;

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use self::security_processor::SecurityProcessor;
use super::access::{Mapping, OpenCard};

/// NVIDIA's own tools wait 5 to 10 s for each stage.
const TIMEOUT: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const REGISTER_BYTES: usize = 16 << 20;

const CHIP_ID: usize = 0;
const ECC_MODE: usize = 0x9a_0470;
/// Only the GA100 has this register, since no other chip remembers its MIG mode.
const MIG_MODE: usize = 0x1404;

/// The settings that outlast a reset.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Modes {
    /// `None` if the card does not show it.
    pub ecc: Option<bool>,
    pub mig: bool,
    /// Confidential computing, in any of its forms. An ordinary VM cannot use such a card.
    pub confidential: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Chip {
    BeforeTuring,
    Ga100,
    TuringToAda,
    Hopper,
    BlackwellGb10x,
    BlackwellGb20x,
    Unknown,
}

impl Chip {
    fn of(id: u32) -> Self {
        let architecture = (id >> 8 & 1) << 5 | id >> 24 & 0x1f;
        let implementation = id >> 20 & 0xf;
        match architecture {
            ..0x16 => Self::BeforeTuring,
            0x17 if implementation == 0 => Self::Ga100,
            0x16 | 0x17 | 0x19 => Self::TuringToAda,
            0x18 => Self::Hopper,
            0x1a => Self::BlackwellGb10x,
            0x1b => Self::BlackwellGb20x,
            _ => Self::Unknown,
        }
    }

    /// Lists the registers that show the card's start, each with the value that it must reach. First the firmware
    /// boots, and then the memory is cleared.
    fn startup_registers(self) -> &'static [(usize, u32)] {
        match self {
            Self::Ga100 | Self::TuringToAda => &[(0x11_8234, 0x3ff), (0x10_0b20, 1)],
            Self::Hopper => &[(0x2_00bc, 0xff), (0x10_0b20, 1)],
            Self::BlackwellGb10x => &[(0x2_00bc, 0xff), (0x8a_004c, 1)],
            Self::BlackwellGb20x => &[(0xad_00bc, 0xff), (0x8a_004c, 1)],
            Self::BeforeTuring | Self::Unknown => &[],
        }
    }
}

/// Returns whether the condition came true in time.
fn wait_until(mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        sleep(POLL_INTERVAL);
    }
    true
}

/// Returns `None` for a register that is missing or locked. Such a register reads as all ones, or as an error code that
/// starts with 0xbad.
fn read_if_open(registers: &Mapping, offset: usize) -> Option<u32> {
    Some(registers.read::<u32>(offset)).filter(|value| *value != u32::MAX && value >> 20 != 0xbad)
}

/// After a reset Blackwell walls off its BARs, and says so in a capability of NVIDIA's own (a DVSEC with the id 0).
fn has_firewall_up(card: &OpenCard) -> bool {
    const FIRST_EXTENDED_CAPABILITY: u64 = 0x100;
    const VENDOR_SPECIFIC: u32 = 0x23;
    const FIREWALL: u32 = 1 << 20;
    let next = |at: &u64| Some(u64::from(card.read_config(*at)? >> 20 & !3)).filter(|next| *next != 0);
    let shows_firewall = |at: u64| {
        let is_nvidias =
            card.read_config(at)? & 0xffff == VENDOR_SPECIFIC && card.read_config(at + 4)? & 0xffff == 0x10de;
        Some(is_nvidias && card.read_config(at + 8)? & (FIREWALL | 0xffff) == FIREWALL)
    };
    // A damaged list may be a loop, and no list can be longer than this.
    let mut capabilities = std::iter::successors(Some(FIRST_EXTENDED_CAPABILITY), next).take(480);
    capabilities.any(|at| shows_firewall(at) == Some(true))
}

pub struct NvidiaCard {
    registers: Mapping,
    chip: Chip,
    /// The card has booted its firmware and cleared its memory, or is not known to do either.
    pub is_ready: bool,
}

impl NvidiaCard {
    /// Waits for the card to finish starting after a reset. `None` if it shows no registers.
    pub fn wait_until_started(card: &OpenCard) -> Result<Option<Self>> {
        if card.bar_sizes().first().is_none_or(|bytes| *bytes < REGISTER_BYTES) {
            return Ok(None);
        }
        let registers = card.map_registers().context("cannot map its registers")?;
        let answers = wait_until(|| !has_firewall_up(card) && read_if_open(&registers, CHIP_ID).is_some());
        let chip = if answers { Chip::of(registers.read(CHIP_ID)) } else { Chip::Unknown };
        let mut card = Self { registers, chip, is_ready: answers };
        for (offset, value) in chip.startup_registers() {
            card.is_ready = wait_until(|| card.registers.read::<u32>(*offset) == *value);
            // Confidential mode locks the other registers, and the card must be reset again anyway.
            if !card.is_ready || card.is_confidential() {
                break;
            }
        }
        Ok(Some(card))
    }

    fn has_bits(&self, offset: usize, mask: u32) -> Option<bool> {
        read_if_open(&self.registers, offset).map(|value| value & mask != 0)
    }

    fn is_confidential(&self) -> bool {
        // The lowest two bits are confidential computing and its developer mode. 0x20 is Hopper's protected PCIe.
        let mode = match self.chip {
            Chip::Hopper => self.has_bits(0x11_82cc, 0x23),
            Chip::BlackwellGb10x | Chip::BlackwellGb20x => self.has_bits(0x590, 0x3),
            _ => None,
        };
        mode == Some(true)
    }

    pub fn modes(&self) -> Modes {
        if !self.is_ready || self.chip.startup_registers().is_empty() {
            return Modes::default();
        }
        if self.is_confidential() {
            return Modes { confidential: true, ..Modes::default() };
        }
        Modes {
            ecc: self.has_bits(ECC_MODE, 1),
            mig: self.chip == Chip::Ga100 && self.has_bits(MIG_MODE, 1 << 15) == Some(true),
            confidential: false,
        }
    }

    /// The change takes effect at the card's next reset.
    pub fn turn_off_confidential_mode(&self) -> Result<()> {
        const DEVELOPER_MODE: u32 = 6;
        const CONFIDENTIAL_MODE: u32 = 8;
        const REGISTER_LOCK: u32 = 10;
        const PROTECTED_PCIE: u32 = 45;
        // Developer mode without confidential mode is an invalid state, so it goes first.
        let mut settings = vec![DEVELOPER_MODE, CONFIDENTIAL_MODE];
        if self.chip == Chip::Hopper {
            settings.insert(0, REGISTER_LOCK);
            // Older firmware does not have this setting, and then cannot be in that mode either.
            if self.has_bits(0x11_82cc, 0x20) == Some(true) {
                settings.push(PROTECTED_PCIE);
            }
        }
        let processor = SecurityProcessor { registers: &self.registers, has_mailbox: self.chip != Chip::Hopper };
        settings.into_iter().try_for_each(|setting| processor.turn_off(setting))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chip_is_known_by_its_first_register() {
        for (card, id, chip) in [
            ("V100", 0x1400_00a1, Chip::BeforeTuring),
            ("T4", 0x1640_00a1, Chip::TuringToAda),
            ("A100", 0x1700_00a1, Chip::Ga100),
            ("A10", 0xb720_00a1, Chip::TuringToAda),
            ("L40S", 0x1920_00a1, Chip::TuringToAda),
            ("H100", 0x1800_00a1, Chip::Hopper),
            ("a later one", 0x1600_01a1, Chip::Unknown),
        ] {
            assert_eq!(Chip::of(id), chip, "{card}");
        }
    }
}
