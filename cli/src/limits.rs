//! The flags that limit a VM's traffic, its disks and its time.

use std::time::Duration;

use clap::Args;
use gpucloud_api::v1::{self, IoLimits};
use gpucloud_common::units::{format_duration, format_mib, parse_duration, parse_mbit, parse_mib};
use gpucloud_common::{Invalid, invalid};

#[derive(Args)]
pub struct Limits {
    /// A VM's bandwidth in each direction, such as 500mbit or 10gbit; none undoes it
    #[arg(long, value_name = "RATE", value_parser = |text: &str| or_none(text, parse_mbit))]
    net_limit: Option<u32>,
    /// What a VM reads and writes on its disks in a second, such as 200M; none undoes it
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| or_none(text, parse_mib))]
    disk_limit: Option<u32>,
    /// A VM's disk operations in a second; none undoes it
    #[arg(long, value_name = "N", value_parser = |text: &str| or_none(text, parse_count))]
    iops_limit: Option<u32>,
}

#[derive(Args)]
pub struct Timeouts {
    /// Stop a VM, after a warning, once it has had no GPU use, no other work and no SSH activity for this long; none undoes it
    #[arg(long, value_name = "DURATION", value_parser = |text: &str| or_none(text, parse_seconds))]
    idle_timeout: Option<u32>,
    /// Stop a VM, after a warning, this long after its start; none undoes it
    #[arg(long, value_name = "DURATION", value_parser = |text: &str| or_none(text, parse_seconds))]
    max_duration: Option<u32>,
}

impl Timeouts {
    pub fn given(&self) -> Option<v1::Timeouts> {
        Some(v1::Timeouts { idle_timeout_s: self.idle_timeout, max_duration_s: self.max_duration })
            .filter(|it| *it != Default::default())
    }
}

pub fn describe_timeouts(timeouts: Option<v1::Timeouts>) -> String {
    let v1::Timeouts { idle_timeout_s, max_duration_s } = timeouts.unwrap_or_default();
    let shown = |(what, seconds): (&str, Option<u32>)| {
        Some(format!("{} {what}", format_duration(Duration::from_secs(seconds?.into()))))
    };
    [("idle", idle_timeout_s), ("in all", max_duration_s)].into_iter().filter_map(shown).collect::<Vec<_>>().join(", ")
}

fn parse_seconds(text: &str) -> Result<u32, Invalid> {
    Some(parse_duration(text)?.as_secs() as u32)
        .filter(|seconds| *seconds > 0)
        .ok_or_else(|| invalid!("give at least 1s, or none"))
}

/// `none` is 0.
pub fn or_none(text: &str, parse: fn(&str) -> Result<u32, Invalid>) -> Result<u32, Invalid> {
    if text.trim().eq_ignore_ascii_case("none") { Ok(0) } else { parse(text.trim().trim_end_matches("/s")) }
}

pub fn parse_count(text: &str) -> Result<u32, Invalid> {
    text.parse().map_err(|_| invalid!("expected a whole number, or none"))
}

impl Limits {
    pub fn given(&self) -> Option<IoLimits> {
        let limits =
            IoLimits { net_mbit_per_s: self.net_limit, disk_mib_per_s: self.disk_limit, disk_iops: self.iops_limit };
        Some(limits).filter(|limits| *limits != IoLimits::default())
    }
}

pub fn describe(limits: Option<IoLimits>) -> String {
    let limits = limits.unwrap_or_default();
    let parts = [
        limits.net_mbit_per_s.map(|rate| format!("network {rate}mbit")),
        limits.disk_mib_per_s.map(|rate| format!("disk {}/s", format_mib(rate))),
        limits.disk_iops.map(|rate| format!("{rate} IOPS")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
