//! The fixture for a cloud on one machine: a running `gpucloudd up`, with its data in `data/` of a sandbox.

use std::fs::{self, File};
use std::ops::Deref;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;

use crate::{Background, Sandbox, built_image, eventually, program, run};

const NOBODY: u32 = 65_534;

/// Dropping this fixture kills the daemon and its VMs, and prints their logs if the test has failed.
pub struct Cloud {
    daemon: Option<Background>,
    unprivileged: bool,
    sandbox: Sandbox,
}

impl Deref for Cloud {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Cloud {
    pub fn up(sandbox: Sandbox, flags: &str) -> Self {
        let mut cloud = Self { daemon: None, unprivileged: false, sandbox };
        cloud.start(flags);
        cloud
    }

    /// Starts a cloud of simulated hosts. `hosts` are CSV rows of name, model, GPUs, vCPUs and MiB.
    pub fn simulated(hosts: &str, flags: &str) -> Self {
        let sandbox = Sandbox::enter();
        sandbox.write("hosts.csv", format!("name,gpu_model,gpus,vcpus,memory_mib\n{hosts}"));
        Self::up(sandbox, &format!("--simulate hosts.csv {flags}"))
    }

    /// Starts a cloud that boots real VMs under software emulation.
    pub fn emulated(sandbox: Sandbox, flags: &str) -> Self {
        built_image("base");
        Self::up(sandbox, &format!("--accel tcg {flags}"))
    }

    /// Starts an emulated cloud whose daemon runs as `nobody`, on copies of the program and of the image.
    pub fn emulated_without_root(flags: &str) -> Self {
        let sandbox = Sandbox::enter();
        sandbox.copy_image("base", "cache");
        fs::copy(program("gpucloudd"), sandbox.path("gpucloudd")).unwrap();
        sandbox.sh(&format!("chown -R {NOBODY} ."));
        let mut cloud = Self { daemon: None, unprivileged: true, sandbox };
        cloud.start(&format!("--accel tcg --image-cache cache {flags}"));
        cloud
    }

    pub fn gpucloudd(&self, arguments: &str) -> Command {
        let mut command = self.command(if self.unprivileged { self.path("gpucloudd") } else { program("gpucloudd") });
        if self.unprivileged {
            command.uid(NOBODY).gid(NOBODY);
        }
        command.args(arguments.split_whitespace()).args(["--data-dir", "data"]);
        command
    }

    /// Starts the daemon without waiting for it.
    pub fn spawn(&mut self, flags: &str) {
        let log = File::options().create(true).append(true).open(self.path("daemon.log")).unwrap();
        self.daemon = Some(Background(self.gpucloudd(&format!("up {flags}")).stderr(log).spawn().unwrap()));
    }

    /// Starts the daemon, and waits until it answers.
    pub fn start(&mut self, flags: &str) {
        self.spawn(flags);
        eventually("the daemon answers", || {
            assert!(!self.daemon.as_mut().unwrap().has_exited(), "the daemon exited");
            self.ctl("status").succeeded()
        });
    }

    /// Kills the daemon as `kill -9` does. Its VMs keep running.
    pub fn kill(&mut self) {
        self.daemon = None;
    }

    pub fn daemon_pid(&self) -> u32 {
        self.daemon.as_ref().unwrap().0.id()
    }

    pub fn vmms(&self) -> Vec<i32> {
        self.vmms_of("data")
    }

    pub fn vm_directories(&self) -> usize {
        fs::read_dir(self.path("data/host/vms")).unwrap().count()
    }
}

impl Drop for Cloud {
    fn drop(&mut self) {
        self.kill();
        self.kill_vmms_of("data");
        if thread::panicking() {
            let logs = "tail -n 40 daemon.log data/host/vms/*/console.log data/host/vms/*/vmm.log";
            eprintln!("{}", run(self.command("sh").args(["-c", logs])).stdout);
        }
    }
}
