//! Opens the machine that doctor checks: this machine, a copy of /sys, or a bundle.

use std::path::Path;

use anyhow::{Context, Result};
use gpucloud_api::gpu::Catalogue;
use gpucloud_common::invalid;
use tempfile::TempDir;

use super::bundle::{self, Manifest};
use super::setup::HostSetup;
use crate::gpu::survey::{AcceptedRisks, SurveyedMachine};
use crate::sysfs;

pub struct Target {
    pub machine: SurveyedMachine,
    /// The machine's tools and limits. A bare copy of /sys does not tell them.
    pub setup: Option<HostSetup>,
    pub catalogue: Catalogue,
    pub leeway: AcceptedRisks,
    /// Holds a bundle's files for as long as they are needed.
    _unpacked: Option<TempDir>,
}

impl Target {
    /// `copy` is a copy of /sys or a bundle. Without it, the target is this machine.
    pub fn open(copy: Option<&Path>, catalogue: &Catalogue, leeway: AcceptedRisks) -> Result<Self> {
        let catalogue = catalogue.clone();
        let Some(copy) = copy else {
            let setup = Some(HostSetup::gather());
            return Ok(Self { machine: SurveyedMachine::this(), setup, catalogue, leeway, _unpacked: None });
        };
        let refuse = |cause| invalid!("--sysfs: {} cannot be read as a bundle: {cause:#}", copy.display());

        let mut unpacked = None;
        if copy.is_file() {
            let directory = tempfile::tempdir().context("cannot create a directory to unpack the bundle in")?;
            bundle::unpack(copy, directory.path()).map_err(refuse)?;
            unpacked = Some(directory);
        }
        let root = unpacked.as_ref().map_or(copy, TempDir::path);
        if !sysfs::device_dir(root, "").is_dir() {
            let advice = "give a copy of /sys, or a file from `gpucloudd doctor --bundle`";
            return Err(invalid!("--sysfs: {} has no bus/pci/devices; {advice}", copy.display()).into());
        }

        let manifest = Manifest::read(root).map_err(refuse)?.unwrap_or_default();
        let has_own_models = catalogue.models() != Catalogue::builtin().models();
        Ok(Self {
            machine: SurveyedMachine { sysfs: root.to_owned(), facts: manifest.host, titles: manifest.titles },
            setup: manifest.setup,
            catalogue: if has_own_models { catalogue } else { Catalogue::with_models(&manifest.gpu_models) },
            leeway: AcceptedRisks {
                take_boot_display: leeway.take_boot_display || manifest.take_boot_display,
                allow_acs_override: leeway.allow_acs_override || manifest.allow_acs_override,
            },
            _unpacked: unpacked,
        })
    }
}
