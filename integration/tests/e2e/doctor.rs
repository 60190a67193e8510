//! Tests of `gpucloudd doctor` on made-up sysfs trees.

mod bundle;
mod real_cards;

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use gpucloud_integration::{Sandbox, run};
use serde_json::{Value, json};

/// Makes a sandbox with a made-up sysfs tree in `sys`.
///
/// Each row is a device: address, id, class, IOMMU group and driver, with `-` for none. Then come `FILE=CONTENT`,
/// `LINK->TARGET`, `under=ADDRESS` and `dead`. A `~` in content is a space.
fn machine(rows: &str) -> Sandbox {
    let sandbox = Sandbox::enter();
    let root = sandbox.path("sys");
    let mut homes = HashMap::<&str, PathBuf>::new();
    let with_parent = |path: PathBuf| fs::create_dir_all(path.parent().unwrap()).map(|()| path).unwrap();
    fs::create_dir_all(root.join("bus/pci/devices")).unwrap();
    for row in rows.lines().map(|row| row.split_whitespace().collect::<Vec<_>>()) {
        let [address, id, class, group, driver, ref extras @ ..] = row[..] else { continue };
        let above = extras.iter().find_map(|extra| extra.strip_prefix("under="));
        let home =
            above.map_or(root.join("devices/pci0000:00"), |above| homes[above].clone()).join(format!("0000:{address}"));
        let write = |name: &str, content: &[u8]| fs::write(with_parent(home.join(name)), content).unwrap();
        let link = |name: &str, target: &str| symlink(target, with_parent(home.join(name))).unwrap();
        for (name, value) in [("vendor", &id[..4]), ("device", &id[5..]), ("class", &format!("{class}00"))] {
            write(name, format!("0x{value}\n").as_bytes());
        }
        write("config", &[if extras.contains(&"dead") { 0xff } else { 1 }; 64]);
        for (name, target) in
            [("iommu_group", group), ("driver", driver)].into_iter().filter(|(_, target)| *target != "-")
        {
            link(name, &format!("../{target}"));
        }
        for extra in extras.iter().filter(|extra| !extra.starts_with("under=")) {
            match (extra.split_once("->"), extra.split_once('=')) {
                (Some((name, target)), _) => link(name, target),
                (_, Some((name, content))) => write(name, content.replace('~', " ").as_bytes()),
                _ => {}
            }
        }
        symlink(&home, root.join(format!("bus/pci/devices/0000:{address}"))).unwrap();
        homes.insert(address, home);
    }
    sandbox
}

/// Runs doctor on the machine's tree, and returns the exit code and the report.
fn doctor(machine: &Sandbox, flags: &str) -> (i32, Value) {
    doctor_with(machine, &format!("--sysfs sys {flags}"))
}

fn doctor_with(machine: &Sandbox, flags: &str) -> (i32, Value) {
    let ran = run(&mut machine.program_command("gpucloudd", &format!("doctor -o json {flags}")));
    (ran.code.unwrap(), serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:?}")))
}

/// Runs doctor on a machine of `rows`, and returns its GPUs. For each GPU in order, `expected` has a text that the
/// GPU's problems must contain, or an empty text if the GPU must be usable.
#[track_caller]
fn assert_gpu_problems(rows: &str, expected: &[&str]) -> Vec<Value> {
    let (code, report) = doctor(&machine(rows), "");
    let gpus = report["gpus"].as_array().unwrap().clone();
    assert_eq!((gpus.len(), code == 0), (expected.len(), expected.contains(&"")), "{report:#}");
    for (gpu, cause) in gpus.iter().zip(expected) {
        assert!(gpu["usable"] == cause.is_empty() && gpu["problems"].to_string().contains(cause), "{cause}: {gpu:#}");
    }
    gpus
}

/// Adds the facts that sysfs lacks, as a bundle holds them: those of a sound machine, with these `changes`.
fn add_facts(machine: &Sandbox, changes: Value) {
    let mut host = json!({
        "kernel": [6, 12], "kernel_arguments": [], "remaps_interrupts": true, "has_vfio_pci": true,
        "cpu_address_bits": 46, "memory_mib": 131_072, "qemu": [10, 0],
    });
    host.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    machine.write("sys/gpucloud.json", json!({"format": 1, "host": host}).to_string());
}

fn load_nvidia_drm(machine: &Sandbox, version: &str, modeset: &str, users: u32) {
    machine.sh(&format!(
        "mkdir -p sys/module/nvidia sys/module/nvidia_drm/parameters; cd sys/module; echo {version} >nvidia/version
         echo {modeset} >nvidia_drm/parameters/modeset; echo {users} >nvidia_drm/refcnt"
    ));
}

fn column(gpus: &[Value], field: &str) -> Value {
    gpus.iter().map(|gpu| gpu[field].clone()).collect()
}

#[test]
fn only_gpus_are_listed_and_one_that_the_catalogue_lacks_gets_its_name() {
    let gpus = assert_gpu_problems(
        "00:02.0 8086:4680 0300 1 i915 boot_vga=1
         00:0b.0 8086:7d1d 1200 2 intel_vpu
         01:00.0 102b:0536 0300 3 mgag200
         02:00.0 1002:515e 0300 4 radeon
         03:00.0 10ee:5004 1200 5 -
         04:00.0 10de:2520 0300 6 nouveau numa_node=-1
         05:00.0 8086:56a0 0300 7 - numa_node=1",
        &["", ""],
    );
    assert_eq!(
        json!([column(&gpus, "model"), column(&gpus, "generation"), column(&gpus, "numa_node")]),
        json!([["rtx3060mobile", "arca770"], ["Ampere", "Alchemist"], [null, 1]])
    );
}

#[test]
fn a_group_is_usable_only_if_the_host_can_do_without_all_of_it() {
    assert_gpu_problems(
        "00:03.0 1022:1452 0600 1 -
         00:03.1 1022:1453 0604 1 pcieport
         01:00.0 10de:1eb8 0302 1 - under=00:03.1
         02:00.0 10de:1eb8 0302 2 -
         12:00.0 144d:a808 0108 2 -
         03:00.0 10de:1eb8 0302 3 -
         13:00.0 1b21:2142 0c03 3 xhci_hcd
         04:00.0 10de:1eb8 0302 4 -
         14:00.0 1b21:2142 0c03 4 pci-stub
         05:00.0 10de:2204 0300 5 -
         05:00.1 10de:1aef 0403 6 snd_hda_intel
         15:00.0 15b3:101b 0207 6 mlx5_core
         06:00.0 1002:164e 0300 7 amdgpu
         06:00.3 1022:15b6 0c03 8 xhci_hcd
         07:00.0 10de:1eb8 0302 - -",
        &["", "12:00.0 (disk controller", "13:00.0 (USB controller", "", "15:00.0 (network", "integrated", "VT-d"],
    );
}

#[test]
fn cards_of_one_group_share_a_unit_and_its_fate() {
    let gpus = assert_gpu_problems(
        "01:00.0 10de:2204 0300 1 -
         02:00.0 10de:2684 0300 1 -
         03:00.0 10de:2204 0300 2 - boot_vga=1
         04:00.0 10de:2204 0300 2 -
         05:00.0 10de:2204 0300 3 -
         06:00.0 10de:2204 0300 3 -
         06:00.1 10de:1aef 0403 3 - dead",
        &["", "", "initcall_blacklist=sysfb_init", "boot display", "only with 0000:06:00.0", "off the bus"],
    );
    assert_eq!(gpus[1]["unit"], gpus[0]["unit"]);
    let (code, taken) = doctor(&machine("03:00.0 10de:2204 0300 2 - boot_vga=1"), "--take-boot-display");
    assert!(code == 0 && taken["gpus"][0]["warnings"].to_string().contains("vfio-pci.ids=10de:2204"), "{taken}");
}

#[test]
fn the_narrowest_link_on_the_way_counts() {
    let navi = |bus: u8, lanes: &str| {
        format!(
            "1{bus}:00.0 1002:1478 0604 1{bus} pcieport {lanes}
             2{bus}:00.0 1002:1479 0604 2{bus} pcieport under=1{bus}:00.0 current_link_width=16
             3{bus}:00.0 1002:73a3 0300 3{bus} - under=2{bus}:00.0 current_link_width=16 max_link_width=16\n"
        )
    };
    let rows = navi(1, "current_link_width=4 max_link_width=16") + &navi(2, "current_link_width=8 max_link_width=8");
    let gpus = assert_gpu_problems(&rows, &["", ""]);
    assert!(gpus[0]["warnings"].to_string().contains("link is x4") && gpus[1]["warnings"] == json!([]), "{gpus:?}");
}

#[test]
fn an_nvswitch_board_goes_out_whole() {
    let gpus = assert_gpu_problems(
        "01:00.0 10de:2330 0302 1 -
         02:00.0 10de:2330 0302 2 -
         03:00.0 10de:27b8 0302 3 -
         04:00.0 10de:22a3 0680 4 nvidia-nvswitch
         05:00.0 10de:22a3 0680 2 nvidia-nvswitch",
        &["", "", ""],
    );
    assert_eq!(column(&gpus, "unit"), json!(["0000:01:00.0", "0000:01:00.0", "0000:03:00.0"]));
    assert_eq!(gpus[0]["functions"], json!(["0000:01:00.0", "0000:04:00.0", "0000:05:00.0"]));
}

#[test]
fn slices_are_models_of_their_own() {
    let mdev = "c7b3a5e0-0000-4000-8000-000000000001";
    let rows = format!(
        "01:00.0 1002:74a1 1200 1 gim sriov_numvfs=1
         01:02.0 1002:74b5 1200 2 - physfn->../0000:01:00.0
         02:00.0 10de:26b9 0302 3 nvidia sriov_numvfs=2
         02:00.4 10de:26b9 0302 4 nvidia physfn->../0000:02:00.0 nvidia/current_vgpu_type=1150
         02:00.5 10de:26b9 0302 5 nvidia physfn->../0000:02:00.0 nvidia/current_vgpu_type=0
         03:00.0 10de:20b5 0302 6 nvidia sriov_numvfs=1
         03:00.4 10de:20b5 0302 7 nvidia physfn->../0000:03:00.0 mdev_supported_types/t/name=GRID~A100D-2-20C \
            {mdev}/mdev_type->../mdev_supported_types/t {mdev}/iommu_group->../8"
    );
    let gpus = assert_gpu_problems(&rows, &["slices", "", "slices", "", "slices", ""]);
    let slices: Vec<_> = gpus.into_iter().filter(|gpu| gpu["slice"] == true).collect();
    assert_eq!(column(&slices, "model"), json!(["vf-mi300x", "vgpu-l40s-1150", "vgpu-a100d-2-20c"]));
    assert_eq!(column(&slices, "address"), json!(["0000:01:02.0", "0000:02:00.4", mdev]));
}

#[test]
fn an_unsafe_vfio_mode_or_a_wrong_directory_is_named() {
    let machine = machine("01:00.0 10de:1eb8 0302 1 -");
    assert!(
        run(&mut machine.program_command("gpucloudd", "doctor --sysfs sys"))
            .ok()
            .contains("t4 (10de:1eb8, Turing): usable")
    );
    machine.sh("mkdir -p sys/module/vfio/parameters; echo Y >sys/module/vfio/parameters/enable_unsafe_noiommu_mode");
    let (code, report) = doctor(&machine, "");
    assert!(code == 1 && report["gpus"][0]["usable"] == false && report["problems"].to_string().contains("no-IOMMU"));
    run(&mut machine.program_command("gpucloudd", "doctor --sysfs sys/module")).fails(2, "has no bus/pci/devices");
}
