//! The warnings that the API shows with a VM. Each is shown under the VM's name, so "it" means that VM.

use gpucloud_api::v1::manifest::Driver;
use gpucloud_api::v1::vm::{OnPreempt, State as VmState};
use gpucloud_api::v1::{Manifest, Sizes, gpu};
use gpucloud_common::units::format_mib;
use gpucloud_planner::images::manifest_of;
use gpucloud_planner::placement::MAX_DEFAULT_JOB_DISK_MIB;
use gpucloud_state::{Host, State, Vm};

/// The `torch` on PyPI is built for this major version of CUDA, and needs a driver that supports that version.
const TORCH_CUDA_MAJOR: u32 = 13;

pub fn vm_warnings(state: &State, vm: &Vm, host: Option<&Host>) -> Vec<String> {
    let running_on = if vm.holds_placement() { host } else { None };
    let gpus = || running_on.into_iter().flat_map(|host| host.gpus_of(vm));
    let has_gpu_of_kind = |kind| gpus().any(|gpu| gpu.kind() == kind);

    let mut warnings = Vec::new();
    for gpu in gpus().filter(|gpu| gpu.condition() == gpu::State::Quarantined) {
        warnings.push(format!("its GPU {} is quarantined: {}", gpu.address, gpu.reason));
    }
    if let Some(run) = &vm.active_run {
        warnings.extend(run.warning.clone());
        warnings.extend(run.end_warning.clone());
    }
    if let Some(host) = running_on {
        let troubles = host.inventory.troubles.iter().filter(|trouble| trouble.tenant_id == state.network_id_of(vm));
        warnings.extend(troubles.map(|trouble| trouble.text.clone()));
    }
    if vm.spec.on_preempt() == OnPreempt::Suspend
        && vm.state == VmState::Running
        && let Some(obstacle) = state.obstacle_within_notice(vm)
    {
        warnings.push(format!("a preemption would now stop it instead of suspending it: {obstacle}"));
    }
    if let Some(reservation) = state.reservation_that_stops(vm, state.clock().wall_ms)
        && let Ok(start) = jiff::Timestamp::from_millisecond(reservation.from_ms)
    {
        warnings.push(format!("it will be stopped by {start}, because its GPUs are reserved for somebody else then"));
    }
    for secret in state.access.secret_orders(vm).iter().filter(|secret| secret.value.is_empty()) {
        warnings
            .push(format!("its secret {0} is gone; `gcloudctl secret set {0}` sets it for its next boot", secret.name));
    }
    if vm.is_unmanaged() {
        warnings.push("it is unmanaged: no agent has started in its image".to_owned());
    }
    let wants_mig = vm.holds_placement() && !vm.spec.mig.is_empty();
    if wants_mig && (!has_nvidia_driver(vm) || has_gpu_of_kind(gpu::Kind::Emulated)) {
        warnings.push("--mig has no effect without real GPUs and NVIDIA's driver".to_owned());
    }
    if has_gpu_of_kind(gpu::Kind::Real) {
        warnings.extend(old_driver_warning(state, vm));
    }
    if let Some(host) = running_on {
        warnings.extend(small_size_warnings(host, vm));
    }
    if let Some(grace) = state.market.meters.grace_of(&vm.id) {
        warnings.push(format!(
            "{}, so its disk will be deleted; `gcloudctl vm start {} --for-files` lets you fetch its files",
            grace.cause, vm.name
        ));
    }
    warnings.retain(|warning| !warning.is_empty());
    warnings
}

fn has_nvidia_driver(vm: &Vm) -> bool {
    let manifest = vm.image.as_ref().and_then(|image| image.manifest.as_ref());
    manifest.is_some_and(|manifest| manifest.driver() == Driver::Nvidia)
}

/// Warns if the driver in the VM's image is too old for what most people install.
fn old_driver_warning(state: &State, vm: &Vm) -> Option<String> {
    let recorded = vm.image.as_ref()?.manifest.as_ref()?;
    // An image that was built for this very VM had no versions yet when the VM chose it.
    let manifest = if recorded.cuda_version.is_empty() { manifest_of(state, vm.image_key())? } else { recorded };
    old_cuda_warning(manifest)
}

fn old_cuda_warning(manifest: &Manifest) -> Option<String> {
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

/// Warns of each size that the user left to the cloud, and that came out smaller than the host's default.
fn small_size_warnings(host: &Host, vm: &Vm) -> Vec<String> {
    if vm.is_job_over() {
        return Vec::new();
    }
    let asked = &vm.spec;
    let given = vm.sizes();
    let default = default_sizes(host, vm);
    let format_count: fn(u32) -> String = |count| count.to_string();
    let sizes = [
        ("--vcpus", asked.vcpus, given.vcpus, default.vcpus, format_count),
        ("--memory", asked.memory_mib, given.memory_mib, default.memory_mib, format_mib),
        ("--disk", asked.disk_mib, given.disk_mib, default.disk_mib, format_mib),
    ];
    let mut warnings = Vec::new();
    for (flag, asked, given, default, show) in sizes {
        // A host's defaults change a little from one start of its daemon to the next, so a tenth less is not reported.
        let is_small = u64::from(given) * 10 < u64::from(default) * 9;
        if asked.is_none() && is_small {
            warnings.push(format!(
                "it got {flag} {} and not the default of {}, because no more was free or allowed",
                show(given),
                show(default)
            ));
        }
    }
    warnings
}

/// A host's default is its share for each of the VM's GPUs, or its base size for a VM without GPUs.
fn default_sizes(host: &Host, vm: &Vm) -> Sizes {
    let per_gpu = host.inventory.share_per_gpu.unwrap_or_default();
    let base = host.inventory.base_sizes.unwrap_or_default();
    let share_or_base = |per_gpu: u32, base: u32| match per_gpu.saturating_mul(vm.gpus().len() as u32) {
        0 => base,
        share => share,
    };
    let max_disk_mib = if vm.job.is_some() { MAX_DEFAULT_JOB_DISK_MIB } else { u32::MAX };
    Sizes {
        vcpus: share_or_base(per_gpu.vcpus, base.vcpus),
        memory_mib: share_or_base(per_gpu.memory_mib, base.memory_mib),
        disk_mib: share_or_base(per_gpu.disk_mib, base.disk_mib).min(max_disk_mib),
    }
}

#[cfg(test)]
mod tests {
    use gpucloud_api::link::Image;
    use gpucloud_planner::images::image_choice;

    use super::*;

    fn manifest(cuda_version: &str) -> Manifest {
        Manifest { driver: Driver::Nvidia.into(), cuda_version: cuda_version.into(), ..Manifest::default() }
    }

    #[test]
    fn only_a_driver_that_is_known_to_be_too_old_gets_the_warning() {
        assert!(old_cuda_warning(&manifest("12.4")).unwrap().contains("CUDA up to 12.4"));
        assert_eq!(old_cuda_warning(&manifest("13.0")), None);
        assert_eq!(old_cuda_warning(&manifest("")), None);
    }

    #[test]
    fn a_vm_that_chose_its_image_before_the_build_is_warned_too() {
        let mut state = State::default();
        let vm = Vm { image: Some(image_choice(&state, "nvidia")), ..Vm::default() };
        state.compute.images.insert("nvidia".into(), Image { manifest: Some(manifest("12.4")), ..Image::default() });
        assert!(old_driver_warning(&state, &vm).is_some());
    }
}
