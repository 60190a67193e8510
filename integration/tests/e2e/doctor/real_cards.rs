//! Tests of what doctor says about the awkward parts of real cards and their hosts.

use serde_json::{Value, json};

use super::{add_facts, assert_gpu_problems, column, doctor, load_nvidia_drm, machine};

#[test]
fn cards_that_share_an_id_are_told_apart_by_subsystem_or_revision() {
    let rows = "01:00.0 10de:1e30 0300 1 - subsystem_vendor=0x1028 subsystem_device=0x129e
         02:00.0 10de:1e30 0300 2 - subsystem_vendor=0x10de subsystem_device=0x12ba
         03:00.0 10de:25b6 0302 3 - subsystem_vendor=0x10de subsystem_device=0x157e
         04:00.0 10de:25b6 0302 4 - subsystem_vendor=0x10de subsystem_device=0x14a9
         05:00.0 1002:744c 0300 5 - subsystem_vendor=0x1002 subsystem_device=0x0e3b revision=0xcc
         06:00.0 1002:744c 0300 6 - subsystem_vendor=0x1da2 subsystem_device=0x475e
         07:00.0 1002:744c 0300 7 -
         08:00.0 1002:66a1 0300 8 - revision=0x06";
    assert_eq!(
        column(&assert_gpu_problems(rows, &[""; 8]), "model"),
        json!(["quadrortx8000", "quadrortx6000", "a2", "a16", "rx7900xt", "rx7900gre", "rx7900xtx", "provii"])
    );

    let machine = machine(rows);
    machine.write("config.toml", "gpu_models = [{ name = 'mine', pci_ids = ['10DE:1e30/10de:12BA'], vram_gb = 24 }]");
    let (_, report) = doctor(&machine, "--config config.toml");
    assert_eq!(json!([report["gpus"][0]["model"], report["gpus"][1]["model"]]), json!(["quadrortx8000", "mine"]));
}

#[test]
fn nvidia_drm_stands_in_the_way_only_where_an_unbind_would_hang() {
    let machine = machine("01:00.0 10de:2230 0300 1 nvidia\n02:00.0 10de:2230 0300 2 vfio-pci");
    for (version, modeset, users, expected) in [
        ("550.163.01", "Y", 3, "problem"),
        ("580.95.05", "Y", 1, "problem"),
        ("550.163.01", "Y", 0, "warning"),
        ("550.163.01", "N", 3, "nothing"),
        ("580.105.08", "Y", 3, "nothing"),
        ("590.44.01", "Y", 3, "nothing"),
    ] {
        load_nvidia_drm(&machine, version, modeset, users);
        let (_, report) = doctor(&machine, "");
        let card = &report["gpus"][0];
        let names_the_module = |findings: &str| card[findings][0]["fix"].to_string().contains("nvidia_drm");
        assert_eq!(card["usable"], expected != "problem", "{version}: {card:#}");
        assert_eq!(names_the_module("problems"), expected == "problem", "{version}: {card:#}");
        assert_eq!(names_the_module("warnings"), expected == "warning", "{version}: {card:#}");
        assert_eq!(json!([report["gpus"][1]["usable"], report["gpus"][1]["warnings"]]), json!([true, []]));
    }
}

#[test]
fn a_hive_is_one_unit() {
    let units = |rows: &str, expected: &[&str]| {
        let gpus = assert_gpu_problems(rows, expected);
        gpus.iter().map(|gpu| &gpu["unit"].as_str().unwrap()[5..10]).collect::<Vec<_>>().join(" ")
    };
    let two_hives = "01:00.0 1002:740c 0380 1 amdgpu xgmi_hive_info/xgmi_hive_id=71
         02:00.0 1002:740c 0380 2 amdgpu xgmi_hive_info/xgmi_hive_id=72
         03:00.0 1002:740c 0380 3 amdgpu xgmi_hive_info/xgmi_hive_id=71";
    assert_eq!(units(two_hives, &[""; 3]), "01:00 02:00 01:00");

    let unknown_hives = "01:00.0 1002:74a1 1200 1 vfio-pci
         02:00.0 1002:74a1 1200 2 amdgpu xgmi_hive_info/xgmi_hive_id=71
         03:00.0 1002:740f 0380 3 -
         04:00.0 1002:740f 0380 4 -";
    assert_eq!(units(unknown_hives, &[""; 4]), "01:00 01:00 03:00 04:00");

    let virtual_functions = "01:00.0 1002:74a1 1200 1 gim sriov_numvfs=1
         01:02.0 1002:74b5 1200 2 - physfn->../0000:01:00.0
         02:00.0 1002:74a1 1200 3 gim sriov_numvfs=1
         02:02.0 1002:74b5 1200 4 - physfn->../0000:02:00.0";
    assert_eq!(units(virtual_functions, &["slices", "", "slices", ""]), "01:00 01:02 01:00 02:02");
}

/// Returns all warnings about a machine with these facts, which must have a usable GPU all the same.
fn warnings(rows: &str, facts: Value) -> String {
    let machine = machine(rows);
    add_facts(&machine, facts);
    let (code, report) = doctor(&machine, "");
    assert_eq!(code, 0, "{report:#}");
    let owners = report["gpus"].as_array().unwrap().iter().chain([&report]);
    owners.flat_map(|owner| owner["warnings"].as_array().unwrap()).map(Value::to_string).collect()
}

#[test]
fn warnings_say_what_to_install() {
    let amd = "01:00.0 1002:74a1 1200 1 -";
    assert_eq!(warnings(amd, json!({"qemu": [8, 1], "kernel": [6, 5]})), "");
    assert!(warnings(amd, json!({"qemu": [7, 2]})).contains("Install QEMU 8.1"));
    assert!(warnings(amd, json!({"kernel": [6, 1]})).contains("Linux 6.5"));

    let under_a_switch = |id| {
        format!(
            "00:01.0 8086:1901 0604 1 pcieport
             01:00.0 10b5:8747 0604 2 pcieport under=00:01.0
             02:08.0 10b5:8747 0604 3 pcieport under=01:00.0
             02:10.0 10b5:8747 0604 4 pcieport under=01:00.0
             03:00.0 {id} 0300 5 - under=02:08.0
             04:00.0 {id} 0300 6 - under=02:10.0"
        )
    };
    let old = json!({"qemu": [7, 2], "kernel": [6, 1]});
    assert!(warnings(&under_a_switch("10de:2230"), old.clone()).contains("QEMU 7.2 cannot form GPUDirect cliques"));
    assert_eq!(warnings(&under_a_switch("10de:2684"), old), "");
    assert_eq!(warnings(&under_a_switch("10de:2230"), json!({})), "");
    assert!(warnings("01:00.0 10de:2230 0300 1 -", json!({"qemu": null})).contains("Scrub VMs"));

    let vgpu = "02:00.0 10de:26b9 0302 3 nvidia sriov_numvfs=1
         02:00.4 10de:26b9 0302 4 nvidia physfn->../0000:02:00.0 nvidia/current_vgpu_type=1150";
    assert!(warnings(vgpu, json!({})).contains("vGPU guest driver"));
}

#[test]
fn too_few_address_bits_for_all_cards_are_a_warning() {
    // Each card has BARs of 32 GiB and a little more, and so gets a window of 64 GiB.
    let cards = |count: u32, extra: &str| {
        let row = |bus| format!("0{bus}:00.0 10de:2684 0300 {bus} - resource=0x0~0x801ffffff~0x0 {extra}\n");
        (1..=count).map(row).collect::<String>()
    };
    assert_eq!(warnings(&cards(5, ""), json!({"cpu_address_bits": 39})), "");
    let cpu = warnings(&cards(6, ""), json!({"cpu_address_bits": 39}));
    assert!(cpu.contains("needs 576 GiB") && cpu.contains("CPU's 39 address bits") && cpu.contains("Resizable BAR"));
    assert!(warnings(&cards(6, "iommu/intel-iommu/cap=260000"), json!({})).contains("IOMMU's 39 address bits"));
}

#[test]
fn the_fix_for_a_boot_display_spares_its_twin() {
    let gpus = assert_gpu_problems(
        "01:00.0 10de:2684 0300 1 nvidia boot_vga=1
         01:00.1 10de:22ba 0403 1 snd_hda_intel
         02:00.0 10de:2684 0300 2 nvidia
         02:00.1 10de:22ba 0403 2 snd_hda_intel",
        &["driverctl set-override 0000:01:00.1 vfio-pci", ""],
    );
    let fix = gpus[0]["problems"][0]["fix"].to_string();
    assert!(!fix.contains("vfio-pci.ids=") && fix.contains("also take 0000:02:00.0"), "{fix}");
}
