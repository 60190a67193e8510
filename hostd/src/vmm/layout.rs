//! Plans a guest's NUMA nodes and PCIe tree, for all back ends. The guest mirrors the host: it has a NUMA node for each
//! host node that its cards are on, and a root port for each card.
//!
//! The guest has no PCIe switches. QEMU's switches claim a link of 2.5 GT/s x1, carry no atomic operations, and cannot
//! reserve room for a large BAR. The agent tells NCCL about the host's switches in a topology file instead.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::capacity::round_down_to_pages;
use crate::gpu::cards::VmCard;
use crate::gpu::survey::CardType;
use crate::host_memory::{HostMemory, PAGE_SIZES_MIB, cpu_address_bits};
use crate::records::{HugePages, machine};
use crate::sysfs::{AMD, link_name, read_value};

const MIN_NODE_MIB: u32 = 256;
/// Every firmware places BARs that add up to less than this correctly.
const LARGE_BARS_MIB: u64 = 256;
/// The address space that is left for devices other than cards.
const SPARE_MMIO_WINDOW_MIB: u64 = 32 << 10;
/// The root bus's lower slots are for the disks and the network.
const FIRST_PORT_SLOT: u8 = 8;

#[derive(Debug, Serialize, Deserialize)]
pub struct Layout {
    pub nodes: Vec<Node>,
    pub hugepage_mib: Option<u32>,
    /// Set if the IOMMU has fewer address bits than the CPU, as in desktops. The guest's memory and BARs must then fit
    /// in this many bits.
    pub max_address_bits: Option<u32>,
}

/// One of the guest's NUMA nodes.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Node {
    pub vcpus: Range<u32>,
    /// The host's CPUs to which the vCPUs are pinned. If it is empty, they run anywhere.
    pub host_cpus: Vec<u32>,
    pub memory_mib: u32,
    /// The host's NUMA node to which the memory is bound, if it is bound.
    pub host_node: Option<u32>,
    /// The node's devices. Cards that are under one switch of the host are next to each other.
    pub slots: Vec<Slot>,
}

/// One device that is passed through, under a root port of its own.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Slot {
    /// The GPU's id. It is empty for a device that is not a GPU: an NVSwitch, or an AMD card's audio function.
    pub gpu_id: String,
    /// The PCI functions' directories in sysfs, in the order of the guest's function numbers. An emulated card has
    /// none.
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
    /// Function resets are off only while the VMM opens the card.
    OnceOpen,
    /// A function reset of a Blackwell card can hang the host, so not even the guest may start one.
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

/// A bridge in the guest's PCIe tree. Bridges are numbered from 1 in their order, and 0 is the root bus.
pub struct Bridge<'a> {
    pub port: Port<'a>,
    pub parent: usize,
    /// The bridge's slot on its parent's bus.
    pub slot: u8,
    pub function: u8,
}

impl Slot {
    /// Returns the address space that the slot's root port reserves, if the slot's BARs are large.
    ///
    /// SeaBIOS 1.16.3 lays the ports' windows end to end, the largest first, without aligning them to the BARs inside.
    /// A guest cannot use a misaligned BAR. Windows whose sizes are powers of two come out aligned all the same.
    pub fn window_mib(&self) -> Option<u64> {
        if self.bars_mib >= LARGE_BARS_MIB { Some(self.bars_mib.next_power_of_two()) } else { None }
    }
}

impl Layout {
    pub fn plan(cards: &[VmCard], vcpus: u32, memory_mib: u32, host: &HostMemory) -> Self {
        let iommu_bits = cards.iter().filter_map(|vm_card| vm_card.card.physical.iommu_address_bits()).min();
        let max_address_bits = iommu_bits.filter(|bits| cpu_address_bits().is_some_and(|cpu| *bits < cpu));
        let nodes = plan_nodes(cards, vcpus, memory_mib, host);
        let mut layout = Self { nodes, hugepage_mib: None, max_address_bits };
        layout.place_memory(host);
        layout
    }

    /// Describes the nodes as the guest finds them.
    pub fn shape(&self) -> Vec<machine::Node> {
        let shape_of = |node: &Node| machine::Node {
            vcpus: node.vcpus.len() as u32,
            memory_mib: node.memory_mib,
            card_windows_mib: node.slots.iter().map(|slot| slot.bars_mib.next_power_of_two()).collect(),
        };
        self.nodes.iter().map(shape_of).collect()
    }

    /// Divides the VM into the nodes that it had when it was suspended, wherever on this host its new cards are.
    ///
    /// Each card keeps only its first PCI function, because libvirt cannot plug in a device that has several.
    pub fn reshape(&mut self, shape: &[machine::Node], cards: &[VmCard], host: &HostMemory) {
        let mut slots: Vec<_> = std::mem::take(&mut self.nodes).into_iter().flat_map(|node| node.slots).collect();
        let node_of = |slot: &Slot| cards.iter().find(|vm_card| vm_card.id == slot.gpu_id)?.card.numa_node;
        for wanted in shape {
            let mut own: Vec<_> = slots.drain(..wanted.card_windows_mib.len().min(slots.len())).collect();
            own.iter_mut().for_each(|slot| slot.functions.truncate(1));
            // A node is bound to the host's node only if all of its cards are there, and no other node is bound to it.
            let suits = |id: &u32| {
                own.iter().all(|slot| node_of(slot) == Some(*id))
                    && self.nodes.iter().all(|node| node.host_node != Some(*id))
            };
            let host_node = own.first().and_then(node_of).filter(|id| host.has_several_nodes() && suits(id));
            let host_cpus = host_node.map(|id| host.cpus(id)).filter(|cpus| cpus.len() as u32 >= wanted.vcpus);
            let first_vcpu = self.nodes.last().map_or(0, |node| node.vcpus.end);
            self.nodes.push(Node {
                vcpus: first_vcpu..first_vcpu + wanted.vcpus,
                host_cpus: host_cpus.unwrap_or_default(),
                memory_mib: wanted.memory_mib,
                host_node,
                slots: own,
            });
        }
        self.place_memory(host);
    }

    /// Chooses the best memory that the host can still give: hugepages on the cards' nodes, then hugepages on any node,
    /// and then ordinary memory, which is bound to each node that has enough.
    fn place_memory(&mut self, host: &HostMemory) {
        let divides = |size: &u32| self.nodes.iter().all(|node| node.memory_mib % size == 0);
        let fits_host = |size: &u32| host.free_pages(None, *size) >= self.memory_mib() / size;
        let fits_nodes =
            |size: &u32| self.nodes.iter().all(|node| host.free_pages(node.host_node, *size) >= node.memory_mib / size);
        let usable_sizes: Vec<_> = PAGE_SIZES_MIB.into_iter().filter(divides).filter(fits_host).collect();
        if let Some(size) = usable_sizes.iter().copied().find(fits_nodes) {
            self.hugepage_mib = Some(size);
            return;
        }
        self.hugepage_mib = usable_sizes.first().copied();
        for node in &mut self.nodes {
            let has_room = |id: u32| host.available_mib(id) >= node.memory_mib;
            if self.hugepage_mib.is_some() || !node.host_node.is_some_and(has_room) {
                node.host_node = None;
            }
        }
    }

    /// Lists the hugepages that the guest takes from the host.
    pub fn hugepages(&self) -> Vec<HugePages> {
        let Some(page_mib) = self.hugepage_mib else { return Vec::new() };
        let pages_of = |node: &Node| HugePages { node: node.host_node, page_mib, count: node.memory_mib / page_mib };
        self.nodes.iter().map(pages_of).collect()
    }

    pub fn memory_mib(&self) -> u32 {
        self.nodes.iter().map(|node| node.memory_mib).sum()
    }

    /// Lists the slots in the order of the guest's PCI addresses.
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
        for slot in self.nodes.iter_mut().flat_map(|node| &mut node.slots) {
            slot.clique = None;
        }
    }

    /// Takes ordinary memory from any node. A scrub VM does this, since the hugepages are for tenants.
    pub fn disable_hugepages(&mut self) {
        self.hugepage_mib = None;
        for node in &mut self.nodes {
            node.host_node = None;
        }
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

    /// Lists the real cards, each with the number of the bus behind its root port.
    pub fn slots_by_bus(&self) -> Vec<(usize, &Slot)> {
        let mut slots = Vec::new();
        for (bus, bridge) in (1..).zip(self.pcie_tree()) {
            if let Port::Root(slot) = bridge.port {
                slots.push((bus, slot));
            }
        }
        slots
    }

    /// Lists the guest's bridges. A guest without real cards has none.
    pub fn pcie_tree(&self) -> Vec<Bridge<'_>> {
        let mut bridges: Vec<Bridge> = Vec::new();
        if !self.has_real_cards() {
            return bridges;
        }
        for (index, node) in self.nodes.iter().enumerate() {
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

/// Groups the cards by the host's NUMA node. There is only one group if the VM is too small to have a node for each.
fn group_by_node<'a>(
    cards: &'a [VmCard],
    vcpus: u32,
    memory_mib: u32,
    host: &HostMemory,
) -> BTreeMap<Option<u32>, Vec<&'a VmCard>> {
    let is_numa = host.has_several_nodes();
    let mut by_node: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for vm_card in cards {
        let node = if is_numa { vm_card.card.numa_node } else { None };
        by_node.entry(node).or_default().push(vm_card);
    }
    let count = by_node.len() as u32;
    if count == 0 || vcpus < count || memory_mib < count * MIN_NODE_MIB {
        return BTreeMap::from([(None, cards.iter().collect())]);
    }
    by_node
}

/// Divides the vCPUs and the memory among the guest's nodes. Each node gets a minimum, and a share of the rest in
/// proportion to its cards.
fn plan_nodes(cards: &[VmCard], vcpus: u32, memory_mib: u32, host: &HostMemory) -> Vec<Node> {
    let by_node = group_by_node(cards, vcpus, memory_mib, host);
    let node_count = by_node.len() as u32;
    let mut switch_numbers = 0..u8::MAX;
    let mut nodes = Vec::new();
    let mut cards_so_far = 0;
    let mut vcpus_start = 0;
    let mut memory_start_mib = 0;
    for (nodes_so_far, (host_node, node_cards)) in (1..).zip(by_node) {
        cards_so_far += node_cards.len() as u64;
        // The part of `total` that this node and the nodes before it get together.
        let share_so_far = |total: u32, minimum: u32| {
            let rest = u64::from(total - minimum * node_count);
            minimum * nodes_so_far + (rest * cards_so_far / cards.len() as u64) as u32
        };
        let is_last = nodes_so_far == node_count;
        let vcpus_end = if is_last { vcpus } else { share_so_far(vcpus, 1) };
        let memory_end_mib =
            if is_last { memory_mib } else { round_down_to_pages(share_so_far(memory_mib, MIN_NODE_MIB)) };
        // Pin the vCPUs only if the host's node has a CPU for each of them.
        let host_cpus =
            host_node.map(|node| host.cpus(node)).filter(|cpus| cpus.len() as u32 >= vcpus_end - vcpus_start);
        nodes.push(Node {
            vcpus: vcpus_start..vcpus_end,
            host_cpus: host_cpus.unwrap_or_default(),
            memory_mib: memory_end_mib - memory_start_mib,
            host_node,
            slots: plan_slots(&node_cards, &mut switch_numbers),
        });
        vcpus_start = vcpus_end;
        memory_start_mib = memory_end_mib;
    }
    nodes
}

/// Plans the slots of one NUMA node: first the cards, and then the devices that go with them.
fn plan_slots(cards: &[&VmCard], switch_numbers: &mut Range<u8>) -> Vec<Slot> {
    let mut by_switch: BTreeMap<&String, Vec<&VmCard>> = BTreeMap::new();
    for vm_card in cards {
        by_switch.entry(vm_card.card.switch.as_ref().unwrap_or(&vm_card.card.address)).or_default().push(vm_card);
    }
    let mut gpus = Vec::new();
    let mut companions = Vec::new();
    for members in by_switch.into_values() {
        let switch = if members.len() > 1 { switch_numbers.next() } else { None };
        let has_peer_to_peer = members.iter().all(|vm_card| vm_card.card.has_peer_to_peer());
        let clique = if has_peer_to_peer { switch } else { None };
        for vm_card in members {
            let card = &vm_card.card;
            let mut gpu = Slot { clique, ..slot_for_card(vm_card) };
            gpu.for_guest.switch = switch;
            let mut separate_devices: Vec<_> = card.nvswitches.iter().map(|address| card.device_dir(address)).collect();
            // QEMU offers the atomic operations that ROCm needs only to a device with a single function.
            if card.physical.id.starts_with(AMD) && gpu.functions.len() > 1 {
                separate_devices.extend(gpu.functions.split_off(1));
            }
            let function_resets = gpu.function_resets;
            companions.extend(separate_devices.into_iter().map(|device| Slot {
                functions: vec![device],
                function_resets,
                ..Slot::default()
            }));
            gpus.push(gpu);
        }
    }
    [gpus, companions].concat()
}

fn slot_for_card(VmCard { id, card, has_bus_reset }: &VmCard) -> Slot {
    let function_resets = if !has_bus_reset {
        FunctionResets::Always
    } else if card.model.generation == "Blackwell" {
        FunctionResets::Never
    } else {
        FunctionResets::OnceOpen
    };
    Slot {
        gpu_id: id.clone(),
        functions: card.functions.iter().map(|function| card.device_dir(function)).collect(),
        is_mediated: card.card_type == CardType::Mediated,
        clique: None,
        bars_mib: card.bars_mib,
        function_resets,
        for_guest: gpucloud_agent::Card {
            link_speed: read_value(&card.physical.dir, "max_link_speed").unwrap_or_default(),
            link_width: card.physical.link_widths().map(|(now, _)| now),
            ..Default::default()
        },
    }
}

#[cfg(test)]
mod tests;
