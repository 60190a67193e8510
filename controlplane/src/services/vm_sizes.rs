//! Tells a VM's owner when a size that was left to the cloud came out smaller than its host's default.

use gpucloud_api::v1::Sizes;
use gpucloud_common::units::format_mib;
use gpucloud_planner::placement::fleet::MAX_DEFAULT_JOB_DISK_MIB;
use gpucloud_state::store::{Host, Vm};

/// A host's defaults change a little from one start of its daemon to the next, so a size within a tenth is not short.
fn is_short(given: u32, usual: u32) -> bool {
    u64::from(given) * 10 < u64::from(usual) * 9
}

pub fn shrunk_size_warnings(host: &Host, vm: &Vm) -> Vec<String> {
    let inventory = host.inventory();
    let usual =
        |part: fn(Sizes) -> u32| match inventory.share_per_gpu.map_or(0, part).saturating_mul(vm.gpus.len() as u32) {
            0 => inventory.base_sizes.map_or(0, part),
            share => share,
        };
    let most_disk_mib = if vm.job_id.is_empty() { u32::MAX } else { MAX_DEFAULT_JOB_DISK_MIB };
    let (spec, given) = (vm.spec(), vm.sizes());
    let count: fn(u32) -> String = |count| count.to_string();
    let sizes = [
        ("--vcpus", spec.vcpus, given.vcpus, usual(|sizes| sizes.vcpus), count),
        ("--memory", spec.memory_mib, given.memory_mib, usual(|sizes| sizes.memory_mib), format_mib),
        ("--disk", spec.disk_mib, given.disk_mib, usual(|sizes| sizes.disk_mib).min(most_disk_mib), format_mib),
    ];
    let mut warnings = Vec::new();
    for (flag, asked, given, usual, show) in sizes {
        if asked.is_none() && is_short(given, usual) && !vm.is_job_over {
            let (given, usual) = (show(given), show(usual));
            warnings.push(format!(
                "it got {flag} {given} and not the default of {usual}, because no more was free or allowed"
            ));
        }
    }
    warnings
}
