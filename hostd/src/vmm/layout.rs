//! A guest's shape, after the host's: a NUMA node for each node that its cards are on, and a root port for each card.
//!
//! The guest has no PCIe switches. QEMU's claim a link of 2.5 GT/s x1, carry no atomic operations, and cannot reserve
//! room for a large BAR. The agent tells NCCL about the host's switches in a topology file instead.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::gpu::cards::VmCard;
use crate::gpu::survey::CardType;
use crate::host_memory::{HostMemory, PAGE_SIZES_MIB, cpu_address_bits};
use crate::records::HugePages;
use crate::sysfs::{AMD, link_name, value};

const MIN_NODE_MIB: u32 = 256;
/// Every firmware places BARs that add up to less than this correctly.
const LARGE_BARS_MIB: u64 = 256;
/// For the devices that are no cards.
const SPARE_MMIO_WINDOW_MIB: u64 = 32 << 10;
/// The root bus's lower slots are for the disks and the network.
const FIRST_PORT_SLOT: u8 = 8;

#[derive(Debug, Serialize, Deserialize)]
pub struct Layout {
    pub nodes: Vec<Node>,
    pub hugepage_mib: Option<u32>,
    /// Where the IOMMU reaches less far than the CPU, as in desktops. Memory and BARs must all be within its reach.
    pub max_address_bits: Option<u32>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Node {
    pub vcpus: Range<u32>,
    /// Empty to let them run anywhere.
    pub host_cpus: Vec<u32>,
    pub memory_mib: u32,
    /// Where its memory must be.
    pub host_node: Option<u32>,
    /// Cards under one switch of the host are next to each other.
    pub slots: Vec<Slot>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Slot {
    /// Empty for a device that is no GPU: an NVSwitch, or an AMD card's audio function.
    pub gpu_id: String,
    /// In sysfs, in the order of the guest's function numbers. An emulated card has none.
    pub functions: Vec<PathBuf>,
    pub is_mediated: bool,
    /// Cards with the same number may copy straight to each other.
    pub clique: Option<u8>,
    pub bars_mib: u64,
    pub function_resets: FunctionResets,
    pub for_guest: gpucloud_agent::Card,
}

/// When a card's function resets are on while a VM has it. `gpu::function_resets` explains why they are ever off.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum FunctionResets {
    /// The card has no other kind of reset.
    #[default]
    Always,
    /// They are off only while the VMM opens the card.
    OnceOpen,
    /// One can hang the host of a Blackwell card, so not even the guest gets to start it.
    Never,
}

pub enum Port<'a> {
    /// A further root bus, on a NUMA node.
    Expander {
        node: usize,
        bus_number: usize,
    },
    Root(&'a Slot),
}

/// Bridges are numbered from 1, in their order. 0 is the root bus.
pub struct Bridge<'a> {
    pub port: Port<'a>,
    pub parent: usize,
    /// Its slot and function number on the parent's bus.
    pub slot: u8,
    pub function: u8,
}

impl Slot {
    /// The address space that its root port reserves, if its BARs are large.
    ///
    /// SeaBIOS 1.16.3 lays the ports' windows end to end, the largest first, without aligning them to the BARs inside.
    /// A guest cannot use a misaligned BAR. Windows whose sizes are powers of two come out aligned all the same.
    pub fn window_mib(&self) -> Option<u64> {
        (self.bars_mib >= LARGE_BARS_MIB).then(|| self.bars_mib.next_power_of_two())
    }
}

impl Layout {
    pub fn plan(cards: &[VmCard], vcpus: u32, memory_mib: u32, host: &HostMemory) -> Self {
        let mut by_node: BTreeMap<Option<u32>, Vec<&VmCard>> = BTreeMap::new();
        let is_numa = host.has_several_nodes();
        cards.iter().for_each(|taken| by_node.entry(taken.card.numa_node.filter(|_| is_numa)).or_default().push(taken));
        let count = by_node.len() as u32;
        if count == 0 || vcpus < count || memory_mib < count * MIN_NODE_MIB {
            by_node = [(None, cards.iter().collect())].into();
        }

        // Each node gets the least that it needs, and of the rest the share that its cards have.
        let count = by_node.len() as u32;
        let mut switch_numbers = 0..u8::MAX;
        let up_to = |total: u32, least: u32, nodes: u32, cards_so_far: usize| {
            if nodes == count {
                total
            } else {
                least * nodes + (u64::from(total - least * count) * cards_so_far as u64 / cards.len() as u64) as u32
            }
        };
        let mut nodes = Vec::new();
        let mut cards_so_far = 0;
        let mut before = (0, 0);
        for (host_node, own) in by_node {
            cards_so_far += own.len();
            let index = nodes.len() as u32 + 1;
            let whole_pages = |mib: u32| if index == count { mib } else { crate::capacity::round_down_to_pages(mib) };
            let ends = (
                up_to(vcpus, 1, index, cards_so_far),
                whole_pages(up_to(memory_mib, MIN_NODE_MIB, index, cards_so_far)),
            );
            let host_cpus = host_node.map(|node| host.cpus(node)).filter(|cpus| cpus.len() as u32 >= ends.0 - before.0);
            nodes.push(Node {
                vcpus: before.0..ends.0,
                host_cpus: host_cpus.unwrap_or_default(),
                memory_mib: ends.1 - before.1,
                host_node,
                slots: slots(&own, &mut switch_numbers),
            });
            before = ends;
        }
        let iommu_bits = cards.iter().filter_map(|taken| taken.card.physical.iommu_address_bits()).min();
        let max_address_bits = iommu_bits.filter(|bits| cpu_address_bits().is_some_and(|cpu| *bits < cpu));
        let mut layout = Self { nodes, hugepage_mib: None, max_address_bits };
        layout.place_memory(host);
        layout
    }

    /// Hugepages on the cards' nodes, else hugepages anywhere, else ordinary memory on each node that has enough.
    fn place_memory(&mut self, host: &HostMemory) {
        let divides = |size: &u32| self.nodes.iter().all(|node| node.memory_mib % size == 0);
        let sizes = || PAGE_SIZES_MIB.into_iter().filter(divides);
        let fit_anywhere = |size: &u32| host.free_pages(None, *size) >= self.memory_mib() / size;
        let fit_nodes =
            |size: &u32| self.nodes.iter().all(|n| host.free_pages(n.host_node, *size) >= n.memory_mib / size);
        let local = sizes().filter(fit_anywhere).find(fit_nodes);
        let anywhere = sizes().find(fit_anywhere);
        self.hugepage_mib = local.or(anywhere);
        for node in self.nodes.iter_mut().filter(|_| local.is_none()) {
            node.host_node =
                node.host_node.filter(|id| anywhere.is_none() && host.available_mib(*id) >= node.memory_mib);
        }
    }

    pub fn hugepages(&self) -> Vec<HugePages> {
        let of =
            |node: &Node, page_mib| HugePages { node: node.host_node, page_mib, count: node.memory_mib / page_mib };
        self.nodes.iter().filter_map(|node| Some(of(node, self.hugepage_mib?))).collect()
    }

    pub fn memory_mib(&self) -> u32 {
        self.nodes.iter().map(|node| node.memory_mib).sum()
    }

    /// In the order of the guest's PCI addresses.
    pub fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.nodes.iter().flat_map(|node| &node.slots)
    }

    /// The slots that hold a GPU.
    pub fn gpus(&self) -> impl Iterator<Item = &Slot> {
        self.slots().filter(|slot| !slot.gpu_id.is_empty())
    }

    /// What the agent is told about each real GPU.
    pub fn cards_for_guest(&self) -> Vec<gpucloud_agent::Card> {
        self.gpus().filter(|slot| !slot.functions.is_empty()).map(|slot| slot.for_guest.clone()).collect()
    }

    pub fn drop_cliques(&mut self) {
        self.nodes.iter_mut().flat_map(|node| &mut node.slots).for_each(|slot| slot.clique = None);
    }

    /// Takes ordinary memory from any node. It is for a scrub VM, since the hugepages are the tenants'.
    pub fn disable_hugepages(&mut self) {
        self.hugepage_mib = None;
        self.nodes.iter_mut().for_each(|node| node.host_node = None);
    }

    pub fn has_real_cards(&self) -> bool {
        self.slots().any(|slot| !slot.functions.is_empty())
    }

    pub fn vfio_groups(&self) -> BTreeSet<PathBuf> {
        let groups = self.slots().flat_map(|slot| &slot.functions).filter_map(|dir| link_name(dir, "iommu_group"));
        groups.map(|group| Path::new("/dev/vfio").join(group)).collect()
    }

    pub fn bars_mib(&self) -> u64 {
        self.slots().map(|slot| slot.bars_mib).sum()
    }

    /// The address space for all 64-bit BARs.
    pub fn mmio_window_mib(&self) -> u64 {
        let for_cards: u64 = self.slots().map(|slot| slot.bars_mib.next_power_of_two()).sum();
        (for_cards + SPARE_MMIO_WINDOW_MIB).next_multiple_of(1024)
    }

    /// The bridges of a machine with real cards.
    pub fn pcie_tree(&self) -> Vec<Bridge<'_>> {
        let mut bridges: Vec<Bridge> = Vec::new();
        for (index, node) in self.nodes.iter().enumerate().filter(|_| self.has_real_cards()) {
            let mut parent = 0;
            let mut first_slot = FIRST_PORT_SLOT;
            if self.nodes.len() > 1 {
                let port = Port::Expander { node: index, bus_number: (index + 1) * 256 / (self.nodes.len() + 1) };
                bridges.push(Bridge { port, parent: 0, slot: FIRST_PORT_SLOT + index as u8, function: 0 });
                parent = bridges.len();
                first_slot = 0;
            }
            // Eight ports share a slot, so that sixteen cards and their NVSwitches fit on one bus.
            for (number, slot) in (0..).zip(&node.slots) {
                bridges.push(Bridge {
                    port: Port::Root(slot),
                    parent,
                    slot: first_slot + number / 8,
                    function: number % 8,
                });
            }
        }
        bridges
    }
}

/// The slots for the cards of one NUMA node, and then for the devices that go with them.
fn slots(cards: &[&VmCard], switch_numbers: &mut Range<u8>) -> Vec<Slot> {
    let mut by_switch: BTreeMap<&String, Vec<&VmCard>> = BTreeMap::new();
    for taken in cards {
        by_switch.entry(taken.card.switch.as_ref().unwrap_or(&taken.card.address)).or_default().push(taken);
    }
    let mut gpus = Vec::new();
    let mut companions = Vec::new();
    for members in by_switch.into_values() {
        let switch = if members.len() > 1 { switch_numbers.next() } else { None };
        let clique = switch.filter(|_| members.iter().all(|taken| taken.card.has_peer_to_peer()));
        for taken in members {
            let card = &taken.card;
            let mut gpu = Slot { clique, ..slot_of(taken) };
            gpu.for_guest.switch = switch;
            let mut apart: Vec<_> = card.nvswitches.iter().map(|address| card.device_dir(address)).collect();
            // QEMU offers the atomic operations that ROCm needs only to a device with a single function.
            if card.physical.id.starts_with(AMD) && gpu.functions.len() > 1 {
                apart.extend(gpu.functions.split_off(1));
            }
            let function_resets = gpu.function_resets;
            companions.extend(apart.into_iter().map(|device| Slot {
                functions: vec![device],
                function_resets,
                ..Slot::default()
            }));
            gpus.push(gpu);
        }
    }
    [gpus, companions].concat()
}

fn slot_of(VmCard { id, card, has_bus_reset }: &VmCard) -> Slot {
    let function_resets = match has_bus_reset {
        false => FunctionResets::Always,
        true if card.model.generation == "Blackwell" => FunctionResets::Never,
        true => FunctionResets::OnceOpen,
    };
    Slot {
        gpu_id: id.clone(),
        functions: card.functions.iter().map(|function| card.device_dir(function)).collect(),
        is_mediated: card.card_type == CardType::Mediated,
        clique: None,
        bars_mib: card.bars_mib,
        function_resets,
        for_guest: gpucloud_agent::Card {
            link_speed: value(&card.physical.dir, "max_link_speed").unwrap_or_default(),
            link_width: card.physical.link_widths().map(|(now, _)| now),
            ..Default::default()
        },
    }
}

#[cfg(test)]
mod tests;
