//! Every GPU of a machine, and whether it can be passed through. `doctor` prints this, and the host goes by it.

mod holders;
mod layout;
mod machine;
mod names;
mod slices;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpucloud_api::gpu::Catalogue;
use gpucloud_api::v1::GpuModel;
pub use holders::refuse_if_held;
use serde::Serialize;

use super::sysfs::{self, AMD, Function, NVIDIA};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub message: String,
    pub fix: String,
}

pub(crate) fn finding(message: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { message: message.into(), fix: fix.into() }
}

impl std::fmt::Display for Finding {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}. {}", self.message, self.fix)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Form {
    #[default]
    Emulated,
    Whole,
    /// A virtual function that goes to vfio-pci.
    Virtual,
    /// A virtual function that stays on its vendor's driver, which serves VFIO itself.
    VendorVirtual,
    Mediated,
}

#[derive(Debug, Clone, Default)]
pub struct Card {
    /// A PCI address, or a mediated device's UUID.
    pub address: String,
    pub form: Form,
    pub dir: PathBuf,
    /// The physical function: the card's own, or the one that a slice is cut from.
    pub physical: Function,
    pub model: GpuModel,
    /// What a VM gets of it.
    pub functions: Vec<String>,
    /// Its board's NVSwitches, on the board's first card.
    pub nvswitches: Vec<String>,
    /// The first address among the cards that go out together.
    pub unit: String,
    /// Empty unless the card has one that no other card has.
    pub serial: String,
    pub place: String,
    pub numa_node: Option<u32>,
    /// The PCIe switch that it is under.
    pub switch: Option<String>,
    pub bars_mib: u64,
    pub problems: Vec<Finding>,
    pub warnings: Vec<Finding>,
}

impl Card {
    pub fn is_slice(&self) -> bool {
        !matches!(self.form, Form::Whole | Form::Emulated)
    }

    /// The functions that must be on vfio-pci.
    pub fn to_bind(&self) -> impl Iterator<Item = &String> {
        self.functions.iter().chain(&self.nvswitches).filter(|_| matches!(self.form, Form::Whole | Form::Virtual))
    }

    /// Each of `functions` and `nvswitches` as VFIO opens it.
    pub fn device_dir(&self, function: &str) -> PathBuf {
        match self.form {
            Form::Mediated => self.dir.clone(),
            _ => sysfs::device_dir(Path::new(sysfs::ROOT), function),
        }
    }
}

/// What the operator has accepted.
#[derive(Debug, Clone, Copy, Default)]
pub struct Leeway {
    pub take_boot_display: bool,
    pub allow_acs_override: bool,
}

#[derive(Debug, Default)]
pub struct Survey {
    pub cards: Vec<Card>,
    /// These rule out every card.
    pub problems: Vec<Finding>,
    pub warnings: Vec<Finding>,
}

impl Survey {
    /// This machine, with the checks that need more than sysfs. `named` count as GPUs whoever made them.
    pub fn of_machine(catalogue: &Catalogue, leeway: Leeway, named: &[String]) -> Result<Self> {
        let mut survey = Self::of_tree(Path::new(sysfs::ROOT), catalogue, leeway, named)?;
        machine::check_kernel(&mut survey, Path::new("/"), leeway);
        machine::check_vfio_module(&mut survey);
        holders::check(&mut survey.cards);
        layout::spread_problems(&mut survey.cards);
        Ok(survey)
    }

    pub fn of_tree(root: &Path, catalogue: &Catalogue, leeway: Leeway, named: &[String]) -> Result<Self> {
        let devices =
            sysfs::scan(root).with_context(|| format!("cannot read the PCI devices in {}", root.display()))?;
        let mut survey = Self::default();
        let mut names = names::Names::new(catalogue);
        let mut slots = BTreeSet::new();
        let gpus = devices.iter().filter(|device| is_gpu(device, catalogue, named) && !device.is_virtual());
        for gpu in gpus.filter(|gpu| slots.insert(gpu.slot())) {
            survey.cards.push(whole(gpu, names.model(&gpu.id), &devices));
        }
        // The operator's catalogue may name any device whose slices are to be offered.
        let is_sliceable =
            |device: &&Function| is_gpu(device, catalogue, named) || catalogue.by_pci_id(&device.id).is_some();
        for parent in devices.iter().filter(is_sliceable).filter(|device| !device.is_virtual()) {
            survey.cards.extend(slices::of(parent, &names.model(&parent.id), &devices, catalogue));
        }
        survey.cards.sort_by(|a, b| a.address.cmp(&b.address));
        let serials: Vec<_> = survey.cards.iter().map(|card| card.serial.clone()).collect();
        for card in &mut survey.cards {
            if serials.iter().filter(|serial| **serial == card.serial).count() > 1 {
                card.serial.clear();
            }
        }
        layout::judge(&mut survey, &devices, root, leeway);
        machine::check_vfio_modes(&mut survey, root);
        layout::spread_problems(&mut survey.cards);
        Ok(survey)
    }

    /// The first thing that keeps a card from being passed through.
    pub fn obstacle<'a>(&'a self, card: &'a Card) -> Option<&'a Finding> {
        card.problems.first().or(self.problems.first())
    }
}

/// Management chips, virtual displays, integrated graphics and other accelerators have a GPU's class too.
fn is_gpu(device: &Function, catalogue: &Catalogue, named: &[String]) -> bool {
    const SERVER_BOARD_CHIPS: [&str; 3] = ["1002:515e", "1002:4752", "1002:5159"];
    let is_on_root_bus = device.address.split(':').nth(1) == Some("00");
    let is_discrete_intel = device.id.starts_with("8086:") && device.class != 0x1200 && !is_on_root_bus;
    let is_from_a_gpu_maker = device.id.starts_with(NVIDIA) || device.id.starts_with(AMD) || is_discrete_intel;
    device.has_gpu_class()
        && (named.contains(&device.address)
            || catalogue.by_pci_id(&device.id).is_some()
            || (is_from_a_gpu_maker && !SERVER_BOARD_CHIPS.contains(&device.id.as_str())))
}

fn whole(gpu: &Function, model: GpuModel, devices: &[Function]) -> Card {
    let own = || devices.iter().filter(|other| other.slot() == gpu.slot() && !other.is_bridge() && !other.is_virtual());
    Card {
        address: gpu.address.clone(),
        form: Form::Whole,
        dir: gpu.dir.clone(),
        physical: gpu.clone(),
        model,
        functions: own().map(|function| function.address.clone()).collect(),
        serial: if gpu.is_off_the_bus() { None } else { gpu.serial() }.unwrap_or_default(),
        place: gpu.place(),
        numa_node: gpu.numa_node(),
        switch: gpu.switch(),
        bars_mib: own().map(Function::bars_mib).sum(),
        ..Card::default()
    }
}
