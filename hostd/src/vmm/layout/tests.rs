//! Tests of the guest's layout, against a made-up sysfs tree.

use std::fs;

use gpucloud_api::gpu::Catalogue;

use super::*;
use crate::gpu::survey::Card;

/// Makes a host with two NUMA nodes of 8 CPUs and 64 GiB. `pages` is each node's number of 1 GiB hugepages.
fn host(pages: [u32; 2]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    let write = |path: String, content: String| {
        fs::create_dir_all(root.path().join(&path).parent().unwrap()).unwrap();
        fs::write(root.path().join(path), content).unwrap();
    };
    let pool = |base: &str, pages: u32| {
        ["nr", "free"]
            .map(|count| write(format!("{base}/hugepages/hugepages-1048576kB/{count}_hugepages"), pages.to_string()))
    };
    pool("kernel/mm", pages.iter().sum());
    for (node, cpus) in ["0-3,8-11", "4-7,12-15"].into_iter().enumerate() {
        let base = format!("devices/system/node/node{node}");
        write(format!("{base}/cpulist"), cpus.into());
        write(format!("{base}/meminfo"), format!("Node {node} MemFree:  {} kB\nNode {node} MemUsed: 9 kB", 64 << 20));
        pool(&base, pages[node]);
    }
    root
}

/// Makes a card for each row of a model, a NUMA node and a PCIe switch.
fn cards(rows: &[(&str, u32, &str)]) -> Vec<VmCard> {
    let card = |(index, (model, node, switch)): (usize, &(&str, u32, &str))| Card {
        address: index.to_string(),
        functions: vec![index.to_string()],
        card_type: CardType::Whole,
        model: Catalogue::builtin().emulated_model(model).unwrap(),
        numa_node: Some(*node),
        switch: Some(switch.to_string()).filter(|switch| !switch.is_empty()),
        bars_mib: 65_584,
        ..Card::default()
    };
    rows.iter()
        .enumerate()
        .map(card)
        .map(|card| VmCard { id: card.address.clone(), card, has_bus_reset: true })
        .collect()
}

#[test]
fn a_guest_has_its_cards_nodes_switches_and_cliques() {
    let root = host([0, 0]);
    let cards = cards(&[("l40s", 1, ""), ("l40s", 0, "a"), ("l40s", 0, "b"), ("l40s", 0, "a")]);
    let layout = Layout::plan(&cards, 10, 80 * 1024, &HostMemory { root: root.path(), promised: Vec::new() });
    let shape =
        |node: &Node| (node.vcpus.clone(), node.memory_mib / 1024, node.host_node, node.host_cpus.first().copied());
    assert_eq!(
        layout.nodes.iter().map(shape).collect::<Vec<_>>(),
        [(0..7, 59, Some(0), Some(0)), (7..10, 21, Some(1), Some(4))]
    );
    let slots: Vec<_> = layout.slots().map(|slot| (slot.gpu_id.as_str(), slot.clique)).collect();
    assert_eq!(slots, [("1", Some(0)), ("3", Some(0)), ("2", None), ("0", None)]);
    let switches: Vec<_> = layout.cards_for_guest().iter().map(|card| card.switch).collect();
    assert_eq!(switches, [Some(0), Some(0), None, None]);
    assert_eq!(layout.pcie_tree().iter().map(|bridge| bridge.parent).collect::<Vec<_>>(), [0, 1, 1, 1, 0, 5]);
    assert!(layout.slots().all(|slot| slot.window_mib() == Some(128 << 10)));
    assert_eq!(layout.mmio_window_mib(), (4 * 128 + 32) << 10);
}

#[test]
fn an_amd_card_is_alone_under_its_root_port() {
    let root = host([0, 0]);
    let mut cards = cards(&[("rx7900xtx", 0, "a"), ("rx7900xtx", 0, "a"), ("rtx5090", 0, "b")]);
    for (vm_card, id) in cards.iter_mut().zip(["1002:744c", "1002:744c", "10de:2b85"]) {
        vm_card.card.physical.id = id.to_owned();
        vm_card.card.functions.push("audio".to_owned());
    }
    let layout = Layout::plan(&cards, 1, 4096, &HostMemory { root: root.path(), promised: Vec::new() });
    let slots: Vec<_> = layout.slots().map(|slot| (slot.gpu_id.as_str(), slot.functions.len())).collect();
    assert_eq!(slots, [("0", 1), ("1", 1), ("2", 2), ("", 1), ("", 1)]);
    let resets: Vec<_> = layout.gpus().map(|slot| slot.function_resets).collect();
    assert_eq!(resets, [FunctionResets::OnceOpen, FunctionResets::OnceOpen, FunctionResets::Never]);
}

#[test]
fn geforce_cards_get_no_clique_and_one_vcpu_gets_one_node() {
    let root = host([0, 0]);
    let cards = cards(&[("rtx4090", 0, "a"), ("rtx4090", 0, "a"), ("rtx4090", 1, "")]);
    let layout = Layout::plan(&cards, 1, 4096, &HostMemory { root: root.path(), promised: Vec::new() });
    assert_eq!((layout.nodes.len(), layout.nodes[0].host_node), (1, None));
    assert!(layout.slots().all(|slot| slot.clique.is_none()));
}

#[test]
fn memory_is_as_near_and_as_huge_as_the_host_can_still_give() {
    let root = host([8, 32]);
    let plan = |gib: u32, promised: u32| {
        let promised = vec![HugePages { node: Some(1), page_mib: 1024, count: promised }];
        let layout = Layout::plan(&cards(&[("t4", 1, "")]), 2, gib * 1024, &HostMemory { root: root.path(), promised });
        (layout.hugepage_mib, layout.nodes[0].host_node)
    };
    assert_eq!(plan(32, 0), (Some(1024), Some(1)));
    assert_eq!(plan(32, 4), (Some(1024), None));
    assert_eq!(plan(32, 16), (None, Some(1)));
    assert_eq!(plan(100, 0), (None, None));
}
