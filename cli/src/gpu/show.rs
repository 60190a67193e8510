//! The tables for GPUs and GPU models.

use std::collections::BTreeMap;

use gpucloud_api::v1::gpu::{Cleaned, Kind};
use gpucloud_api::v1::{Gpu, GpuModel};

use crate::output::{Fields, Show, size_or_blank};

/// Counts GPUs by model and kind, as in `a6000x4 (emulated)`.
pub fn summarize<'a>(gpus: impl Iterator<Item = (&'a str, Kind)>) -> String {
    let mut counts = BTreeMap::new();
    for gpu in gpus {
        *counts.entry(gpu).or_insert(0) += 1;
    }
    let format_group = |((model, kind), count): ((&str, Kind), u32)| format!("{model}x{count} ({})", kind_name(kind));
    counts.into_iter().map(format_group).collect::<Vec<_>>().join(", ")
}

pub fn kind_name(kind: Kind) -> String {
    kind.as_str_name().to_lowercase()
}

impl Show for Gpu {
    fn row(&self) -> Fields {
        let cleaned = if self.cleaned() == Cleaned::Unspecified { "" } else { self.cleaned().as_str_name() };
        // Only an operator is told the holders in other tenants.
        let is_elsewhere = self.vm.is_empty() && !self.holder_vm.is_empty();
        let vm = if is_elsewhere { format!("{}/{}", self.holder_tenant, self.holder_vm) } else { self.vm.clone() };
        let reason = if self.bound_to_tenant {
            format!("{} (kept for its last tenant)", self.reason)
        } else {
            self.reason.clone()
        };
        vec![
            ("Host", self.host.clone()),
            ("Address", self.address.clone()),
            ("Model", self.model.clone()),
            ("Memory", size_or_blank(self.vram_mib)),
            ("Kind", kind_name(self.kind())),
            ("State", self.state().as_str_name().to_owned()),
            ("Cleaned", cleaned.to_lowercase()),
            ("VM", if self.spot { format!("{vm} (spot)") } else { vm }),
            ("User", self.holder_user.clone()),
            ("Reason", reason),
        ]
    }

    fn details(&self) -> Fields {
        let health = self.health.clone().unwrap_or_default();
        let with_unit = |value: Option<u32>, unit| value.map(|value| format!("{value}{unit}")).unwrap_or_default();
        let xids: Vec<_> = health.xids.iter().map(|xid| format!("{xid} ({})", explain_xid(*xid))).collect();
        let more = vec![
            ("Id", self.id.clone()),
            ("Unit", self.unit.clone()),
            ("NUMA node", with_unit(self.numa_node, "")),
            ("NVLink", self.nvlink.clone()),
            ("Link width", with_unit(health.link_width, " lanes")),
            ("Corrected errors", with_unit(health.corrected_errors, "")),
            ("Temperature", with_unit(health.temperature_c, " C (reported by the guest)")),
            ("Power", with_unit(health.power_watts, " W (reported by the guest)")),
            ("Utilisation", with_unit(health.utilization_percent, "% (reported by the guest)")),
            ("Xids", xids.join(", ")),
        ];
        [self.row(), more].concat()
    }
}

/// Explains an Xid, which is an error code of NVIDIA's driver.
fn explain_xid(xid: u32) -> &'static str {
    match xid {
        13 | 31 | 32 | 68 | 69 => "usually a fault of the application",
        43 | 45 | 154 => "a side effect of another error",
        63 | 92 | 94 => "a survivable memory error",
        48 | 64 | 95 | 140 => "a serious memory error",
        62 | 109 | 119 | 120 | 143 => "a firmware error, or a hang",
        74 | 149 => "an NVLink error",
        79 => "the GPU fell off the bus",
        _ => "see NVIDIA's list of Xids",
    }
}

impl Show for GpuModel {
    fn row(&self) -> Fields {
        vec![
            ("Name", self.name.clone()),
            ("Memory", size_or_blank(self.vram_mib)),
            ("Generation", self.generation.clone()),
            ("PCI ids", self.pci_ids.join(" ")),
        ]
    }
}
