//! Every GPU of a machine, and whether it can be passed through. `doctor` prints this, and the host goes by it.

mod address_space;
mod boot_display;
mod facts;
mod hive;
mod holders;
mod kernel;
mod names;
mod nvidia_drm;
mod slices;
mod software;
mod units;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpucloud_api::gpu::Catalogue;
use gpucloud_api::v1::GpuModel;
use serde::{Deserialize, Serialize};

pub use self::facts::{HostFacts, SurveyedMachine};
pub use self::hive::{ID_FILE as HIVE_ID_FILE, id_of as hive_id};
pub use self::holders::release_from_host_driver;
use crate::sysfs::{self, AMD, Function, NVIDIA};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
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
pub enum CardType {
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
    pub card_type: CardType,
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
    /// The id of its XGMI hive. Empty if it is in none, or if that is not known.
    pub hive: String,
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
        !matches!(self.card_type, CardType::Whole | CardType::Emulated)
    }

    /// Whether it can join a GPUDirect clique, and so copy straight to its neighbours. GeForce cards cannot.
    pub fn has_peer_to_peer(&self) -> bool {
        /// NVIDIA documents the clique capability for these.
        const GENERATIONS: [&str; 4] = ["Turing", "Ampere", "Ada", "Hopper"];
        let number = self.model.family().strip_prefix("rtx").unwrap_or_default();
        let is_geforce =
            self.model.name.starts_with("gtx") || matches!(number.as_bytes(), [b'2'..=b'5', b'0', b'5'..=b'9', ..]);
        self.card_type == CardType::Whole && !is_geforce && GENERATIONS.contains(&self.model.generation.as_str())
    }

    /// The functions that must be on vfio-pci.
    pub fn to_bind(&self) -> impl Iterator<Item = &String> {
        self.functions
            .iter()
            .chain(&self.nvswitches)
            .filter(|_| matches!(self.card_type, CardType::Whole | CardType::Virtual))
    }

    /// Each of `functions` and `nvswitches` as VFIO opens it.
    pub fn device_dir(&self, function: &str) -> PathBuf {
        match self.card_type {
            CardType::Mediated => self.dir.clone(),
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
    /// Finds and judges the machine's cards.
    ///
    /// The devices at the `named` addresses count as GPUs whoever made them. `recall` gets the cards before they are
    /// grouped into units, and can add what the caller remembers of them.
    pub fn of(
        machine: &SurveyedMachine,
        catalogue: &Catalogue,
        leeway: Leeway,
        named: &[String],
        recall: impl FnOnce(&mut [Card]),
    ) -> Result<Self> {
        let root = machine.sysfs.as_path();
        let devices =
            sysfs::scan(root).with_context(|| format!("cannot read the PCI devices in {}", root.display()))?;
        let mut survey = Self::find_cards(machine, &devices, catalogue, named);
        recall(&mut survey.cards);

        units::group_and_check(&mut survey, &devices, root, leeway);
        kernel::check_vfio_modes(&mut survey, root);
        software::check_guest_drivers(&mut survey.cards);
        if let Some(facts) = &machine.facts {
            kernel::check_kernel(&mut survey, root, facts, leeway);
            software::check_versions(&mut survey, facts);
            facts.holders.check(&mut survey.cards);
        }
        nvidia_drm::check(&mut survey.cards, root);
        units::propagate_problems(&mut survey.cards);
        address_space::check(&mut survey, machine.facts.as_ref());
        Ok(survey)
    }

    /// Finds the whole cards and the slices among `devices`.
    fn find_cards(machine: &SurveyedMachine, devices: &[Function], catalogue: &Catalogue, named: &[String]) -> Self {
        let titles = machine.titles_of(devices);
        let model_of = |device: &Function| names::model(&device.identity(), catalogue, &titles);
        let mut survey = Self::default();
        let mut slots = BTreeSet::new();
        let gpus = devices.iter().filter(|device| is_gpu(device, catalogue, named) && !device.is_virtual());
        for gpu in gpus.filter(|gpu| slots.insert(gpu.slot())) {
            survey.cards.push(whole_card(gpu, model_of(gpu), devices));
        }
        // The operator's catalogue may name any device whose slices are to be offered.
        let is_sliceable =
            |device: &&Function| is_gpu(device, catalogue, named) || catalogue.identify(&device.identity()).is_some();
        for parent in devices.iter().filter(is_sliceable).filter(|device| !device.is_virtual()) {
            survey.cards.extend(slices::of(parent, &model_of(parent), devices, catalogue));
        }
        survey.cards.sort_by(|a, b| a.address.cmp(&b.address));
        let serials: Vec<_> = survey.cards.iter().map(|card| card.serial.clone()).collect();
        for card in &mut survey.cards {
            if serials.iter().filter(|serial| **serial == card.serial).count() > 1 {
                card.serial.clear();
            }
        }
        survey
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
            || catalogue.identify(&device.identity()).is_some()
            || (is_from_a_gpu_maker && !SERVER_BOARD_CHIPS.contains(&device.id.as_str())))
}

fn whole_card(gpu: &Function, model: GpuModel, devices: &[Function]) -> Card {
    let own = || devices.iter().filter(|other| other.slot() == gpu.slot() && !other.is_bridge() && !other.is_virtual());
    Card {
        address: gpu.address.clone(),
        card_type: CardType::Whole,
        dir: gpu.dir.clone(),
        physical: gpu.clone(),
        model,
        functions: own().map(|function| function.address.clone()).collect(),
        serial: if gpu.is_off_the_bus() { None } else { gpu.serial() }.unwrap_or_default(),
        hive: hive_id(gpu).unwrap_or_default(),
        place: gpu.place(),
        numa_node: gpu.numa_node(),
        switch: gpu.switch(),
        bars_mib: own().map(Function::bars_mib).sum(),
        ..Card::default()
    }
}
