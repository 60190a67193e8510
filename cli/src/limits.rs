//! The flags that limit a VM's traffic and disks.

use clap::Args;
use gpucloud_api::units::{format_mib, parse_mbit, parse_mib};
use gpucloud_api::v1::IoLimits;
use gpucloud_api::{Invalid, invalid};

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

fn or_none(text: &str, parse: fn(&str) -> Result<u32, Invalid>) -> Result<u32, Invalid> {
    if text.trim().eq_ignore_ascii_case("none") { Ok(0) } else { parse(text.trim().trim_end_matches("/s")) }
}

fn parse_count(text: &str) -> Result<u32, Invalid> {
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
