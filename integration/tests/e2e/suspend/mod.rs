//! Tests of suspending VMs. `full::suspend` has the preemptions on real VFIO, and `full::suspend_faults` the crashes.

mod guest;
mod rules;

use std::fs::File;

use gpucloud_integration::stand_in::driver;
use gpucloud_integration::{Rig, Run, Sandbox, eventually, run};
use serde_json::Value;

/// What these tests need of a cloud, whether it is in a sandbox or on the rig.
pub trait Operator {
    fn cli(&self, arguments: &str) -> Run;
    /// Runs a script, which must have no single quote, in a VM.
    fn run_in(&self, vm: &str, script: &str) -> Run;
    fn install_driver(&self, vm: &str);

    #[track_caller]
    fn vm(&self, name: &str) -> Value {
        self.cli(&format!("vm get {name} -o json")).json()
    }

    /// Waits until `vm get` says that the VM can be suspended or, if `cause` is not empty, names that obstacle.
    #[track_caller]
    fn await_obstacle(&self, name: &str, cause: &str) {
        eventually(&format!("the obstacle of {name} is {cause:?}"), || {
            let vm = self.vm(name);
            let obstacle = vm["suspend_obstacle"].as_str().unwrap();
            vm["state"] == "RUNNING" && obstacle.contains(cause) && obstacle.is_empty() == cause.is_empty()
        });
    }

    /// Starts `gpu-sum` in a VM, in namespaces of its own as a container has them.
    #[track_caller]
    fn start_sum(&self, vm: &str) {
        let contained = "unshare --pid --net --fork --mount-proc gpu-sum";
        let start = format!(
            "rm -f stop sum.log; sudo systemd-run -qd sh -c \"{contained} >sum.log 2>&1; echo ended >>sum.log\""
        );
        self.run_in(vm, &start).ok();
        self.await_next_round(vm);
    }

    /// Waits until `gpu-sum` has done a further round.
    #[track_caller]
    fn await_next_round(&self, vm: &str) {
        let script = "last=$(tail -qn1 sum.log); while [ \"$(tail -qn1 sum.log)\" = \"$last\" ] && ! grep -qs ended sum.log; do sleep .3; done; tail -n3 sum.log";
        let tail = self.run_in(vm, script).ok();
        assert!(tail.lines().all(|line| line.starts_with("round ")), "{tail}");
    }

    /// Ends `gpu-sum`, which must have the right sum, and must have done each round exactly once.
    #[track_caller]
    fn finish_sum(&self, vm: &str) {
        let log = self.run_in(vm, "touch stop; until grep -q ended sum.log; do sleep .3; done; cat sum.log").ok();
        let rounds: String = (0..log.lines().count() - 2).map(|round| format!("round {round}\n")).collect();
        assert_eq!(log, rounds + "the sum is right\nended");
    }
}

impl Operator for Sandbox {
    fn cli(&self, arguments: &str) -> Run {
        self.ctl(arguments)
    }

    fn run_in(&self, vm: &str, script: &str) -> Run {
        self.ssh(vm, script)
    }

    fn install_driver(&self, vm: &str) {
        driver::write_archive(self.home());
        let archive = File::open(self.path("driver.tar")).unwrap();
        run(self.gcloudctl(&format!("vm ssh {vm} --")).arg(driver::INSTALL).stdin(archive)).ok();
    }
}

impl Operator for Rig {
    fn cli(&self, arguments: &str) -> Run {
        self.ctl(arguments)
    }

    fn run_in(&self, vm: &str, script: &str) -> Run {
        self.ctl(&format!("vm ssh {vm} -- '{script}'"))
    }

    fn install_driver(&self, vm: &str) {
        self.ctl(&format!("vm ssh {vm} -- '{}' <driver.tar", driver::INSTALL)).ok();
    }
}
