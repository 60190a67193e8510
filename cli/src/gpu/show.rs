use std::collections::BTreeMap;

use gpucloud_api::v1::gpu::{Cleaned, Kind};
use gpucloud_api::v1::{Gpu, GpuModel};
use gpucloud_common::units::format_mib;

use crate::output::{Fields, Show};

/// As `a6000x4 (emulated)`.
pub fn summary<'a>(gpus: impl Iterator<Item = (&'a str, Kind)>) -> String {
    let mut counts = BTreeMap::new();
    gpus.for_each(|gpu| *counts.entry(gpu).or_insert(0) += 1);
    let group = |((model, kind), count): ((&str, Kind), u32)| format!("{model}x{count} ({})", kind_name(kind));
    counts.into_iter().map(group).collect::<Vec<_>>().join(", ")
}

pub fn kind_name(kind: Kind) -> String {
    kind.as_str_name().to_lowercase()
}

fn memory(vram_mib: u32) -> String {
    if vram_mib == 0 { String::new() } else { format_mib(vram_mib) }
}

impl Show for Gpu {
    fn row(&self) -> Fields {
        let cleaned = if self.cleaned() == Cleaned::Unspecified { "" } else { self.cleaned().as_str_name() };
        vec![
            ("Host", self.host.clone()),
            ("Address", self.address.clone()),
            ("Model", self.model.clone()),
            ("Memory", memory(self.vram_mib)),
            ("Kind", kind_name(self.kind())),
            ("State", self.state().as_str_name().to_owned()),
            ("Cleaned", cleaned.to_lowercase()),
            ("VM", if self.spot { format!("{} (spot)", self.vm) } else { self.vm.clone() }),
            (
                "Reason",
                if self.bound_to_tenant {
                    format!("{} (kept for its last tenant)", self.reason)
                } else {
                    self.reason.clone()
                },
            ),
        ]
    }

    fn details(&self) -> Fields {
        let health = self.health.clone().unwrap_or_default();
        let amount = |value: Option<u32>, unit| value.map(|value| format!("{value}{unit}")).unwrap_or_default();
        let more = vec![
            ("Id", self.id.clone()),
            ("Unit", self.unit.clone()),
            ("NUMA node", amount(self.numa_node, "")),
            ("NVLink", self.nvlink.clone()),
            ("Link width", amount(health.link_width, " lanes")),
            ("Corrected errors", amount(health.corrected_errors, "")),
            ("Temperature", amount(health.temperature_c, " C, says the guest")),
            ("Power", amount(health.power_watts, " W, says the guest")),
            ("Utilisation", amount(health.utilization_percent, "%, says the guest")),
            ("Xids", health.xids.iter().map(|xid| format!("{xid} ({})", meaning(*xid))).collect::<Vec<_>>().join(", ")),
        ];
        [self.row(), more].concat()
    }
}

fn meaning(xid: u32) -> &'static str {
    match xid {
        13 | 31 | 32 | 68 | 69 => "usually the application",
        43 | 45 | 154 => "a side effect",
        63 | 92 | 94 => "a survivable memory error",
        48 | 64 | 95 | 140 => "a serious memory error",
        62 | 109 | 119 | 120 | 143 => "firmware, or a hang",
        74 | 149 => "NVLink",
        79 => "off the bus",
        _ => "see NVIDIA's list",
    }
}

impl Show for GpuModel {
    fn row(&self) -> Fields {
        vec![
            ("Name", self.name.clone()),
            ("Memory", memory(self.vram_mib)),
            ("Generation", self.generation.clone()),
            ("PCI ids", self.pci_ids.join(" ")),
        ]
    }
}
