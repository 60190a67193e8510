//! Packs the stand-in for NVIDIA's driver, so that a test can install it in a guest of the base image as an owner would
//! install the real one.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use crate::run;

/// Installs the archive from stdin. The agent tests a driver when it starts, so the script restarts the agent and waits
/// for that test. The script has no single quote.
pub const INSTALL: &str = "sudo tar -xC / && sudo ldconfig && sudo systemctl restart gpucloud-agent &&
    until grep -qs unified /var/lib/gpucloud/suspend-proof.json && ! grep -q went.down /var/lib/gpucloud/suspend-proof.json
    do sleep 1; done";

macro_rules! built {
    ($name:literal) => {
        include_bytes!(concat!(env!("OUT_DIR"), "/", $name))
    };
}

const FILES: [(&str, &[u8]); 6] = [
    ("usr/lib/x86_64-linux-gnu/libcuda.so.1", built!("libcuda.so.1")),
    ("usr/bin/nvidia-smi", built!("nvidia-smi")),
    ("usr/bin/gpu-sum", built!("gpu-sum")),
    ("usr/bin/nvidia-modprobe", b"#!/bin/sh\n"),
    ("usr/bin/stand-in-module", include_bytes!("../../recipes/stand-in/files/usr/bin/stand-in-module")),
    ("etc/modprobe.d/stand-in.conf", include_bytes!("../../recipes/stand-in/files/etc/modprobe.d/stand-in.conf")),
];

/// Writes `driver.tar` into a directory.
pub fn write_archive(directory: &Path) {
    let root = tempfile::tempdir().unwrap();
    for (name, content) in FILES {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }
    let mut tar = Command::new("tar");
    run(tar.arg("-cf").arg(directory.join("driver.tar")).arg("-C").arg(root.path()).args(FILES.map(|(name, _)| name)))
        .ok();
}
