//! Checks what running guests needs besides the cards: KVM, tools, locked memory and hugepages.

use std::collections::BTreeSet;
use std::path::Path;

use gpucloud_common::units::format_mib;
use gpucloud_images::find_program;
use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

use crate::gpu::survey::{Finding, Survey, finding};
use crate::vmm::{Accel, cloud_hypervisor};
use crate::{host_memory, sysfs};

/// A program, with the Debian package that has it.
type RequiredTool = (&'static str, &'static str);
const NEEDED: [RequiredTool; 3] = [("qemu-img", "qemu-utils"), ("ip", "iproute2"), ("nft", "nftables")];
const QEMU: RequiredTool = ("qemu-system-x86_64", "qemu-system-x86");
const USEFUL: [RequiredTool; 3] = [("mmdebstrap", "mmdebstrap"), ("mke2fs", "e2fsprogs"), ("wg", "wireguard-tools")];

/// These facts are gathered first and judged afterwards, so that a bundle can carry them.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HostSetup {
    kvm_obstacle: Option<Finding>,
    has_cloud_hypervisor: bool,
    missing_programs: BTreeSet<String>,
    /// The limit on locked memory, if it is below the machine's memory and the host cannot raise it.
    low_memlock_mib: Option<u32>,
    hugepages_mib: u32,
    is_root: bool,
}

impl HostSetup {
    pub fn gather() -> Self {
        let kvm_obstacle = Accel::kvm_obstacle();
        let is_root = rustix::process::geteuid().is_root();
        let programs = NEEDED.into_iter().chain([QEMU]).chain(USEFUL).map(|(program, _)| program);
        Self {
            has_cloud_hypervisor: kvm_obstacle.is_none() && cloud_hypervisor::find().is_ok(),
            kvm_obstacle,
            missing_programs: programs.filter(|program| find_program(program).is_none()).map(String::from).collect(),
            low_memlock_mib: if is_root { low_memlock_mib() } else { None },
            hugepages_mib: host_memory::pool_mib(Path::new(sysfs::ROOT)),
            is_root,
        }
    }

    pub fn check(&self, Survey { problems, warnings, .. }: &mut Survey) {
        problems.extend(self.kvm_obstacle.clone());
        problems.extend(NEEDED.into_iter().filter_map(|tool| self.missing_tool_finding(tool)));
        if !self.has_cloud_hypervisor {
            problems.extend(self.missing_tool_finding(QEMU));
        }
        warnings.extend(USEFUL.into_iter().filter_map(|tool| self.missing_tool_finding(tool)));

        if let Some(limit_mib) = self.low_memlock_mib {
            problems.push(finding(
                format!("a GPU VM locks all of its memory, and memlock is limited to {}", format_mib(limit_mib)),
                "Give gpucloudd CAP_SYS_RESOURCE, or LimitMEMLOCK=infinity in its systemd unit",
            ));
        }
        if self.hugepages_mib == 0 {
            warnings.push(finding(
                "there are no hugepages, so a large VM takes longer to start: about 1 s for each 4 GiB",
                "To set memory aside for VMs, add hugepagesz=1G hugepages=N to the kernel's arguments",
            ));
        }
        if !self.is_root {
            warnings.push(finding(
                "without root, programs that hold a card go unseen, and so does a hold by nvidia_drm",
                "Run this with sudo, as --gpus needs",
            ));
        }
    }

    fn missing_tool_finding(&self, (program, package): RequiredTool) -> Option<Finding> {
        if !self.missing_programs.contains(program) {
            return None;
        }
        Some(finding(format!("{program} is missing"), format!("Install it: sudo apt-get install {package}")))
    }
}

fn low_memlock_mib() -> Option<u32> {
    // The host raises the limit for each VMM, if it may.
    let capabilities = rustix::thread::capabilities(None);
    if capabilities.is_ok_and(|own| own.effective.contains(CapabilitySet::SYS_RESOURCE)) {
        return None;
    }
    let limit_mib = u32::try_from(getrlimit(Resource::Memlock).maximum? >> 20).ok()?;
    (limit_mib < crate::capacity::measure_machine(0).memory_mib).then_some(limit_mib)
}
