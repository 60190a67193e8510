//! The helper that touches tenants' shares. It is a process of its own because a network file system can make any call
//! wait for good, and because it must act as a user other than root.

mod confine;
mod directory;
pub mod watch;

use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
pub use confine::max_open_files;
use gpucloud_api::blocks::STORE_DISK;
use gpucloud_api::link::{Directory, Filesystem, ShareOrder};
use gpucloud_common::files::if_present;
use gpucloud_images::require_program;
use prost::Message;

use crate::helpers;
use crate::keeper::shares::{SOURCE, virtiofsd};
use crate::keeper::{jail, stage};
use crate::run::run_now;

/// It owns the files on shares' disks, and is no VMM's user.
const OWNER: u32 = jail::FIRST_USER - 1;
/// On a share's disk, so that guests do not see lost+found.
const FILES: &str = "files";

#[derive(Debug, Clone, Copy)]
pub enum Errand {
    /// Prints the fingerprint of a `Filesystem`.
    Look,
    /// These two take a `Directory`.
    Make,
    Remove,
    /// In a share's directory: grows the file system to the size of the disk.
    Grow,
    /// In a VM's directory: becomes the virtiofsd for a `ShareOrder`, on the socket that is its stdin.
    Serve,
}

impl Errand {
    pub fn command(self, subject: &impl Message) -> Command {
        self.command_with(&encoded(subject))
    }

    pub fn command_with(self, encoded: &str) -> Command {
        let mut command = helpers::command(helpers::SHARE);
        command.args([&format!("{self:?}"), encoded]);
        command
    }
}

pub fn encoded(subject: &impl Message) -> String {
    hex::encode(subject.encode_to_vec())
}

pub fn main(errand: &str, subject: &str) -> Result<()> {
    use Errand::*;
    let subject = &hex::decode(subject)?[..];
    match [Look, Make, Remove, Grow, Serve].into_iter().find(|known| format!("{known:?}") == errand) {
        Some(Look) => directory::fingerprint(&Filesystem::decode(subject)?).map(|seen| print!("{seen}")),
        Some(Make) => directory::make(&Directory::decode(subject)?),
        Some(Remove) => directory::remove(&Directory::decode(subject)?),
        Some(Grow) => grow(),
        Some(Serve) => serve(&ShareOrder::decode(subject)?).context("cannot serve a share"),
        None => bail!("there is no such errand"),
    }
}

pub fn loop_device_of(disk: &Path) -> Result<Option<String>> {
    let mut losetup = Command::new(require_program("losetup", "mount")?);
    let listed = run_now(losetup.args(["--noheadings", "--output", "NAME", "--associated"]).arg(disk), "")?;
    Ok(listed.split_whitespace().next().map(String::from))
}

/// Among mounts of its own, so that it is unmounted when the last process that has it ends. mount reuses the loop device
/// that a file has, so that all of its VMs share one file system; the lock keeps two from each making one.
fn mount_disk(store: &Path) -> Result<PathBuf> {
    let (turn, place) = (File::open(store).context("this host does not have it")?, Path::new(SOURCE.to_str()?));
    turn.lock()?;
    let mut mount = Command::new(require_program("mount", "mount")?);
    mount.args(["-n", "-t", "ext4", "-o", "loop,nosuid,nodev,discard,noinit_itable"]);
    run_now(mount.arg(store.join(STORE_DISK)).arg(place), "")?;
    if if_present(place.join(FILES).metadata())?.is_none() {
        fs::create_dir(place.join(FILES))?;
    }
    chown(place.join(FILES), Some(OWNER), Some(OWNER))?;
    Ok(place.join(FILES))
}

fn grow() -> Result<()> {
    stage::enter_own_mounts()?;
    mount_disk(Path::new("."))?;
    let device = loop_device_of(Path::new(STORE_DISK))?.context("it has no loop device")?;
    run_now(Command::new(require_program("resize2fs", "e2fsprogs")?).arg(device), "").map(drop)
}

fn serve(order: &ShareOrder) -> Result<()> {
    confine::dying_with_its_parent(|| Ok(stage::enter_own_mounts()?))?;
    let (files, uid, gid): (OwnedFd, _, _) = match &order.directory {
        Some(it) => (directory::open(it)?, it.uid, it.gid),
        None => (File::open(mount_disk(&Path::new("../../stores").join(&order.id))?)?.into(), OWNER, OWNER),
    };
    rustix::mount::mount_bind(format!("/proc/self/fd/{}", files.as_raw_fd()), SOURCE)?;
    stage::restrict(SOURCE, order.read_only)?;
    let mut server = virtiofsd()?;
    confine::become_guest_user(uid, gid)?;
    Err(server.arg("--rlimit-nofile=0").exec().into())
}
