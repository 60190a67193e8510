//! Warns a VM's owner when the driver in its image is too old for what most people install.

use gpucloud_api::v1::Manifest;
use gpucloud_api::v1::manifest::Driver;
use gpucloud_planner::images::manifest_of;
use gpucloud_state::State;
use gpucloud_state::store::Vm;

/// The `torch` on PyPI is built for this major version of CUDA, and needs a driver that supports it.
const TORCH_CUDA_MAJOR: u32 = 13;

/// The caller makes sure that the VM has real GPUs.
pub fn old_driver_warning(state: &State, vm: &Vm) -> Option<String> {
    let recorded = vm.image.as_ref()?.manifest.as_ref()?;
    // An image that was built for this very VM had no versions yet when the VM chose it.
    let manifest = if recorded.cuda_version.is_empty() { manifest_of(state, vm.image_key())? } else { recorded };
    warning_for(manifest)
}

fn warning_for(manifest: &Manifest) -> Option<String> {
    let Manifest { driver_version, cuda_version, .. } = manifest;
    let major: u32 = cuda_version.split('.').next()?.parse().ok()?;
    if manifest.driver() != Driver::Nvidia || major >= TORCH_CUDA_MAJOR {
        return None;
    }
    Some(format!(
        "its driver {driver_version} runs programs for CUDA up to {cuda_version}, and PyPI's current torch needs CUDA \
         {TORCH_CUDA_MAJOR}; install a torch that was built for CUDA {major}, or on Turing and later cards create a VM \
         with --image nvidia-upstream"
    ))
}

#[cfg(test)]
mod tests {
    use gpucloud_api::link::Image;

    use super::*;
    use gpucloud_planner::images::choice;

    fn manifest(cuda_version: &str) -> Manifest {
        Manifest { driver: Driver::Nvidia.into(), cuda_version: cuda_version.into(), ..Manifest::default() }
    }

    #[test]
    fn only_a_driver_that_is_known_to_be_too_old_gets_the_warning() {
        assert!(warning_for(&manifest("12.4")).unwrap().contains("CUDA up to 12.4"));
        assert_eq!(warning_for(&manifest("13.0")), None);
        assert_eq!(warning_for(&manifest("")), None);
    }

    #[test]
    fn a_vm_that_chose_its_image_before_the_build_is_warned_too() {
        let mut state = State::default();
        let vm = Vm { image: Some(choice(&state, "nvidia")), ..Vm::default() };
        state.compute.images.insert("nvidia".into(), Image { manifest: Some(manifest("12.4")), ..Image::default() });
        assert!(old_driver_warning(&state, &vm).is_some());
    }
}
