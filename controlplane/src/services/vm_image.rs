//! Checks what a user asks of a VM's image.

use gpucloud_api::v1::manifest::Driver;
use gpucloud_common::text::quoted;
use gpucloud_common::units::{GIB, format_mib};
use gpucloud_common::{Invalid, invalid};
use gpucloud_planner::images::{self, has_mig, is_forbidden, manifest_of};
use gpucloud_state::store::Vm;
use gpucloud_state::{State, image_name};

use super::image;

/// No host's default disk is smaller while it has room.
const USUAL_DISK_MIB: u32 = 10 * GIB;

/// Empty if none is named.
pub fn key(state: &State, tenant_id: &str, name: &str) -> Result<String, Invalid> {
    if name.is_empty() {
        return Ok(String::new());
    }
    let key = image::find_key(state, tenant_id, name).ok_or_else(|| {
        let names = Vec::from_iter(image::visible_names(state, tenant_id)).join(", ");
        invalid!("there is no image {}; there are: {names}", quoted(name))
    })?;
    match manifest_of(state, &key).is_some_and(|manifest| is_forbidden(state, manifest)) {
        true => Err(invalid!("the image {name} has closed software, and this cloud allows only open source")),
        false => Ok(key),
    }
}

/// Settles the image of a new VM that names one.
pub fn with_image(state: &State, mut vm: Vm) -> Result<Vm, Invalid> {
    if !vm.takes_any_image() {
        vm.image = Some(images::choice(state, &vm.spec().image));
    }
    let least_mib = state.compute.images.get(vm.image_key()).map_or(0, |image| image.min_disk_mib());
    match vm.spec().disk_mib {
        Some(mib) if mib < least_mib => {
            let name = image_name(vm.image_key());
            return Err(invalid!("the image {name} needs a --disk of at least {}", format_mib(least_mib)));
        }
        None if least_mib > USUAL_DISK_MIB => vm.spec.get_or_insert_default().disk_mib = Some(least_mib),
        _ => {}
    }
    check_suits(state, &vm).map(|()| vm)
}

/// Fails if no model that the VM accepts goes with its image and its MIG profiles.
pub fn check_suits(state: &State, vm: &Vm) -> Result<(), Invalid> {
    let (spec, name) = (vm.spec(), image_name(vm.image_key()));
    let accepted =
        || state.fleet.catalogue.models().iter().filter(|model| spec.gpu().count > 0 && spec.gpu().accepts(model));
    if !spec.mig.is_empty() && !accepted().any(has_mig) {
        return Err(invalid!("--mig needs a GPU that has MIG, such as an a100 or an h100"));
    }
    if !spec.mig.is_empty() && vm.is_worker() && !vm.node().settings().no_device_plugin {
        return Err(invalid!(
            "a node advertises only whole GPUs; with --mig give --no-device-plugin, and run NVIDIA's"
        ));
    }
    let Some(manifest) = vm.manifest() else { return Ok(()) };
    if vm.node.is_some() && !manifest.has_kubernetes() {
        return Err(invalid!("the image {name} has no Kubernetes; leave --image out, or see `gcloudctl image list`"));
    }
    if !spec.mig.is_empty() && manifest.driver() != Driver::Nvidia {
        return Err(invalid!("--mig needs an image with NVIDIA's driver, which {name} lacks"));
    }
    let Some(model) = accepted().next().filter(|_| !accepted().any(|model| images::suits(vm, model))) else {
        return Ok(());
    };
    let advice = match images::with_driver_for(state, model, vm.node.is_some()) {
        _ if vm.has_disk() => "a disk keeps its image, so create another VM".to_owned(),
        Some(other) => format!("use --image {other}, or leave --image out"),
        None => "leave --image out, and install a driver yourself".to_owned(),
    };
    let served = manifest.generations.join(", ");
    let generation = model.driver_generation();
    let model = &model.name;
    Err(invalid!("the driver in the image {name} serves {served}, and the {model} is {generation}; {advice}"))
}
