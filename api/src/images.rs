//! The types and rules for images that clients, controllers and hosts share.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use gpucloud_common::hash::is_sha256_hex;
use gpucloud_common::units::{GIB, format_mib};
use gpucloud_common::{Invalid, invalid};
use serde::{Deserialize, Serialize};

use crate::link::{Blob, Image};
use crate::v1::manifest::{Driver, Firmware};
use crate::v1::upload_header::Kind;
use crate::v1::{GpuModel, Manifest, UploadHeader};

/// The size limit of an uploaded file, and of an image as a host keeps it.
pub const MAX_IMAGE_MIB: u32 = 64 * GIB;
pub const MAX_WORKDIR_MIB: u32 = 2 * GIB;
const MAX_KERNEL_MIB: u32 = 512;
/// The family of the models that are slices of a card, made by NVIDIA's vGPU software.
const VGPU_FAMILY: &str = "vgpu";
/// An image lists this among its generations if it has NVIDIA's vGPU guest driver.
const VGPU_GENERATION: &str = "vGPU";

/// The content of `NAME.json` in a machine's image cache. Each part is given by its SHA-256 digest.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BuiltImage {
    pub name: String,
    /// The digest of the recipe that the image was built from.
    pub recipe: String,
    /// The root disk, which is a raw ext4 file system.
    pub root: String,
    pub kernel: String,
    pub initramfs: String,
    /// Whether the image was built because a VM needed it, and not because an operator asked for it.
    #[serde(default)]
    pub built_on_demand: bool,
    #[serde(default)]
    pub manifest: Manifest,
    /// The settings that were given in place of the recipe's defaults.
    #[serde(default)]
    pub settings: BTreeMap<String, String>,
}

impl BuiltImage {
    pub fn parts(&self) -> [&str; 3] {
        [&self.root, &self.kernel, &self.initramfs]
    }

    pub fn path_in(cache: &Path, name: &str) -> PathBuf {
        cache.join(format!("{name}.json"))
    }

    pub fn part_in(cache: &Path, digest: &str) -> PathBuf {
        cache.join("blobs").join(digest)
    }
}

/// Converts bytes to MiB, rounding up.
pub fn bytes_to_mib(bytes: u64) -> u32 {
    bytes.div_ceil(1 << 20).try_into().unwrap_or(u32::MAX)
}

impl GpuModel {
    /// Returns what an image must list among its generations to serve this model, or "" if that is unknown.
    ///
    /// A vGPU needs a driver of its own, whatever the generation of its card.
    pub fn driver_generation(&self) -> &str {
        if self.family() == VGPU_FAMILY { VGPU_GENERATION } else { &self.generation }
    }
}

impl Manifest {
    /// Returns whether the image's driver is known to work with the model.
    pub fn supports_model(&self, model: &GpuModel) -> bool {
        self.generations.iter().any(|generation| generation.eq_ignore_ascii_case(model.driver_generation()))
    }

    /// Returns whether a VM may combine this image with the model. An image without a driver leaves the driver to its
    /// user.
    pub fn allows_model(&self, model: &GpuModel) -> bool {
        self.driver() == Driver::NoDriver || model.driver_generation().is_empty() || self.supports_model(model)
    }

    pub fn has_kubernetes(&self) -> bool {
        !self.kubernetes_version.is_empty()
    }

    pub fn has_firmware(&self) -> bool {
        self.firmware() != Firmware::NoFirmware
    }

    pub fn without_packages(&self) -> Self {
        let Self {
            driver, driver_version, cuda_version, generations, proprietary, firmware, kubernetes_version, ..
        } = self;
        Self {
            driver: *driver,
            driver_version: driver_version.clone(),
            cuda_version: cuda_version.clone(),
            generations: generations.clone(),
            proprietary: *proprietary,
            firmware: *firmware,
            kubernetes_version: kubernetes_version.clone(),
            packages: Vec::new(),
        }
    }
}

impl Image {
    /// Returns the root disk, and the kernel and the initramfs if the image has them.
    pub fn parts(&self) -> impl Iterator<Item = &Blob> {
        [&self.root, &self.kernel, &self.initramfs].into_iter().flatten()
    }

    pub fn manifest(&self) -> &Manifest {
        static EMPTY: LazyLock<Manifest> = LazyLock::new(Manifest::default);
        self.manifest.as_ref().unwrap_or(&EMPTY)
    }

    /// Checks the parts and their digests, which come from other machines and become file names.
    pub fn is_well_formed(&self) -> bool {
        let count = if self.manifest().has_firmware() { 1 } else { 3 };
        self.root.is_some() && self.parts().count() == count && self.parts().all(|part| is_sha256_hex(&part.digest))
    }

    pub fn without_packages(&self) -> Self {
        Self { manifest: Some(self.manifest().without_packages()), ..self.clone() }
    }

    pub fn min_disk_mib(&self) -> u32 {
        self.qcow2_mib.max(self.root.as_ref().map_or(0, |root| bytes_to_mib(root.bytes)))
    }

    pub fn size_mib(&self) -> u32 {
        bytes_to_mib(self.parts().map(|part| part.bytes).sum())
    }
}

impl UploadHeader {
    /// Checks the sizes of the files, and returns the number of bytes that follow the header.
    pub fn check(&self) -> Result<u64, Invalid> {
        let limits: &[_] = match self.kind() {
            Kind::Disk => &[("the disk", MAX_IMAGE_MIB)],
            Kind::Parts => {
                &[("the root disk", MAX_IMAGE_MIB), ("the kernel", MAX_KERNEL_MIB), ("the initramfs", MAX_KERNEL_MIB)]
            }
            Kind::Workdir => &[("the working directory", MAX_WORKDIR_MIB)],
            Kind::Unspecified => return Err(invalid!("an upload must begin with a header that gives its kind")),
        };
        if self.lengths.len() != limits.len() {
            return Err(invalid!("this kind of upload has {} files, not {}", limits.len(), self.lengths.len()));
        }
        for ((what, limit), length) in limits.iter().zip(&self.lengths) {
            match bytes_to_mib(*length) {
                0 => return Err(invalid!("{what} is empty")),
                mib if mib > *limit => {
                    return Err(invalid!("{what} is larger than the limit of {}", format_mib(*limit)));
                }
                _ => {}
            }
        }
        Ok(self.lengths.iter().sum())
    }
}
