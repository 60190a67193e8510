//! Finds slices: the virtual functions and mediated devices that the operator has cut from a card.
//!
//! A slice's model is in the family `vf` or `vgpu`, so that a request for a whole card never gets a slice.

use std::path::Path;

use gpucloud_api::gpu::Catalogue;
use gpucloud_api::v1::GpuModel;
use gpucloud_common::ids::nearest_name;

use super::{Card, CardType};
use crate::sysfs::{self, Function, link_name, read_number, read_value};

/// Lists the slices of the card `parent`, whose model is `model`.
pub fn find(parent: &Function, model: &GpuModel, devices: &[Function], catalogue: &Catalogue) -> Vec<Card> {
    let card = SlicedCard { function: parent, model, catalogue };
    let mut slices = card.mediated_devices_on(parent);
    for function in devices.iter().filter(|device| link_name(&device.dir, "physfn").as_ref() == Some(&parent.address)) {
        if function.dir.join("mdev_supported_types").exists() {
            slices.extend(card.mediated_devices_on(function));
        } else {
            slices.extend(card.virtual_function(function));
        }
    }
    slices
}

/// The physical card that slices are cut from.
struct SlicedCard<'a> {
    function: &'a Function,
    model: &'a GpuModel,
    catalogue: &'a Catalogue,
}

impl SlicedCard<'_> {
    /// Lists the mediated devices on `function`, which is the card itself or one of its virtual functions.
    fn mediated_devices_on(&self, function: &Function) -> Vec<Card> {
        let mut slices = Vec::new();
        for name in sysfs::list_dir(&function.dir) {
            let dir = function.dir.join(name);
            if dir.is_symlink() {
                continue;
            }
            let Some(type_id) = link_name(&dir, "mdev_type") else { continue };
            let title = read_value(&dir, "mdev_type/name").filter(|name| !name.is_empty()).unwrap_or(type_id);
            let title = title.trim_start_matches("GRID ").trim_start_matches("NVIDIA ");
            let vram_mib = framebuffer_mib(&read_value(&dir, "mdev_type/description").unwrap_or_default());
            slices.push(self.new_slice(&dir, CardType::Mediated, &format!("vgpu-{title}"), vram_mib.unwrap_or(0)));
        }
        slices
    }

    /// Describes a virtual function as a slice. Returns `None` for one of NVIDIA's on which no vGPU has been created.
    fn virtual_function(&self, function: &Function) -> Option<Card> {
        let model_name = &self.model.name;
        let mut slice = match read_number(&function.dir, "nvidia/current_vgpu_type") {
            Some(0) => return None,
            Some(vgpu_type) => {
                self.new_slice(&function.dir, CardType::VendorVirtual, &format!("vgpu-{model_name}-{vgpu_type}"), 0)
            }
            None => {
                let mut slice = self.new_slice(&function.dir, CardType::Virtual, &format!("vf-{model_name}"), 0);
                // AMD's tools print a virtual function as "AMD Instinct MI300X VF".
                slice.model.add_aliases_from(&format!("{model_name} VF"));
                slice
            }
        };
        slice.place = format!("{}/vf{}", self.function.place(), virtfn_index(self.function, function));
        slice.bars_mib = function.bars_mib();
        Some(slice)
    }

    fn new_slice(&self, dir: &Path, card_type: CardType, model_name: &str, vram_mib: u32) -> Card {
        let address = dir.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Card {
            card_type,
            dir: dir.to_owned(),
            physical: self.function.clone(),
            model: self.slice_model(model_name, vram_mib),
            functions: vec![address.clone()],
            place: address.clone(),
            numa_node: self.function.numa_node(),
            address,
            ..Card::default()
        }
    }

    /// Takes the model from the operator's catalogue if it is there. Otherwise the slice's rank is its share of the
    /// card's, by memory.
    fn slice_model(&self, name: &str, vram_mib: u32) -> GpuModel {
        let name = nearest_name(name).unwrap_or_default();
        if let Some(listed) = self.catalogue.models().iter().find(|listed| listed.name == name) {
            return listed.clone();
        }
        let whole = self.model;
        let rank = (u64::from(whole.rank) * u64::from(vram_mib)).checked_div(whole.vram_mib.into()).unwrap_or(0) as u32;
        GpuModel { name, vram_mib, rank, generation: whole.generation.clone(), ..GpuModel::default() }
    }
}

/// Returns the number of a virtual function within its parent. Unlike its address, that number is stable.
fn virtfn_index(parent: &Function, function: &Function) -> String {
    let leads_there = |name: &String| link_name(&parent.dir, name).as_ref() == Some(&function.address);
    let link = sysfs::list_dir(&parent.dir).into_iter().filter(|name| name.starts_with("virtfn")).find(leads_there);
    link.map_or(function.address.clone(), |name| name["virtfn".len()..].to_owned())
}

/// Parses a vGPU's memory size from NVIDIA's description, such as `num_heads=1, frl_config=60, framebuffer=10240M`.
fn framebuffer_mib(description: &str) -> Option<u32> {
    description.split_once("framebuffer=")?.1.split_once('M')?.0.parse().ok()
}
