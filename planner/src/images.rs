//! Which image a VM gets if it names none, which GPUs an image suits, and so what each host should have at hand.

use std::collections::BTreeSet;

use gpucloud_api::link::{HostGpu, Image, Stock};
use gpucloud_api::v1::gpu::Kind;
use gpucloud_api::v1::{GpuModel, Manifest};
use gpucloud_common::guest::DEFAULT_IMAGE;
use gpucloud_images::built_in_manifests;
use gpucloud_state::store::vm::Claim;
use gpucloud_state::store::{Host, ImageChoice, Vm};
use gpucloud_state::{CLOUD, State};

const CONTAINERS: &str = "containers";
const KUBERNETES: &str = "kubernetes";
/// The families that NVIDIA's MIG user guide lists, and their export versions, as the catalogue names them.
const WITH_MIG: [&str; 12] =
    ["a30", "a100", "a800", "h20", "h100", "h200", "h800", "b200", "b300", "rtxpro4500", "rtxpro5000", "rtxpro6000"];
/// A board with at most this many SXM cards connects them directly, without NVSwitches.
const MAX_CARDS_WITHOUT_NVSWITCH: usize = 4;

/// The names of the built-in images that have a driver.
struct DriverImages {
    /// NVIDIA's current driver. Only this image has Fabric Manager, and building it needs NVIDIA's repository.
    upstream: &'static str,
    /// Debian's older driver, for a cloud that cannot reach that repository.
    debian: &'static str,
    /// Debian's driver for cards before Turing.
    legacy: &'static str,
    rocm: &'static str,
}

const FOR_VMS: DriverImages =
    DriverImages { upstream: "nvidia-upstream", debian: "nvidia", legacy: "nvidia-legacy", rocm: "rocm" };
const FOR_NODES: DriverImages = DriverImages {
    upstream: "nvidia-upstream-kubernetes",
    debian: "nvidia-kubernetes",
    legacy: "nvidia-legacy-kubernetes",
    rocm: "rocm-kubernetes",
};

pub fn has_mig(model: &GpuModel) -> bool {
    WITH_MIG.contains(&model.family())
}

pub fn suits(vm: &Vm, model: &GpuModel) -> bool {
    vm.manifest().is_none_or(|manifest| manifest.admits(model)) && (vm.spec().mig.is_empty() || has_mig(model))
}

/// Of one that the cloud has, or can build.
pub fn manifest_of<'a>(state: &'a State, key: &str) -> Option<&'a Manifest> {
    state.compute.images.get(key).map(Image::manifest).or_else(|| built_in_manifests().get(key))
}

pub fn is_forbidden(state: &State, manifest: &Manifest) -> bool {
    manifest.proprietary && state.is_open_source_only()
}

pub fn choice(state: &State, key: &str) -> ImageChoice {
    ImageChoice { key: key.to_owned(), manifest: manifest_of(state, key).map(Manifest::without_packages) }
}

/// The public images whose driver serves the model, best first. The cloud may have yet to build some of them.
fn candidates<'a>(state: &'a State, model: &GpuModel, is_node: bool, needs_fabric_manager: bool) -> Vec<&'a str> {
    let DriverImages { upstream, debian, legacy, rocm } = if is_node { FOR_NODES } else { FOR_VMS };
    // An image that was built only because one VM named it says nothing about what the operator wants.
    let operator_chose_debian = !state.compute.images.contains_key(upstream)
        && state.compute.images.get(debian).is_some_and(|image| !image.built_on_demand);
    let mut names = if operator_chose_debian { vec![debian, upstream] } else { vec![upstream, debian] };
    names.extend([legacy, rocm]);
    names.extend(state.images_of(CLOUD).filter(|image| !image.manifest().has_firmware()).map(|image| &*image.name));
    if needs_fabric_manager {
        names.retain(|name| ![FOR_VMS, FOR_NODES].iter().any(|images| [images.debian, images.legacy].contains(name)));
    }
    let will_do = |manifest: &Manifest| {
        manifest.serves(model) && !is_forbidden(state, manifest) && (manifest.has_kubernetes() || !is_node)
    };
    names.retain(|name| manifest_of(state, name).is_some_and(will_do));
    names
}

/// The best public image whose driver serves the model, on a host that is not known yet.
pub fn with_driver_for<'a>(state: &'a State, model: &GpuModel, is_node: bool) -> Option<&'a str> {
    candidates(state, model, is_node, false).first().copied()
}

/// Hosts do not report their NVSwitches, so this goes by the cards. Where it is wrong, the guest's agent says that
/// the image lacks Fabric Manager. Volta's boards are left out, because no built-in image would serve them.
fn is_on_nvswitch_board(host: &Host, model: &GpuModel) -> bool {
    let mut words = model.name.split('-').chain(model.tags.iter().map(String::as_str));
    let is_sxm = words.any(|word| word.starts_with("sxm"));
    let cards = host.inventory().gpus.iter().filter(|gpu| gpu.model == model.name).count();
    is_sxm && cards > MAX_CARDS_WITHOUT_NVSWITCH && built_in_manifests()[FOR_VMS.upstream].serves(model)
}

/// There are none for an emulated GPU, to which a driver is of no use.
fn candidates_for_gpu<'a>(state: &'a State, host: &Host, gpu: &HostGpu, is_node: bool) -> Vec<&'a str> {
    match host.model_of(gpu) {
        Some(model) if gpu.kind() != Kind::Emulated => {
            candidates(state, model, is_node, is_on_nvswitch_board(host, model))
        }
        _ => Vec::new(),
    }
}

pub fn default_for(state: &State, vm: &Vm, host_id: &str, gpus: &[String]) -> ImageChoice {
    let host = state.fleet.hosts.get(&host_id.into());
    let for_gpus = host.and_then(|host| {
        let gpu = host.gpu(gpus.first()?)?;
        candidates_for_gpu(state, host, gpu, vm.node.is_some()).first().copied()
    });
    let has_tools = vm.needs_docker || (!vm.job_id.is_empty() && state.compute.images.contains_key(CONTAINERS));
    let plain = if has_tools { CONTAINERS } else { DEFAULT_IMAGE };
    choice(state, for_gpus.unwrap_or(if vm.node.is_some() { KUBERNETES } else { plain }))
}

pub fn stock_for(state: &State, host: &Host) -> Stock {
    if host.is_simulated() {
        return Stock::default();
    }
    let (inventory, mut stock) = (host.inventory(), Stock::default());
    for digest in &inventory.blobs {
        // An image that was made after the backup is unknown to a restored cloud.
        if state.needs_blob(digest) || state.is_restore_unconfirmed() {
            stock.keep.push(digest.clone());
        } else if state.cloud.discarded_blobs.contains(digest) {
            stock.discard.push(digest.clone());
        }
    }
    let mut keys = BTreeSet::from([DEFAULT_IMAGE]);
    let mut buildable = BTreeSet::new();
    for gpu in &inventory.gpus {
        let candidates = candidates_for_gpu(state, host, gpu, false);
        // Until the default image is built, any other with the card's driver will do for a scrub VM.
        keys.extend(candidates.iter().find(|name| state.compute.images.contains_key(**name)));
        buildable.extend(candidates.first().copied().filter(|name| !state.compute.images.contains_key(*name)));
    }
    stock.buildable = buildable.into_iter().map(String::from).collect();
    let reserved =
        state.compute.vms.on_host(&host.id).filter(|vm| vm.claim() == Claim::Reserved && vm.image_digest.is_empty());
    keys.extend(reserved.map(Vm::image_key));
    stock.ahead =
        keys.into_iter().filter_map(|key| state.compute.images.get(key)).map(Image::without_packages).collect();
    stock
}

#[cfg(test)]
mod tests {
    use gpucloud_api::link::Inventory;

    use super::*;

    const HOPPER: &str = "Hopper";

    fn host_with(count: usize, name: &str, generation: &str) -> Host {
        let model = GpuModel { name: name.into(), generation: generation.into(), ..GpuModel::default() };
        let gpus = vec![HostGpu { model: name.into(), ..HostGpu::default() }; count];
        Host { inventory: Some(Inventory { gpus, models: vec![model], ..Inventory::default() }), ..Host::default() }
    }

    fn add_image(state: &mut State, name: &str, built_on_demand: bool) {
        let manifest = built_in_manifests().get(name).cloned();
        state
            .compute
            .images
            .insert(name.into(), Image { name: name.into(), built_on_demand, manifest, ..Image::default() });
    }

    fn default_on<'a>(state: &'a State, host: &Host) -> Option<&'a str> {
        candidates_for_gpu(state, host, &host.inventory().gpus[0], false).first().copied()
    }

    #[test]
    fn debians_driver_is_the_default_only_where_the_operator_built_it_and_nothing_newer() {
        let host = host_with(8, "h100-pcie", HOPPER);
        let mut state = State::default();
        assert_eq!(default_on(&state, &host), Some("nvidia-upstream"));
        add_image(&mut state, "nvidia", true);
        assert_eq!(default_on(&state, &host), Some("nvidia-upstream"));
        add_image(&mut state, "nvidia", false);
        assert_eq!(default_on(&state, &host), Some("nvidia"));
        assert_eq!(default_on(&state, &host_with(1, "rtx5090", "Blackwell")), Some("nvidia-upstream"));
        add_image(&mut state, "nvidia-upstream", true);
        assert_eq!(default_on(&state, &host), Some("nvidia-upstream"));
    }

    #[test]
    fn an_nvswitch_board_gets_no_default_without_fabric_manager() {
        let mut state = State::default();
        add_image(&mut state, "nvidia", false);
        let board = host_with(8, "h100-sxm5-80gb", HOPPER);
        assert_eq!(default_on(&state, &board), Some("nvidia-upstream"));
        assert_eq!(stock_for(&state, &board).ahead, []);
        assert_eq!(default_on(&state, &host_with(4, "h100-sxm5-80gb", HOPPER)), Some("nvidia"));
    }

    #[test]
    fn a_host_is_told_which_default_to_build_and_what_serves_meanwhile() {
        let host = host_with(2, "h100-pcie", HOPPER);
        let mut state = State::default();
        let names_ahead = |stock: Stock| Vec::from_iter(stock.ahead.into_iter().map(|image| image.name));
        add_image(&mut state, "nvidia", true);
        assert_eq!(stock_for(&state, &host).buildable, ["nvidia-upstream"]);
        assert_eq!(names_ahead(stock_for(&state, &host)), ["nvidia"]);
        add_image(&mut state, "nvidia-upstream", true);
        assert!(stock_for(&state, &host).buildable.is_empty());
        assert_eq!(names_ahead(stock_for(&state, &host)), ["nvidia-upstream"]);
    }

    #[test]
    fn only_an_image_with_the_vgpu_driver_serves_a_vgpu() {
        let host = host_with(1, "vgpu-h100-20c", HOPPER);
        let mut state = State::default();
        assert_eq!(default_on(&state, &host), None);
        let of_unknown_generation = GpuModel { name: "vgpu-new".into(), ..GpuModel::default() };
        assert!(!built_in_manifests()["nvidia-upstream"].admits(&of_unknown_generation));

        add_image(&mut state, "grid", false);
        let manifest = Manifest { generations: vec!["vGPU".into()], ..built_in_manifests()["nvidia"].clone() };
        state.compute.images.get_mut("grid").unwrap().manifest = Some(manifest);
        assert_eq!(default_on(&state, &host), Some("grid"));
    }
}
