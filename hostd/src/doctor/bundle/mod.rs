//! Bundles: archives from which `doctor --sysfs` gives the verdicts of the machine that they were made on.
//!
//! A bundle is a gzipped tar file. It holds a small sysfs tree (`tree`), and beside it a manifest with the facts that
//! sysfs lacks. It holds no serial number and no name, so that an operator can attach it to a public bug report.

mod archive;
mod tree;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use gpucloud_api::gpu::Catalogue;
use gpucloud_api::v1::GpuModel;
use gpucloud_common::files::if_present;
use gpucloud_common::{ids, text};
use serde::{Deserialize, Serialize};

use self::archive::Member;
pub use self::archive::unpack;
use super::setup::HostSetup;
use super::target::Target;
use crate::gpu::survey::HostFacts;
use crate::sysfs;

const MANIFEST: &str = "gpucloud.json";
const FORMAT: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Manifest {
    format: u32,
    /// The release of the gpucloudd that wrote the bundle.
    release: String,
    pub host: Option<HostFacts>,
    pub setup: Option<HostSetup>,
    /// The titles of the machine's GPUs in its own `pci.ids`.
    pub titles: Option<BTreeMap<String, String>>,
    /// The models that the operator has added to the catalogue or changed in it.
    pub gpu_models: Vec<GpuModel>,
    pub take_boot_display: bool,
    pub allow_acs_override: bool,
}

impl Manifest {
    /// Reads the manifest of an unpacked bundle. A bare copy of /sys has none.
    pub fn read(root: &Path) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        let Some(bytes) = if_present(fs::read(root.join(MANIFEST))).context(MANIFEST)? else { return Ok(None) };
        let json = text::decode(&bytes);
        let Header { format } = serde_json::from_str(&json).context(MANIFEST)?;
        ensure!(
            format == FORMAT,
            "it has format {format}, and this gpucloudd reads format {FORMAT}; upgrade gpucloudd"
        );
        let manifest: Self = serde_json::from_str(&json).context(MANIFEST)?;
        for model in &manifest.gpu_models {
            ids::check_name("GPU model", &model.name).context(MANIFEST)?;
        }
        Ok(Some(manifest))
    }
}

/// Writes a bundle of the machine to `file`.
pub fn write(target: &Target, file: &Path) -> Result<()> {
    let machine = &target.machine;
    let devices = sysfs::scan(&machine.sysfs).context("cannot read the PCI devices")?;
    let built_in = Catalogue::builtin();
    // A built-in model that has only lost a PCI id to one of the operator's models need not be stored, because it loses
    // that id again when the bundle is read.
    let is_built_in = |model: &GpuModel| {
        built_in.models().iter().any(|original| {
            let has_no_new_id = model.pci_ids.iter().all(|id| original.pci_ids.contains(id));
            has_no_new_id && GpuModel { pci_ids: original.pci_ids.clone(), ..model.clone() } == *original
        })
    };
    let manifest = Manifest {
        format: FORMAT,
        release: gpucloud_common::node::RELEASE.to_owned(),
        host: machine.facts.clone().map(HostFacts::anonymous),
        setup: target.setup.clone(),
        titles: Some(machine.titles_of(&devices)),
        gpu_models: target.catalogue.models().iter().filter(|model| !is_built_in(model)).cloned().collect(),
        take_boot_display: target.leeway.take_boot_display,
        allow_acs_override: target.leeway.allow_acs_override,
    };
    let mut members = tree::copy(&machine.sysfs, &devices);
    members.insert(MANIFEST.into(), Member::File(serde_json::to_vec_pretty(&manifest)?));
    fs::write(file, archive::pack(&members)?)?;
    Ok(())
}
