//! The fuzz target for a sysfs tree. The tree has a card behind a switch, a virtual function and a mediated device.
//!
//! The input replaces the contents of files. The input is cut at each byte 0x1e, and a piece's first byte picks the
//! file.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use gpucloud_common::ids::check_name;
use gpucloud_hostd::{AcceptedRisks, diagnose};
use tempfile::TempDir;

use crate::typed::CATALOGUE;

const BRIDGES: [&str; 3] = ["0000:00:01.0", "0000:01:00.0", "0000:02:00.0"];
const CARD: [&str; 3] = ["0000:03:00.0", "0000:03:00.1", "0000:03:00.4"];

struct Machine {
    root: TempDir,
    /// The files that the input can replace, each with its usual content.
    files: Vec<(PathBuf, &'static str)>,
}

static MACHINE: LazyLock<Machine> = LazyLock::new(|| {
    let root = tempfile::tempdir().unwrap();
    let mut files = Vec::new();
    let link = |path: PathBuf, target: &Path| {
        [path.parent().unwrap(), target].iter().for_each(|directory| fs::create_dir_all(directory).unwrap());
        symlink(target, path).unwrap();
    };
    let at = |path: &str| root.path().join(path);
    let slot = BRIDGES.iter().fold(at("devices/pci0000:00"), |path, bridge| path.join(bridge));
    let bridges = slot.ancestors().take(BRIDGES.len()).map(|dir| (dir.to_owned(), "0x060400", "1"));
    let [gpu, audio, slice] = CARD.map(|address| slot.join(address));
    let functions = [(gpu.clone(), "0x030000", "2"), (audio, "0x040300", "2"), (slice.clone(), "0x030200", "3")];
    for (dir, class, group) in functions.into_iter().chain(bridges) {
        link(at("bus/pci/devices").join(dir.file_name().unwrap()), &dir);
        link(dir.join("iommu_group"), &at("kernel/iommu_groups").join(group));
        let usual = [
            ("vendor", "0x10de"),
            ("device", "0x2230"),
            ("class", class),
            ("config", ""),
            ("resource", "0x1000000 0x1ffffff 0x200"),
            ("numa_node", "0"),
            ("current_link_width", "16"),
            ("max_link_width", "16"),
        ];
        files.extend(usual.map(|(name, content)| (dir.join(name), content)));
    }
    link(slice.join("physfn"), &gpu);
    link(gpu.join("virtfn0"), &slice);
    link(gpu.join("00000000-0000-0000-0000-000000000001/mdev_type"), &at("nvidia-1"));
    fs::create_dir(slice.join("nvidia")).unwrap();
    files.extend([(gpu.join("boot_vga"), "0"), (gpu.join("sriov_numvfs"), "1")]);
    files.extend([(slice.join("nvidia/current_vgpu_type"), "7"), (at("nvidia-1/name"), "GRID A6000-2Q")]);
    files.push((at("nvidia-1/description"), "framebuffer=2048M"));
    Machine { root, files }
});

pub fn diagnose_tree(input: &[u8]) -> bool {
    let Machine { root, files } = &*MACHINE;
    let mut contents = Vec::from_iter(files.iter().map(|(_, usual)| usual.as_bytes()));
    for (which, content) in input.split(|byte| *byte == 0x1e).filter_map(<[u8]>::split_first) {
        contents[usize::from(*which) % files.len()] = content;
    }
    files.iter().zip(contents).for_each(|((path, _), content)| fs::write(path, content).unwrap());
    let diagnosis = diagnose(Some(root.path()), &CATALOGUE, AcceptedRisks::default()).unwrap();
    // A controller would refuse the whole host otherwise.
    diagnosis.gpus.iter().for_each(|gpu| check_name("GPU model", &gpu.model).unwrap());
    diagnosis.gpus.iter().any(|gpu| gpu.usable)
}
