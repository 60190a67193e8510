//! The attributes that limit a VM's bandwidth, disk speed and running time. VMs, node pools and tenants share them.

use gpucloud_api::v1::{IoLimits, Timeouts};
use gpucloud_common::spec::MIN_IDLE_TIMEOUT_S;
use gpucloud_common::units::GIB;

use crate::kind::Kind;
use crate::object;
use crate::schema::{Attribute, optional};
use crate::value::Object;

pub const TIMEOUT_NAMES: [&str; 2] = ["idle_timeout", "max_duration"];

pub fn attributes() -> [Attribute; 5] {
    [
        optional("net_limit", Kind::Rate, "Limits a VM's network bandwidth in each direction, such as `500mbit`."),
        optional(
            "disk_limit",
            Kind::Size(1..=GIB * GIB),
            "Limits the bytes that a VM reads and writes on its disks each second, such as `200M`.",
        ),
        optional("iops_limit", Kind::Int(1..=u32::MAX.into()), "Limits a VM's disk operations each second."),
        optional(
            "idle_timeout",
            Kind::Seconds(MIN_IDLE_TIMEOUT_S..=u32::MAX),
            "Stops a VM that has had no GPU use, no other work and no SSH activity for this long, such as `2h`.",
        ),
        optional("max_duration", Kind::Seconds(1..=u32::MAX), "Stops a VM this long after it starts, such as `8h`."),
    ]
}

/// Returns the attribute's value, or else 0, which removes a limit in the API.
fn limit_or_zero(wanted: &Object, name: &str) -> Option<u32> {
    Some(wanted[name].int().unwrap_or(0))
}

pub fn io(wanted: &Object) -> Option<IoLimits> {
    let [net_mbit_per_s, disk_mib_per_s, disk_iops] =
        ["net_limit", "disk_limit", "iops_limit"].map(|name| limit_or_zero(wanted, name));
    Some(IoLimits { net_mbit_per_s, disk_mib_per_s, disk_iops })
}

pub fn timeouts(wanted: &Object) -> Option<Timeouts> {
    let [idle_timeout_s, max_duration_s] = TIMEOUT_NAMES.map(|name| limit_or_zero(wanted, name));
    Some(Timeouts { idle_timeout_s, max_duration_s })
}

pub fn to_object(io: Option<IoLimits>, timeouts: Option<Timeouts>) -> Object {
    let io = io.unwrap_or_default();
    let timeouts = timeouts.unwrap_or_default();
    object! {
        "net_limit": io.net_mbit_per_s,
        "disk_limit": io.disk_mib_per_s,
        "iops_limit": io.disk_iops,
        "idle_timeout": timeouts.idle_timeout_s,
        "max_duration": timeouts.max_duration_s,
    }
}
