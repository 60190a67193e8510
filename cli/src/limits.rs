//! The flags that limit a VM's bandwidth, disk speed and running time. `vm`, `job`, `node-pool` and `tenant` share
//! them.

use std::time::Duration;

use clap::Args;
use gpucloud_api::v1::{self, IoLimits};
use gpucloud_common::units::{format_duration, format_mib, parse_duration, parse_mbit, parse_mib};
use gpucloud_common::{Invalid, invalid};

use crate::flags::{self, parse_count, parse_or_none};

#[derive(Args)]
pub struct LimitFlags {
    /// Limit a VM's network bandwidth in each direction, such as 500mbit or 10gbit; `none` removes the limit
    #[arg(long, value_name = "RATE", value_parser = |text: &str| parse_or_none(text, parse_mbit))]
    net_limit: Option<u32>,
    /// Limit the bytes that a VM reads and writes on its disks each second, such as 200M; `none` removes the limit
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| parse_or_none(text, parse_mib))]
    disk_limit: Option<u32>,
    /// Limit a VM's disk operations each second; `none` removes the limit
    #[arg(long, value_name = "N", value_parser = |text: &str| parse_or_none(text, parse_count))]
    iops_limit: Option<u32>,
}

#[derive(Args)]
pub struct TimeoutFlags {
    /// Stop a VM, after a warning, once it has had no GPU use, no other work and no SSH activity for this long; `none`
    /// removes the timeout
    #[arg(long, value_name = "DURATION", value_parser = |text: &str| parse_or_none(text, parse_seconds))]
    idle_timeout: Option<u32>,
    /// Stop a VM, after a warning, this long after it starts; `none` removes the limit
    #[arg(long, value_name = "DURATION", value_parser = |text: &str| parse_or_none(text, parse_seconds))]
    max_duration: Option<u32>,
}

impl TimeoutFlags {
    pub fn to_api(&self) -> Option<v1::Timeouts> {
        flags::unless_default(v1::Timeouts { idle_timeout_s: self.idle_timeout, max_duration_s: self.max_duration })
    }
}

pub fn describe_timeouts(timeouts: Option<v1::Timeouts>) -> String {
    let v1::Timeouts { idle_timeout_s, max_duration_s } = timeouts.unwrap_or_default();
    let mut parts = Vec::new();
    for (seconds, label) in [(idle_timeout_s, "idle"), (max_duration_s, "in all")] {
        if let Some(seconds) = seconds {
            parts.push(format!("{} {label}", format_duration(Duration::from_secs(seconds.into()))));
        }
    }
    parts.join(", ")
}

fn parse_seconds(text: &str) -> Result<u32, Invalid> {
    match parse_duration(text)?.as_secs() as u32 {
        0 => Err(invalid!("give at least 1s, or none")),
        seconds => Ok(seconds),
    }
}

impl LimitFlags {
    pub fn to_api(&self) -> Option<IoLimits> {
        let limits =
            IoLimits { net_mbit_per_s: self.net_limit, disk_mib_per_s: self.disk_limit, disk_iops: self.iops_limit };
        flags::unless_default(limits)
    }
}

pub fn describe_limits(limits: Option<IoLimits>) -> String {
    let limits = limits.unwrap_or_default();
    let parts = [
        limits.net_mbit_per_s.map(|rate| format!("network {rate}mbit")),
        limits.disk_mib_per_s.map(|rate| format!("disk {}/s", format_mib(rate))),
        limits.disk_iops.map(|rate| format!("{rate} IOPS")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
