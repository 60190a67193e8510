//! The helper that touches tenants' shares. It is a process of its own because a network file system can make any call
//! wait for good, and because it must act as a user other than root.

mod confine;
mod directory;
pub mod monitor;
pub mod virtiofsd;

use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use gpucloud_api::blocks::STORE_DISK;
use gpucloud_api::link::{Directory, Filesystem, ShareOrder};
use gpucloud_common::files::if_present;
use gpucloud_images::require_program;
use prost::Message;

pub use self::confine::max_open_files;
use self::virtiofsd::SOURCE;
use crate::command::run_command;
use crate::helpers;
use crate::vmm::{jail, sandbox};

/// It owns the files on shares' disks, and is no VMM's user.
const OWNER: u32 = jail::FIRST_USER - 1;
/// On a share's disk, so that guests do not see lost+found.
const FILES: &str = "files";

#[derive(Debug, Clone, Copy)]
pub enum ShareCommand {
    /// Prints the fingerprint of a `Filesystem`.
    Fingerprint,
    /// These two take a `Directory`.
    Make,
    Remove,
    /// In a share's directory: grows the file system to the size of the disk.
    Grow,
    /// In a VM's directory: becomes the virtiofsd for a `ShareOrder`, on the socket that is its stdin.
    Serve,
}

impl ShareCommand {
    pub fn command(self, argument: &impl Message) -> Command {
        self.command_with(&encode_argument(argument))
    }

    pub fn command_with(self, encode_argument: &str) -> Command {
        let mut command = helpers::command(helpers::SHARE);
        command.args([&format!("{self:?}"), encode_argument]);
        command
    }
}

pub fn encode_argument(argument: &impl Message) -> String {
    hex::encode(argument.encode_to_vec())
}

pub fn main(command_name: &str, argument: &str) -> Result<()> {
    use ShareCommand::*;
    let argument = &hex::decode(argument)?[..];
    match [Fingerprint, Make, Remove, Grow, Serve].into_iter().find(|known| format!("{known:?}") == command_name) {
        Some(Fingerprint) => directory::fingerprint(&Filesystem::decode(argument)?).map(|seen| print!("{seen}")),
        Some(Make) => directory::make(&Directory::decode(argument)?),
        Some(Remove) => directory::remove(&Directory::decode(argument)?),
        Some(Grow) => grow(),
        Some(Serve) => serve(&ShareOrder::decode(argument)?).context("cannot serve a share"),
        None => bail!("there is no such errand"),
    }
}

pub fn loop_device_of(disk: &Path) -> Result<Option<String>> {
    let mut losetup = Command::new(require_program("losetup", "mount")?);
    let listed = run_command(losetup.args(["--noheadings", "--output", "NAME", "--associated"]).arg(disk), "")?;
    Ok(listed.split_whitespace().next().map(String::from))
}

/// Among mounts of its own, so that it is unmounted when the last process that has it ends. mount reuses the loop device
/// that a file has, so that all of its VMs share one file system; the lock keeps two from each making one.
fn mount_disk(store: &Path) -> Result<PathBuf> {
    let turn = File::open(store).context("this host does not have it")?;
    let place = Path::new(SOURCE.to_str()?);
    turn.lock()?;
    let mut mount = Command::new(require_program("mount", "mount")?);
    mount.args(["-n", "-t", "ext4", "-o", "loop,nosuid,nodev,discard,noinit_itable"]);
    run_command(mount.arg(store.join(STORE_DISK)).arg(place), "")?;
    if if_present(place.join(FILES).metadata())?.is_none() {
        fs::create_dir(place.join(FILES))?;
    }
    chown(place.join(FILES), Some(OWNER), Some(OWNER))?;
    Ok(place.join(FILES))
}

fn grow() -> Result<()> {
    sandbox::unshare_mounts()?;
    mount_disk(Path::new("."))?;
    let device = loop_device_of(Path::new(STORE_DISK))?.context("it has no loop device")?;
    run_command(Command::new(require_program("resize2fs", "e2fsprogs")?).arg(device), "").map(drop)
}

fn serve(order: &ShareOrder) -> Result<()> {
    confine::keep_parent_death_signal(|| Ok(sandbox::unshare_mounts()?))?;
    let (files, uid, gid): (OwnedFd, _, _) = match &order.directory {
        Some(it) => (directory::open(it)?, it.uid, it.gid),
        None => (File::open(mount_disk(&Path::new("../../stores").join(&order.id))?)?.into(), OWNER, OWNER),
    };
    rustix::mount::mount_bind(format!("/proc/self/fd/{}", files.as_raw_fd()), SOURCE)?;
    sandbox::restrict(SOURCE, order.read_only)?;
    let mut server = virtiofsd::command()?;
    confine::become_guest_user(uid, gid)?;
    Err(server.arg("--rlimit-nofile=0").exec().into())
}
