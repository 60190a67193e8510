//! `gpucloudd doctor`: checks whether a machine can pass its GPUs through, and says how to fix what is wrong.
//!
//! It changes nothing. The checks of the cards come from `gpu::survey`, so a host applies the same checks when it
//! starts.

mod bundle;
mod setup;
mod target;

use std::path::Path;

use anyhow::{Context, Result};
use gpucloud_api::gpu::Catalogue;
use gpucloud_api::v1::host;
use serde::Serialize;

use self::target::Target;
use crate::gpu::survey::{AcceptedRisks, Card, Finding, Survey, finding};
use crate::sysfs;

#[derive(Serialize)]
pub struct Diagnosis {
    pub gpus: Vec<Verdict>,
    /// These rule out every card.
    pub problems: Vec<Finding>,
    pub warnings: Vec<Finding>,
}

/// The result for one card.
#[derive(Serialize)]
pub struct Verdict {
    pub address: String,
    pub model: String,
    pub generation: String,
    pub pci_id: String,
    pub driver: Option<String>,
    pub usable: bool,
    pub slice: bool,
    /// The PCI functions that go to a VM with the card. A board's NVSwitches are listed with the board's first card.
    pub functions: Vec<String>,
    pub unit: String,
    pub numa_node: Option<u32>,
    pub problems: Vec<Finding>,
    pub warnings: Vec<Finding>,
}

/// Checks `copy`, which is a copy of /sys or a bundle. Without `copy`, checks this machine.
pub fn diagnose(copy: Option<&Path>, catalogue: &Catalogue, leeway: AcceptedRisks) -> Result<Diagnosis> {
    let target = Target::open(copy, catalogue, leeway)?;
    let mut survey = Survey::run(&target.machine, &target.catalogue, target.leeway, &[], |_| {})?;
    if let Some(setup) = &target.setup {
        setup.check(&mut survey);
    }
    if survey.cards.is_empty() {
        let fix = "Check that `lspci` shows the card, that it has power, and that Above 4G Decoding is on in the \
                   firmware. To try gpucloud without one, use `gpucloudd up --emulate-gpus a6000x8`";
        survey.problems.insert(0, finding("this machine has no GPU", fix));
    }
    let verdict = |card: &Card| Verdict {
        address: card.address.clone(),
        model: card.model.name.clone(),
        generation: card.model.generation.clone(),
        pci_id: card.physical.id.clone(),
        driver: sysfs::link_name(&card.dir, "driver"),
        usable: survey.obstacle(card).is_none(),
        slice: card.is_slice(),
        functions: [card.functions.as_slice(), &card.nvswitches].concat(),
        unit: card.unit.clone(),
        numa_node: card.numa_node,
        problems: card.problems.clone(),
        warnings: card.warnings.clone(),
    };
    Ok(Diagnosis {
        gpus: survey.cards.iter().map(verdict).collect(),
        problems: survey.problems,
        warnings: survey.warnings,
    })
}

/// Writes a bundle to `file`, from which [`diagnose`] gives the verdicts that it gives with these arguments.
pub fn write_bundle(copy: Option<&Path>, catalogue: &Catalogue, leeway: AcceptedRisks, file: &Path) -> Result<()> {
    let target = Target::open(copy, catalogue, leeway)?;
    bundle::write(&target, file).with_context(|| format!("cannot write the bundle {}", file.display()))
}

impl Survey {
    /// Lists all problems and warnings in the form in which the cloud shows them.
    pub(crate) fn findings(&self) -> Vec<host::Finding> {
        let mut all = Vec::new();
        let mut add = |gpu: &str, is_problem: bool, findings: &[Finding]| {
            for Finding { message, fix } in findings.iter().cloned() {
                all.push(host::Finding { gpu: gpu.to_owned(), is_problem, message, fix });
            }
        };
        add("", true, &self.problems);
        add("", false, &self.warnings);
        for card in &self.cards {
            add(&card.address, true, &card.problems);
            add(&card.address, false, &card.warnings);
        }
        all
    }
}
