//! Tests of `gpucloudd doctor --bundle`, and of `--sysfs` with a bundle.

use std::fs;

use gpucloud_integration::{Sandbox, run};
use serde_json::{Value, json};

use super::{add_facts, doctor, doctor_with, load_nvidia_drm, machine};

const MDEV: &str = "c7b3a5e0-1111-4222-8333-444455556666";
const HIVE: &str = "1234605616436508552";

/// Makes a machine with something for each check to find. Each name or serial number on the machine contains "secret".
fn awkward_machine() -> Sandbox {
    let machine = machine(&format!(
        "00:01.0 8086:1901 0604 1 pcieport current_link_width=4
         01:00.0 10de:1e30 0300 2 nvidia under=00:01.0 max_link_width=16 numa_node=1 vpd=secret-part label=secret-slot \
            subsystem_vendor=0x10de subsystem_device=0x129e resource=0x0~0x7fffffffff~0x0 iommu/intel-iommu/cap=260000
         01:00.1 10de:10f7 0403 2 snd_hda_intel under=00:01.0
         02:00.0 1002:740f 0380 3 amdgpu xgmi_hive_info/xgmi_hive_id={HIVE} unique_id=secret-id serial_number=secret
         03:00.0 1002:740f 0380 4 amdgpu xgmi_hive_info/xgmi_hive_id={HIVE}
         04:00.0 1002:744c 0300 5 amdgpu revision=0xce boot_vga=1
         05:00.0 10de:20b5 0302 6 nvidia sriov_numvfs=1 virtfn0->../0000:05:00.4
         05:00.4 10de:20b5 0302 7 nvidia physfn->../0000:05:00.0 mdev_supported_types/t/name=GRID~A100D-2-20C \
            {MDEV}/mdev_type->../mdev_supported_types/t {MDEV}/iommu_group->../8 {MDEV}/nvidia/vm_name=secret-vm
         06:00.0 10de:2520 0300 9 -
         16:00.0 15b3:101b 0207 9 mlx5_core net/secret0/address=secret-mac
         07:00.0 10de:1eb8 0302 10 - dead
         08:00.0 10de:1eb8 0302 - -
         09:00.0 1002:66a1 0380 11 - reset_method=device_specific
         0a:00.0 10de:2684 0300 12 nouveau"
    ));
    // The capability "Device Serial Number" starts the extended config space.
    let config = [&[1; 64][..], b"secret-vpd", &[0; 182], &[3, 0, 1, 0], b"secretSN"].concat();
    machine.write("sys/bus/pci/devices/0000:02:00.0/config", config);
    machine.sh("mkdir -p sys/class/iommu/dmar0 sys/module/vendor_reset sys/module/secret_module");
    load_nvidia_drm(&machine, "550.163.01", "Y", 0);
    add_facts(
        &machine,
        json!({
            "qemu": [7, 2],
            "kernel_arguments": ["root=UUID=secret-disk", "ip=::::secret-host", "pcie_acs_override=downstream"],
            "holders": {"programs": {"0000:0a:00.0": "secret-job (process 7)"}, "vmms": {"3": "secret-job (process 7)"}},
        }),
    );
    machine
}

#[test]
fn a_bundle_gives_the_verdicts_of_its_machine() {
    let machine = awkward_machine();
    machine.write("config.toml", "gpu_models = [{ name = 'ours', pci_ids = ['10de:1eb8'], vram_gb = 16 }]");
    let (code, original) = doctor(&machine, "--bundle report.tar.gz --allow-acs-override --config config.toml");
    let original = original.to_string();
    for verdict in ["quadrortx8000", "rx7900gre", "ours", "nvidia_drm", "address bits", "x4", "ROCm", "secret-job"] {
        assert!(original.contains(verdict), "{verdict}: {original}");
    }

    machine.sh("rm -r sys; mkdir unpacked; tar -xzf report.tar.gz -C unpacked; tar -cf plain.tar -C unpacked .");
    let new_mdev = machine.sh("find unpacked -name 'ffffffff-*' -printf %f");
    let expected = original.replace(MDEV, new_mdev.trim()).replace("secret-job (process 7)", "(names withheld)");
    let expected: Value = serde_json::from_str(&expected).unwrap();
    for copy in ["report.tar.gz", "unpacked", "plain.tar"] {
        assert_eq!(doctor_with(&machine, &format!("--sysfs {copy}")), (code, expected.clone()), "{copy}");
    }
}

#[test]
fn a_bundle_holds_no_serial_number_or_name() {
    let machine = awkward_machine();
    doctor(&machine, "--bundle report.tar.gz");
    machine.sh("gzip -dk report.tar.gz; mkdir unpacked; tar -xf report.tar -C unpacked");
    let bytes = fs::read(machine.path("report.tar")).unwrap();
    let content = String::from_utf8_lossy(&bytes);
    assert!(content.contains("pcie_acs_override=downstream"));
    for secret in ["secret", MDEV, HIVE, machine.home().to_str().unwrap()] {
        assert!(!content.contains(secret), "{secret}");
    }
    let config = fs::read(machine.path("unpacked/bus/pci/devices/0000:02:00.0/config")).unwrap();
    assert_eq!(config[0x100..], [3, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0], "the card still has a serial number");
}

#[test]
fn this_machine_and_one_without_a_gpu_are_bundled_too() {
    let machine = machine("");
    let empty = doctor(&machine, "--bundle empty.tar.gz");
    assert_eq!(empty.0, 1);
    assert_eq!(doctor_with(&machine, "--sysfs empty.tar.gz"), empty);

    // Only the names of the programs that hold a card may differ.
    let summary = |(code, report): (i32, Value)| {
        let usable = super::column(report["gpus"].as_array().unwrap(), "usable");
        json!([code, usable, report["problems"], report["warnings"]])
    };
    let this = summary(doctor_with(&machine, "--bundle this.tar.gz"));
    assert_eq!(summary(doctor_with(&machine, "--sysfs this.tar.gz")), this);
    run(&mut machine.program_command("gpucloudd", "doctor --sysfs sys --bundle no/such"))
        .fails(1, "cannot write the bundle");
}

#[test]
fn a_bad_bundle_is_refused_with_the_cause() {
    let machine = machine("01:00.0 10de:1eb8 0302 1 -");
    doctor(&machine, "--bundle good.tar.gz");
    for (script, cause) in [
        (": >../bad", "not a tar archive"),
        ("seq 1000 >../bad", "not a tar archive"),
        ("head -c 200 ../good.tar.gz >../bad", "damaged or cut short"),
        ("gzip -dc ../good.tar.gz | head -c 4096 >../bad", "cut short"),
        ("tar -cf ../bad devices", "has no bus/pci/devices"),
        ("touch f; tar -cPf ../bad --transform 's,^f,../outside,' f", "path leads out"),
        ("touch ../outside; tar -cPf ../bad \"$(realpath ../outside)\"; rm ../outside", "path leads out"),
        ("ln -s ../../outside bus/l; tar -cf ../bad .", "link leads out"),
        ("ln -s .. bus/up; ln -s up/../outside bus/l; tar -cf ../bad .", "link leads out"),
        ("ln -s bus l; touch f; tar -cf ../bad --transform 's,^f,l/f,' l f", "below a link"),
        ("mkfifo f; tar -cf ../bad .", "not a file, a directory or a symbolic link"),
        ("truncate -s 2M f; tar -czf ../bad .", "larger than 1 MiB"),
        ("echo '{\"format\": 2, \"new\": 1}' >gpucloud.json; tar -cf ../bad .", "upgrade gpucloudd"),
        ("echo '{\"format\": 1, \"hots\": 1}' >gpucloud.json; tar -cf ../bad .", "gpucloud.json: unknown field `hots`"),
    ] {
        machine.sh(&format!("rm -rf work; mkdir work; cd work; tar -xzf ../good.tar.gz; {script}"));
        run(&mut machine.program_command("gpucloudd", "doctor --sysfs bad")).fails(2, cause);
        assert!(!machine.path("outside").exists(), "{script}");
    }
}
