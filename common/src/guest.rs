//! The network addresses, defaults and shutdown times that are the same for every guest, on any host.

use std::net::Ipv4Addr;
use std::time::Duration;

pub const DEFAULT_IMAGE: &str = "base";
pub const SSH_USER: &str = "cloud";

/// Each tenant has this same range, on a network of its own.
pub const NETWORK: Ipv4Addr = Ipv4Addr::new(10, 200, 0, 0);
pub const PREFIX_LENGTH: u8 = 16;
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 200, 0, 1);
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(10, 200, 0, 2);
pub const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 200, 0, 10);
pub const LAST_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 200, 255, 254);
/// Of 1,500 bytes, VXLAN takes 50 and WireGuard up to 80.
pub const MTU: u32 = 1370;

pub fn is_private(address: Ipv4Addr) -> bool {
    (address.to_bits() ^ NETWORK.to_bits()).leading_zeros() >= PREFIX_LENGTH.into()
}

/// A guest that is stopped has this long between the power button and the kill.
pub const STOP_GRACE_MS: i64 = 60_000;
/// A guest that is about to be killed gets at most this long to write out its volumes and shares.
pub const FLUSH_TIME_MS: i64 = 30_000;

/// Returns the last part of a spot notice, between the power button and the kill.
pub fn shutdown_time(notice: Duration) -> Duration {
    (notice / 2).min(Duration::from_secs(30))
}

/// A host gives up an attempt to suspend a VM within this time, unless the VM has let go of its GPUs.
pub const MAX_SUSPEND_WAIT_MS: i64 = 900_000;

/// Returns the most disk space that a VM's saved memory can take, with the state of its devices and the file's framing.
pub fn max_saved_mib(memory_mib: u32) -> u32 {
    memory_mib.saturating_add(memory_mib / 128 + 64)
}

/// A VM is told this long before its maximum duration ends, or halfway through a shorter duration.
pub const MAX_EXPIRY_NOTICE_S: u32 = 300;
