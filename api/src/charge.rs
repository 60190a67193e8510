//! Computes what a charge for GPUs or for disk space costs over time.

use gpucloud_common::money::{DISK_MONTH_S, scaled};

use crate::v1::Charge;

impl Charge {
    pub fn is_for_disk(&self) -> bool {
        self.gpus == 0
    }

    /// Returns the number of units in use (GPUs, or MiB of disk), and the number of unit-seconds that the price buys.
    pub fn quantity(&self) -> (u64, u64) {
        if self.is_for_disk() { (self.disk_mib.into(), 1024 * DISK_MONTH_S) } else { (self.gpus.into(), 3600) }
    }

    /// Returns the cost of this many seconds, in millionths of the currency.
    pub fn cost_of(&self, seconds: u64) -> i64 {
        let (units, unit_seconds_per_price) = self.quantity();
        scaled(self.price_micros, units.saturating_mul(seconds), unit_seconds_per_price)
    }
}
