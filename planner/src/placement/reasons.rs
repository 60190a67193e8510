//! Why a VM has no place, for its owner. It gives counts of hosts and nothing of other tenants.

use gpucloud_common::units::format_mib;
use gpucloud_scheduler::{Obstacle, Refusal};
use gpucloud_state::store::{Pool, Vm};
use gpucloud_state::{Need, image_name};

fn cause(obstacle: Obstacle, vm: &Vm, needs: &[Need]) -> String {
    match obstacle {
        Obstacle::Unreachable => "unreachable".to_owned(),
        Obstacle::Cordoned => "cordoned".to_owned(),
        Obstacle::OtherTenant => {
            "with --net user, which serves another tenant alone (see `gcloudctl host update --only-tenant`)".to_owned()
        }
        Obstacle::NoImage => format!("without the image {}", image_name(&vm.spec().image)),
        Obstacle::Lacks { need } => needs[need].lack.clone(),
        Obstacle::NoSuchModel if !vm.spec().mig.is_empty() => "without such a GPU that has MIG".to_owned(),
        Obstacle::NoSuchModel if vm.manifest().is_some_and(|manifest| !manifest.generations.is_empty()) => {
            format!("without such a GPU that the image {} serves", image_name(vm.image_key()))
        }
        Obstacle::NoSuchModel => "without such a GPU".to_owned(),
        Obstacle::TooFewGpus => "with too few of them free".to_owned(),
        Obstacle::SplitsAUnit => "whose free GPUs only go out together, and not in that count".to_owned(),
        Obstacle::Vcpus { free } => format!("with at most {free} vCPUs free"),
        Obstacle::Memory { free_mib } => format!("with at most {} of memory free", format_mib(free_mib)),
        Obstacle::Disk { free_mib } => format!("with at most {} of disk free", format_mib(free_mib)),
        Obstacle::Power { free_watts } => format!("with at most {free_watts} W of the power budget left"),
        Obstacle::Held => "kept for a request that is ahead in the queue".to_owned(),
        Obstacle::Guaranteed => "whose spot VMs have not yet had their guaranteed run time".to_owned(),
    }
}

pub fn explain(vm: &Vm, pool: &Pool, needs: &[Need], refusal: &Refusal) -> String {
    let count = |(obstacle, hosts): &(Obstacle, usize)| {
        format!("{hosts} {} {}", if *hosts == 1 { "host" } else { "hosts" }, cause(*obstacle, vm, needs))
    };
    let or = |items: Vec<String>, none: &str| if items.is_empty() { none.to_owned() } else { items.join(", ") };
    let (no_host, place) = match pool.is_operators() {
        true => ("the operator has no host; `gcloudctl offer list` shows what others offer", String::new()),
        false => ("it has no host", format!(" in the pool {}", pool.name)),
    };
    let causes = or(refusal.obstacles.iter().map(count).collect(), no_host);
    let free = or(refusal.free_gpus.iter().map(|(model, n)| format!("{model}x{n}")).collect(), "none");
    let gpu = vm.spec().gpu();
    let wanted = if gpu.count == 0 { "a CPU-only VM".to_owned() } else { gpu.to_string() } + &place;
    match *refusal {
        Refusal { wanted: 1, .. } => format!("no capacity for {wanted}: {causes}. GPUs free on one host: {free}"),
        Refusal { wanted: all, fitting, .. } => {
            format!("no capacity for {all} times {wanted}: {fitting} would fit, and then there are {causes}")
        }
    }
}
