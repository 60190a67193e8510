//! Tests a host with two NUMA nodes, a PCIe switch and hugepages.

use gpucloud_integration::Rig;
use serde_json::json;

use super::for_each_vmm;
use crate::suspend::Operator;

/// Returns QEMU's options for three cards. Two cards are in one IOMMU group under a switch on node 0. The third card is
/// on node 1, which has memory and no CPU, and has a further function with a BAR that only fits above 4 GiB.
fn hardware() -> String {
    // A bochs-display has a 32-bit BAR that would hold the large BAR below 4 GiB too.
    let card = |port: &str| format!("-device virtio-gpu-pci,bus={port},addr=0.0,multifunction=on ");
    let node = |n: u32, cpus| {
        format!(
            "-object memory-backend-ram,id=ram{n},size=2G -numa node,memdev=ram{n}{cpus} \
             -device pxb-pcie,id=node{n},bus=pcie.0,bus_nr={},numa_node={n} -device pcie-root-port,id=port{n},bus=node{n},chassis={n} ",
            64 + 64 * n
        )
    };
    let below_switch = |n: u32| {
        let port = format!("down{n}");
        format!(
            "-device xio3130-downstream,id={port},bus=switch,addr=0.{},multifunction=on,chassis={n} {}",
            n - 2,
            card(&port)
        )
    };
    let large_bar = "-device pci-testdev,bus=port1,addr=0.2,membar=4G".to_owned();
    let switch = "-device x3130-upstream,id=switch,bus=port0 ".to_owned();
    [node(0, ",cpus=0"), node(1, ""), switch, below_switch(2), below_switch(3), card("port1"), large_bar].concat()
}

for_each_vmm!(a_guest_has_the_shape_of_its_cards_and_memory_beside_them);
fn a_guest_has_the_shape_of_its_cards_and_memory_beside_them(vmm: &str) {
    let rig = Rig::for_vmm(vmm, &hardware());
    let pools = "/sys/devices/system/node/node?/hugepages/hugepages-2048kB";
    rig.sh(&format!("for pool in {pools}; do echo 300 >$pool/nr_hugepages; done")).ok();
    rig.sh("sed -i 's/1234:1111/1af4:1050/' cloud.toml").ok();
    rig.up(&format!("--gpus all --vmm {vmm}"));
    let gpus = rig.json("gpu list");
    let shape: Vec<_> = gpus.as_array().unwrap().iter().map(|gpu| json!([gpu["unit"], gpu["numa_node"]])).collect();
    assert_eq!(shape, [json!(["0000:43:00.0", 0]), json!(["0000:43:00.0", 0]), json!(["0000:81:00.0", 1])]);

    rig.ctl("vm create big --gpu rigcardx3 --vcpus 2 --memory 752M --disk 2G").ok();
    assert_eq!(rig.sh(&format!("cat {pools}/free_hugepages | xargs")).ok(), "92 132");
    // The script prints each card's NUMA node, and how many bridges are above the card.
    let read_shape = || {
        rig.ssh(
            "big",
            "for card in $(lspci -D -d 1af4:1050 | cut -c-12); do cd -P /sys/bus/pci/devices/$card
            echo $(cat numa_node):$(($(pwd | tr -cd / | wc -c) - 4)); done | xargs
         cat /sys/devices/system/node/node?/cpulist | xargs",
        )
    };
    let seen = read_shape();
    assert_eq!(seen, if vmm == "cloud-hypervisor" { "0:0 0:0 1:0\n0 1" } else { "0:1 0:1 1:1\n0 1" });
    let bar = rig.ssh("big", "lspci -v -d 1b36:0005 | grep size=4G");
    assert!(
        bar.split_whitespace().nth(2).is_some_and(|at| u64::from_str_radix(at, 16).is_ok_and(|at| at >= 1 << 32)),
        "{bar}"
    );

    // The guest has the same shape after a resume. Only NVIDIA's driver may have the cards at a suspension.
    rig.await_obstacle("big", "the driver virtio-pci has its GPUs");
    rig.ssh("big", "for card in $(lspci -D -d 1af4:1050 | cut -c-12); do echo $card | sudo tee /sys/bus/pci/drivers/virtio-pci/unbind; done");
    rig.await_obstacle("big", "");
    rig.ctl("vm suspend big").ok();
    assert_eq!(rig.sh(&format!("cat {pools}/free_hugepages | xargs")).ok(), "300 300");
    rig.ctl("vm start big").ok();
    assert_eq!(
        (read_shape(), rig.sh(&format!("cat {pools}/free_hugepages | xargs")).ok()),
        (seen, "92 132".to_owned())
    );

    rig.ctl("vm delete big -y").ok();
    assert_eq!(rig.sh(&format!("cat {pools}/free_hugepages | xargs")).ok(), "300 300");
    assert!(rig.json("gpu list").as_array().unwrap().iter().all(|gpu| gpu["state"] == "FREE"));
}
