//! The slow tests, most of them on the rig, which `make test-full` runs.

mod cards;
mod conformance;
mod drivers;
mod images;
mod jobs;
mod metadata;
mod networks;
mod packages;
mod parallel;
mod storage;
mod suspend;
mod suspend_faults;
mod topology;

/// Runs a test once for each VMM.
macro_rules! for_each_vmm {
    ($test:ident) => {
        mod $test {
            #[test]
            #[ignore = "needs cloud-hypervisor: set GPUCLOUD_TEST_CLOUD_HYPERVISOR, and run `make test-cloud-hypervisor`"]
            fn cloud_hypervisor() {
                super::$test("cloud-hypervisor");
            }

            #[test]
            fn libvirt() {
                super::$test("libvirt");
            }

            #[test]
            fn qemu() {
                super::$test("qemu");
            }
        }
    };
}
use for_each_vmm;

const SMALL: &str = "--memory 512M --disk 2G";
