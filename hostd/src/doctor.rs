//! Can this machine pass GPUs through? It changes nothing.

use std::path::Path;

use anyhow::Result;
use gpucloud_api::gpu::Catalogue;
use gpucloud_api::invalid;
use gpucloud_api::units::format_mib;
use gpucloud_api::v1::host;
use gpucloud_images::find_program;
use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;
use serde::Serialize;

use crate::gpu::survey::{Card, Finding, Leeway, Survey, finding};
use crate::gpu::sysfs;
use crate::vmm::{Accel, cloud_hypervisor, memory};

#[derive(Serialize)]
pub struct Diagnosis {
    pub gpus: Vec<Verdict>,
    /// These rule out every card.
    pub problems: Vec<Finding>,
    pub warnings: Vec<Finding>,
}

#[derive(Serialize)]
pub struct Verdict {
    pub address: String,
    pub model: String,
    pub generation: String,
    pub pci_id: String,
    pub driver: Option<String>,
    pub usable: bool,
    pub slice: bool,
    /// With its board's NVSwitches, on the board's first card.
    pub functions: Vec<String>,
    pub unit: String,
    pub numa_node: Option<u32>,
    pub problems: Vec<Finding>,
    pub warnings: Vec<Finding>,
}

/// With `tree`, that copy of /sys is judged alone.
pub fn diagnose(tree: Option<&Path>, catalogue: &Catalogue, leeway: Leeway) -> Result<Diagnosis> {
    let mut survey = match tree {
        Some(root) if !sysfs::device_dir(root, "").is_dir() => {
            Err(invalid!("--sysfs: {} has no bus/pci/devices; give a copy of /sys", root.display()))?
        }
        Some(root) => Survey::of_tree(root, catalogue, leeway, &[])?,
        None => Survey::of_machine(catalogue, leeway, &[])?,
    };
    if tree.is_none() {
        check_host(&mut survey);
    }
    if survey.cards.is_empty() {
        let fix = "Check that `lspci` shows the card, that it has power, and that Above 4G Decoding is on in the \
                   firmware. To try gpucloud without one, use `gpucloudd up --emulate-gpus a6000x8`";
        survey.problems.insert(0, finding("this machine has no GPU", fix));
    }
    let verdict = |card: &Card| Verdict {
        address: card.address.clone(),
        model: card.model.name.clone(),
        generation: card.model.generation.clone(),
        pci_id: card.physical.id.clone(),
        driver: sysfs::link_name(&card.dir, "driver"),
        usable: survey.obstacle(card).is_none(),
        slice: card.is_slice(),
        functions: [card.functions.as_slice(), &card.nvswitches].concat(),
        unit: card.unit.clone(),
        numa_node: card.numa_node,
        problems: card.problems.clone(),
        warnings: card.warnings.clone(),
    };
    Ok(Diagnosis {
        gpus: survey.cards.iter().map(verdict).collect(),
        problems: survey.problems,
        warnings: survey.warnings,
    })
}

/// What running the guests needs, beyond the cards.
fn check_host(Survey { problems, warnings, .. }: &mut Survey) {
    let kvm = Accel::kvm_obstacle();
    let is_root = rustix::process::geteuid().is_root();
    let has_cloud_hypervisor = kvm.is_none() && cloud_hypervisor::find().is_ok();
    problems.extend(kvm);

    let needed = [("qemu-img", "qemu-utils"), ("ip", "iproute2"), ("nft", "nftables")];
    let qemu = (!has_cloud_hypervisor).then_some(("qemu-system-x86_64", "qemu-system-x86"));
    let missing = |(program, package): (&str, &str)| {
        let install =
            || finding(format!("{program} is missing"), format!("Install it: sudo apt-get install {package}"));
        find_program(program).is_none().then(install)
    };
    problems.extend(needed.into_iter().chain(qemu).filter_map(missing));
    let useful = [("mmdebstrap", "mmdebstrap"), ("mke2fs", "e2fsprogs"), ("wg", "wireguard-tools")];
    warnings.extend(useful.into_iter().filter_map(missing));

    // The host raises the limit for each VMM, if it may.
    let may_raise =
        rustix::thread::capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::SYS_RESOURCE));
    let limit_mib = getrlimit(Resource::Memlock).maximum.map(|bytes| (bytes >> 20).try_into().unwrap_or(u32::MAX));
    let total_mib = crate::capacity::measure(0).memory_mib;
    if let Some(limit_mib) = limit_mib.filter(|limit| is_root && !may_raise && *limit < total_mib) {
        problems.push(finding(
            format!("a GPU VM locks all of its memory, and memlock is limited to {}", format_mib(limit_mib)),
            "Give gpucloudd CAP_SYS_RESOURCE, or LimitMEMLOCK=infinity in its systemd unit",
        ));
    }
    if memory::pool_mib(Path::new(sysfs::ROOT)) == 0 {
        warnings.push(finding(
            "there are no hugepages, so a large VM takes longer to start: about 1 s for each 4 GiB",
            "To set memory aside for VMs, add hugepagesz=1G hugepages=N to the kernel's arguments",
        ));
    }
    if !is_root {
        warnings
            .push(finding("without root, programs that hold a card go unseen", "Run this with sudo, as --gpus needs"));
    }
}

impl Survey {
    /// As the cloud shows them.
    pub(crate) fn findings(&self) -> Vec<host::Finding> {
        let of_cards = self.cards.iter().map(|card| (card.address.as_str(), &card.problems, &card.warnings));
        let mut all = Vec::new();
        for (gpu, problems, warnings) in [("", &self.problems, &self.warnings)].into_iter().chain(of_cards) {
            let found =
                problems.iter().map(|it| (true, it.clone())).chain(warnings.iter().map(|it| (false, it.clone())));
            all.extend(found.map(|(is_problem, Finding { message, fix })| host::Finding {
                gpu: gpu.to_owned(),
                is_problem,
                message,
                fix,
            }));
        }
        all
    }
}
