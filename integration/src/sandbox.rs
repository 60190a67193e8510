//! A network namespace with no route out and a home directory, for one test.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use gpucloud_api::images::BuiltImage;
use gpucloud_common::paths;
use gpucloud_images::{Cache, Recipe};
use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tempfile::TempDir;

use crate::run;

pub struct Sandbox {
    directory: TempDir,
}

/// Returns the path of one of the workspace's programs, from the same build as the running test or benchmark.
pub fn program(name: &str) -> PathBuf {
    let own = env::current_exe().unwrap();
    let found = own.ancestors().skip(1).take(2).map(|directory| directory.join(name)).find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("{name} has not been built; use `make test`"))
}

pub fn image_cache() -> Cache {
    Cache::at(&paths::image_cache().unwrap()).unwrap()
}

/// Returns the cached image of a built-in recipe, or of a recipe in this crate's `recipes/`.
pub fn built_image(name: &str) -> BuiltImage {
    let test_recipe = format!("{}/recipes/{name}", env!("CARGO_MANIFEST_DIR"));
    let recipe = Recipe::built_in(name).or_else(|_| Recipe::find(&test_recipe)).unwrap();
    image_cache()
        .current(&recipe)
        .unwrap_or_else(|| panic!("the image {name} is missing or out of date; use `make test` or `make test-full`"))
}

/// Moves the calling thread, and all that it starts from now on, to new namespaces for the network and for mounts.
pub(crate) fn isolate() {
    // SAFETY: only unsharing the descriptor table is unsafe, and these flags do not.
    let unshared = unsafe { unshare_unsafe(UnshareFlags::NEWNET | UnshareFlags::NEWNS) };
    unshared.expect("end-to-end tests need root, to make namespaces; use `make test`");
    shell("mount --make-rprivate / && ip link set lo up");
}

pub(crate) fn shell(script: &str) -> String {
    run(Command::new("sh").args(["-ec", script])).ok()
}

impl Sandbox {
    /// Creates a sandbox, and moves the calling thread into it.
    pub fn enter() -> Self {
        isolate();
        // The name is awkward on purpose. It is too long for a socket's path, and has characters that shells, ssh and
        // QEMU treat specially.
        let prefix = format!("gpucloud test, it's 100% {}", "x".repeat(60));
        // The directory is not in /tmp, which may be a small tmpfs.
        Self { directory: tempfile::Builder::new().prefix(&prefix).tempdir_in("/var/tmp").unwrap() }
    }

    pub fn home(&self) -> &Path {
        self.directory.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Builds a command that runs in the sandbox's home, and sees none of the invoking user's settings. Programs in the
    /// sandbox's `bin` stand in for the system's programs.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.home()).stdin(Stdio::null()).env_clear().env("HOME", self.home());
        command.env("PATH", format!("{}:{}", self.path("bin").display(), env::var("PATH").unwrap()));
        command.env("GPUCLOUD_IMAGE_CACHE", paths::image_cache().unwrap());
        command
    }

    /// Builds a command that runs one of gpucloud's programs, with `arguments` split at spaces.
    pub fn program_command(&self, name: &str, arguments: &str) -> Command {
        let mut command = self.command(program(name));
        command.args(arguments.split_whitespace());
        command
    }

    /// Runs a shell script, and returns its output.
    pub fn sh(&self, script: &str) -> String {
        run(self.command("sh").args(["-ec", script])).ok()
    }

    /// Returns the ids of the processes that run in the VM directories of a data directory, without asking the daemon.
    pub fn vmms_of(&self, data_dir: &str) -> Vec<i32> {
        let vms = self.path(data_dir).join("host/vms");
        let pids =
            fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let mut vmms: Vec<i32> = pids
            .filter(|pid| fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|cwd| cwd.starts_with(&vms)))
            .collect();
        vmms.sort();
        vmms
    }

    pub(crate) fn kill_vmms_of(&self, data_dir: &str) {
        for pid in self.vmms_of(data_dir).into_iter().filter_map(Pid::from_raw) {
            kill_process(pid, Signal::KILL).ok();
        }
    }

    /// Copies a built image into an image cache in the sandbox's directory `name`.
    pub fn copy_image(&self, image: &str, name: &str) {
        let image = built_image(image);
        fs::create_dir_all(self.path(name).join("blobs")).unwrap();
        for digest in image.parts() {
            run(Command::new("cp").arg(image_cache().blob(digest)).arg(self.path(name).join("blobs"))).ok();
        }
        self.write(&format!("{name}/{}.json", image.name), serde_json::to_vec(&image).unwrap());
    }
}
