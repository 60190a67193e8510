//! The virtual functions and mediated devices that the operator has cut from a card.
//!
//! Their models are of the families `vf` and `vgpu`, so that a request for a whole card never gets a slice.

use std::path::Path;

use gpucloud_api::gpu::Catalogue;
use gpucloud_api::v1::GpuModel;
use gpucloud_common::ids::nearest_name;

use super::{Card, CardType};
use crate::sysfs::{self, Function, link_name, number, value};

pub fn of(parent: &Function, model: &GpuModel, devices: &[Function], catalogue: &Catalogue) -> Vec<Card> {
    let slice = |dir: &Path, card_type, name: &str, vram_mib| {
        let address = dir.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let name = nearest_name(name).unwrap_or_default();
        // The operator's catalogue may describe it further.
        let listed = catalogue.models().iter().find(|listed| listed.name == name).cloned();
        let rank = (u64::from(model.rank) * u64::from(vram_mib)).checked_div(model.vram_mib.into()).unwrap_or(0) as u32;
        let derived = GpuModel { name, vram_mib, rank, generation: model.generation.clone(), ..GpuModel::default() };
        Card {
            card_type,
            dir: dir.to_owned(),
            physical: parent.clone(),
            model: listed.unwrap_or(derived),
            functions: vec![address.clone()],
            place: address.clone(),
            numa_node: parent.numa_node(),
            address,
            ..Card::default()
        }
    };
    let mediated = |holder: &Function| {
        let dirs = sysfs::names(&holder.dir).into_iter().map(|name| holder.dir.join(name));
        let with_type =
            dirs.filter(|dir| !dir.is_symlink()).filter_map(|dir| Some((link_name(&dir, "mdev_type")?, dir)));
        let card = |(type_id, dir): (String, std::path::PathBuf)| {
            let title = value(&dir, "mdev_type/name").filter(|name| !name.is_empty()).unwrap_or(type_id);
            let title = title.trim_start_matches("GRID ").trim_start_matches("NVIDIA ");
            let vram_mib = framebuffer_mib(&value(&dir, "mdev_type/description").unwrap_or_default());
            slice(&dir, CardType::Mediated, &format!("vgpu-{title}"), vram_mib.unwrap_or(0))
        };
        with_type.map(card).collect::<Vec<_>>()
    };

    let mut slices = mediated(parent);
    for function in devices.iter().filter(|f| link_name(&f.dir, "physfn").as_ref() == Some(&parent.address)) {
        let (card_type, name) = match number(&function.dir, "nvidia/current_vgpu_type") {
            _ if function.dir.join("mdev_supported_types").exists() => {
                slices.extend(mediated(function));
                continue;
            }
            // No vGPU has been created on it.
            Some(0) => continue,
            Some(vgpu_type) => (CardType::VendorVirtual, format!("vgpu-{}-{vgpu_type}", model.name)),
            None => (CardType::Virtual, format!("vf-{}", model.name)),
        };
        let mut card = slice(&function.dir, card_type, &name, 0);
        if card_type == CardType::Virtual {
            // AMD's tools print a virtual function as "AMD Instinct MI300X VF".
            card.model.add_aliases_from(&format!("{} VF", model.name));
        }
        slices.push(Card {
            place: format!("{}/vf{}", parent.place(), index(parent, function)),
            bars_mib: function.bars_mib(),
            ..card
        });
    }
    slices
}

fn index(parent: &Function, function: &Function) -> String {
    let leads_there = |name: &String| link_name(&parent.dir, name).as_ref() == Some(&function.address);
    let link = sysfs::names(&parent.dir).into_iter().filter(|name| name.starts_with("virtfn")).find(leads_there);
    link.map_or(function.address.clone(), |name| name["virtfn".len()..].to_owned())
}

/// From NVIDIA's `num_heads=1, frl_config=60, framebuffer=10240M, ...`.
fn framebuffer_mib(description: &str) -> Option<u32> {
    description.split_once("framebuffer=")?.1.split_once('M')?.0.parse().ok()
}
