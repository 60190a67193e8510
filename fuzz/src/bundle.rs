//! The fuzz target for a file that is given to `gpucloudd doctor --sysfs` as a bundle.

use gpucloud_common::ids::check_name;
use gpucloud_hostd::{AcceptedRisks, diagnose};

use crate::typed::CATALOGUE;

pub fn replay(input: &[u8]) -> bool {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, input).unwrap();
    let Ok(diagnosis) = diagnose(Some(file.path()), &CATALOGUE, AcceptedRisks::default()) else { return false };
    diagnosis.gpus.iter().for_each(|gpu| check_name("GPU model", &gpu.model).unwrap());
    true
}
