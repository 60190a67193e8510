//! Tells NCCL how the VM's cards are connected in the host.
//!
//! NCCL plans its transfers from the PCI tree. A guest's tree is made up: it has none of the host's PCIe switches,
//! and its ports do not have the real links' speeds. NCCL prefers a topology file to the tree, and finds out for
//! itself whatever the file leaves out, such as NVLinks.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use gpucloud_agent::Card;

use crate::pci;
use crate::tools::replace_file;

/// NCCL reads this file unless `NCCL_TOPO_FILE` names another.
pub const TOPOLOGY_FILE: &str = "/var/run/nvidia-topologyd/virtualTopology.xml";
const BRIDGE_CLASS: &str = "0x060400";
/// Linux gives a device this NUMA node if the guest has only one node.
const NO_NODE: i32 = -1;

/// A card and its place in the guest.
struct Gpu<'a> {
    address: &'a str,
    class: String,
    numa_node: i32,
    card: &'a Card,
}

/// `addresses` and `cards` are in the same order. A VM with a single card needs no file.
pub fn write_topology(addresses: &[String], cards: &[Card]) -> io::Result<()> {
    if cards.len() < 2 || cards.len() != addresses.len() {
        return Ok(());
    }
    let mut gpus = Vec::new();
    for (address, card) in addresses.iter().zip(cards) {
        let numa_node = pci::attribute(address, "numa_node").parse().unwrap_or(NO_NODE);
        gpus.push(Gpu { address, class: pci::attribute(address, "class"), numa_node, card });
    }
    let cpu_info = fs::read_to_string("/proc/cpuinfo")?;
    let cpu_mask = |node| fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpumap")).ok();
    let file = Path::new(TOPOLOGY_FILE);
    fs::create_dir_all(file.parent().expect("the file is in a directory"))?;
    replace_file(file, describe(&gpus, &cpu_info, cpu_mask))
}

/// NCCL's parser takes no XML declaration, so the text begins with its root element.
fn describe(gpus: &[Gpu], cpu_info: &str, cpu_mask: impl Fn(i32) -> Option<String>) -> String {
    let mut nodes: BTreeMap<i32, BTreeMap<Option<u8>, Vec<&Gpu>>> = BTreeMap::new();
    for gpu in gpus {
        nodes.entry(gpu.numa_node).or_default().entry(gpu.card.switch).or_default().push(gpu);
    }
    let mut lines = vec![r#"<system version="1">"#.to_owned()];
    let mut switch_count = 0;
    for (node, switches) in nodes {
        let affinity = cpu_mask(node).map(|mask| format!(r#" affinity="{}""#, mask.trim())).unwrap_or_default();
        lines.push(format!(r#"  <cpu numaid="{node}"{affinity} {}>"#, cpu_attributes(cpu_info)));
        for (switch, members) in switches {
            let elements = members.iter().map(|gpu| pci_attributes(gpu.address, &gpu.class, gpu.card));
            if switch.is_none() {
                lines.extend(elements.map(|attributes| format!("    <pci {attributes}/>")));
                continue;
            }
            // The switch gets an address that no device of the guest has, and the link of its first card.
            switch_count += 1;
            let address = format!("ffff:{switch_count:02x}:00.0");
            lines.push(format!("    <pci {}>", pci_attributes(&address, BRIDGE_CLASS, members[0].card)));
            lines.extend(elements.map(|attributes| format!("      <pci {attributes}/>")));
            lines.push("    </pci>".to_owned());
        }
        lines.push("  </cpu>".to_owned());
    }
    lines.push("</system>\n".to_owned());
    lines.join("\n")
}

/// NCCL needs these attributes on every NUMA node, and fills them in only on the node of the process's own card.
fn cpu_attributes(cpu_info: &str) -> String {
    let field = |name: &str| {
        let mut fields = cpu_info.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map_or("0", |(_, value)| value.trim())
    };
    let vendor = field("vendor_id");
    let family = field("cpu family");
    let model = field("model");
    format!(r#"arch="x86_64" vendor="{vendor}" familyid="{family}" modelid="{model}""#)
}

fn pci_attributes(address: &str, class: &str, card: &Card) -> String {
    let mut attributes = format!(r#"busid="{address}" class="{class}""#);
    if !card.link_speed.is_empty() {
        attributes += &format!(r#" link_speed="{}""#, card.link_speed);
    }
    if let Some(width) = card.link_width {
        attributes += &format!(r#" link_width="{width}""#);
    }
    attributes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_are_grouped_by_numa_node_and_by_the_hosts_switch() {
        let switched = Card { switch: Some(7), link_speed: "32.0 GT/s PCIe".into(), link_width: Some(16), ecc: None };
        let unknown = Card::default();
        let gpu = |address, numa_node, card| Gpu { address, class: "0x030200".into(), numa_node, card };
        let gpus =
            [gpu("0000:01:00.0", 0, &switched), gpu("0000:02:00.0", 0, &switched), gpu("0000:81:00.0", 1, &unknown)];
        let cpu_info = "vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel name\t: Xeon\nmodel\t\t: 143\n";
        let cpu_mask = |node| Some(if node == 0 { "0f\n" } else { "f0\n" }.to_owned());
        let expected = r#"<system version="1">
  <cpu numaid="0" affinity="0f" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="143">
    <pci busid="ffff:01:00.0" class="0x060400" link_speed="32.0 GT/s PCIe" link_width="16">
      <pci busid="0000:01:00.0" class="0x030200" link_speed="32.0 GT/s PCIe" link_width="16"/>
      <pci busid="0000:02:00.0" class="0x030200" link_speed="32.0 GT/s PCIe" link_width="16"/>
    </pci>
  </cpu>
  <cpu numaid="1" affinity="f0" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="143">
    <pci busid="0000:81:00.0" class="0x030200"/>
  </cpu>
</system>
"#;
        assert_eq!(describe(&gpus, cpu_info, cpu_mask), expected);
    }
}
