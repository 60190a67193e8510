//! Loads and saves the host's durable state: a record for each VM, the GPU state file, and the membership of a cloud.
//!
//! The messages are defined in `hostd/proto`. Each has a format number, and a newer format is refused.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
pub use generated::*;
use gpucloud_api::link::{Blob, Image};
use gpucloud_api::v1::Manifest;
use gpucloud_api::v1::manifest::Firmware;
use gpucloud_common::files;
use prost::Message;

use crate::command::blocking;
use crate::data_dir::VmDir;

#[allow(clippy::all, reason = "generated")]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/gpucloud.hostd.rs"));
}

pub const RECORD_FILE: &str = "record";
const RECORD_FORMAT: u32 = 1;
const GPU_STATE_FILE: &str = "gpus";
const GPU_STATE_FORMAT: u32 = 1;
const MEMBERSHIP_FORMAT: u32 = 1;

/// The error for a file that a newer release has written.
#[derive(Debug)]
pub struct NewerFormat(u32);

impl std::fmt::Display for NewerFormat {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "it has format {}; run the newer release that wrote it", self.0)
    }
}

/// Reads a message from a file. A missing file gives the default message.
fn load<T: Message + Default>(path: &Path, format_of: fn(&T) -> u32, newest: u32) -> Result<T> {
    let read = || {
        let message = T::decode(files::if_present(fs::read(path))?.unwrap_or_default().as_slice())?;
        let format = format_of(&message);
        ensure!(format <= newest, NewerFormat(format));
        Ok(message)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

async fn save(path: PathBuf, message: impl Message) -> Result<()> {
    let bytes = message.encode_to_vec();
    blocking(move || Ok(files::write_private(&path, bytes)?)).await
}

impl VmRecord {
    pub fn load(dir: &VmDir) -> Result<Self> {
        Self::load_in(dir.path())
    }

    pub fn load_in(directory: &Path) -> Result<Self> {
        load(&directory.join(RECORD_FILE), |record: &Self| record.format, RECORD_FORMAT)
    }

    pub async fn save(&self, dir: &VmDir) -> Result<()> {
        save(dir.file(RECORD_FILE), Self { format: RECORD_FORMAT, ..self.clone() }).await
    }
}

impl PinnedImage {
    pub fn of(image: &Image) -> Self {
        let digest = |part: &Option<Blob>| part.clone().unwrap_or_default().digest;
        let Manifest { firmware, driver, .. } = *image.manifest();
        let [root, kernel, initramfs] = [&image.root, &image.kernel, &image.initramfs].map(digest);
        Self { root, kernel, initramfs, qcow2_mib: image.qcow2_mib, firmware, driver }
    }

    /// Lists the digests of the image's parts.
    pub fn parts(&self) -> impl Iterator<Item = &str> {
        [&self.root, &self.kernel, &self.initramfs].into_iter().map(String::as_str).filter(|part| !part.is_empty())
    }

    pub fn root_format(&self) -> &'static str {
        if self.qcow2_mib > 0 { "qcow2" } else { "raw" }
    }

    /// Whether the image is a disk that a tenant has uploaded, which boots through firmware.
    pub fn is_imported(&self) -> bool {
        self.firmware() != Firmware::NoFirmware
    }
}

impl GpuStateFile {
    pub fn load(directory: &Path) -> Result<Self> {
        load(&directory.join(GPU_STATE_FILE), |state_file: &Self| state_file.format, GPU_STATE_FORMAT)
    }

    pub async fn save(self, directory: &Path) -> Result<()> {
        save(directory.join(GPU_STATE_FILE), Self { format: GPU_STATE_FORMAT, boot_id: boot_id(), ..self }).await
    }
}

impl MembershipFile {
    pub fn load(path: &Path) -> Result<Self> {
        load(path, |file: &Self| file.format, MEMBERSHIP_FORMAT)
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        Ok(files::write_private(path, Self { format: MEMBERSHIP_FORMAT, ..self.clone() }.encode_to_vec())?)
    }
}

/// Returns the kernel's id for this boot of the machine, with its trailing newline.
pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").expect("Linux has a boot id")
}
