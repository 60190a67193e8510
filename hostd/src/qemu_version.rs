//! Reads QEMU's version, which decides what QEMU can do for a GPU.

use std::fmt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::command::run_command;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct QemuVersion {
    pub major: u32,
    pub minor: u32,
}

impl QemuVersion {
    /// The first release that offers PCIe atomics to a card, which ROCm needs.
    pub const WITH_PCIE_ATOMICS: Self = Self { major: 8, minor: 1 };
    /// Older releases put the GPUDirect clique's capability at an offset that Turing and later cards use, and then fail
    /// to start.
    pub const WITH_CLIQUES: Self = Self { major: 8, minor: 1 };

    /// The first release that can save the state of a virtio-fs device.
    pub const WITH_SAVED_SHARES: Self = Self { major: 8, minor: 2 };

    /// Runs `program --version`, which starts no machine and does not open /dev/kvm.
    pub fn of(program: &Path) -> Result<Self> {
        let printed = run_command(Command::new(program).arg("--version"), "")?;
        Self::parse(&printed)
            .with_context(|| format!("{} does not tell its version; reinstall qemu-system-x86", program.display()))
    }

    /// Reads `QEMU emulator version 7.2.22 (Debian 1:7.2+dfsg-7)`.
    fn parse(printed: &str) -> Option<Self> {
        let mut numbers = printed.split_once("version ")?.1.split(|c: char| !c.is_ascii_digit());
        Some(Self { major: numbers.next()?.parse().ok()?, minor: numbers.next()?.parse().ok()? })
    }
}

impl fmt::Display for QemuVersion {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "QEMU {}.{}", self.major, self.minor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_by_number() {
        let parse = |version| QemuVersion::parse(&format!("QEMU emulator version {version} (Debian 1:9.9)")).unwrap();
        assert!(parse("7.2.22") < QemuVersion::WITH_CLIQUES);
        assert!(parse("10.0.2") > QemuVersion::WITH_CLIQUES);
        assert_eq!(QemuVersion::parse("command not found"), None);
    }
}
