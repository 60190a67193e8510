//! What a charge costs.

use gpucloud_common::money::{DISK_MONTH_S, scaled};

use crate::v1::Charge;

impl Charge {
    pub fn is_for_disk(&self) -> bool {
        self.gpus == 0
    }

    /// What it has so many of, and how many of those for a second its price buys.
    pub fn quantity(&self) -> (u64, u64) {
        if self.is_for_disk() { (self.disk_mib.into(), 1024 * DISK_MONTH_S) } else { (self.gpus.into(), 3600) }
    }

    pub fn cost_of(&self, seconds: u64) -> i64 {
        let (count, for_the_price) = self.quantity();
        scaled(self.price_micros, count.saturating_mul(seconds), for_the_price)
    }
}
