//! Which image a VM gets if it names none, which GPUs an image suits, and so what each host should have at hand.

use std::collections::BTreeSet;

use gpucloud_api::guest::DEFAULT_IMAGE;
use gpucloud_api::link::{HostGpu, Image, Stock};
use gpucloud_api::v1::gpu::Kind;
use gpucloud_api::v1::{GpuModel, Manifest};
use gpucloud_images::built_in_manifests;

use crate::state::store::vm::Claim;
use crate::state::store::{Host, ImageChoice, Vm};
use crate::state::{CLOUD, State};

const CONTAINERS: &str = "containers";
const KUBERNETES: &str = "kubernetes";
/// The last needs the internet to build, so it comes first only once the operator has built it.
const WITH_DRIVERS: [&str; 4] = ["nvidia", "nvidia-legacy", "rocm", "nvidia-upstream"];
const FOR_NODES: [&str; 4] =
    ["nvidia-kubernetes", "nvidia-legacy-kubernetes", "rocm-kubernetes", "nvidia-upstream-kubernetes"];
/// The families of NVIDIA's list, as the catalogue names them.
const WITH_MIG: [&str; 8] = ["a30", "a100", "a800", "h100", "h200", "h800", "b200", "rtxpro6000"];

pub fn has_mig(model: &GpuModel) -> bool {
    model.name.split('-').next().is_some_and(|family| WITH_MIG.contains(&family))
}

pub fn suits(vm: &Vm, model: &GpuModel) -> bool {
    vm.manifest().is_none_or(|manifest| manifest.admits(model)) && (vm.spec().mig.is_empty() || has_mig(model))
}

/// Of one that the cloud has, or can build.
pub fn manifest_of<'a>(state: &'a State, key: &str) -> Option<&'a Manifest> {
    state.images.get(key).map(Image::manifest).or_else(|| built_in_manifests().get(key))
}

pub fn is_forbidden(state: &State, manifest: &Manifest) -> bool {
    manifest.proprietary && state.is_open_source_only()
}

pub fn choice(state: &State, key: &str) -> ImageChoice {
    ImageChoice { key: key.to_owned(), manifest: manifest_of(state, key).map(Manifest::without_packages) }
}

/// The best public image whose driver serves the model.
pub fn with_driver_for<'a>(state: &'a State, model: &GpuModel, is_node: bool) -> Option<&'a str> {
    let built_in @ [.., upstream] = if is_node { FOR_NODES } else { WITH_DRIVERS };
    let built_upstream = state.images.contains_key(upstream).then_some(upstream);
    let others =
        state.images_of(CLOUD).filter(|image| !image.manifest().has_firmware()).map(|image| image.name.as_str());
    let will_do = |it: &Manifest| it.serves(model) && !is_forbidden(state, it) && (it.has_kubernetes() || !is_node);
    built_upstream.into_iter().chain(built_in).chain(others).find(|name| manifest_of(state, name).is_some_and(will_do))
}

/// A driver is of no use to an emulated GPU.
fn for_gpu<'a>(state: &'a State, host: &Host, gpu: &HostGpu, is_node: bool) -> Option<&'a str> {
    with_driver_for(state, host.model_of(gpu).filter(|_| gpu.kind() != Kind::Emulated)?, is_node)
}

pub fn default_for(state: &State, vm: &Vm, host_id: &str, gpus: &[String]) -> ImageChoice {
    let host = state.hosts.get(&host_id.into());
    let for_gpus = host.and_then(|host| for_gpu(state, host, host.gpu(gpus.first()?)?, vm.node.is_some()));
    let has_tools = vm.needs_docker || (!vm.job_id.is_empty() && state.images.contains_key(CONTAINERS));
    let plain = if has_tools { CONTAINERS } else { DEFAULT_IMAGE };
    choice(state, for_gpus.unwrap_or(if vm.node.is_some() { KUBERNETES } else { plain }))
}

pub fn stock_for(state: &State, host: &Host) -> Stock {
    if host.is_simulated() {
        return Stock::default();
    }
    let (inventory, mut stock) = (host.inventory(), Stock::default());
    for digest in &inventory.blobs {
        if state.needs_blob(digest) {
            stock.keep.push(digest.clone());
        } else if state.cloud.discarded_blobs.contains(digest) {
            stock.discard.push(digest.clone());
        }
    }
    let defaults = inventory.gpus.iter().filter_map(|gpu| for_gpu(state, host, gpu, false)).chain([DEFAULT_IMAGE]);
    let reserved = state.vms.on_host(&host.id).filter(|vm| vm.claim() == Claim::Reserved && vm.image_digest.is_empty());
    let keys: BTreeSet<_> = defaults.chain(reserved.map(Vm::image_key)).collect();
    stock.ahead = keys.into_iter().filter_map(|key| state.images.get(key)).map(Image::without_packages).collect();
    stock
}
